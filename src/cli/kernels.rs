//! `kernelyard kernels`.

use std::collections::BTreeMap;
use std::fmt::Display;

use clap::Args;
use kernelyard::{DType, KernelDescriptor, Result, Runtime, Target};
use serde_json::json;

use crate::output::{self, list};

#[derive(Args)]
pub struct Kernels {
    /// Only those with this text in OPERATION/KERNEL
    text: Option<String>,
    /// Only those that can write this type, such as f16
    #[arg(long, value_name = "TYPE")]
    precision: Option<DType>,
    /// Only those for this target: cpu, gpu, simd or generic
    #[arg(long, value_parser = target)]
    target: Option<Target>,
    /// Only those with this tag (repeatable)
    #[arg(long)]
    tag: Vec<String>,
}

impl Kernels {
    pub fn execute(&self, runtime: &Runtime, json: bool) -> Result<()> {
        let mut query = runtime.kernels().named(self.text.as_deref().unwrap_or_default());
        if let Some(precision) = self.precision {
            query = query.precision(precision);
        }
        if let Some(target) = self.target {
            query = query.target(target);
        }
        query = self.tag.iter().fold(query, |query, tag| query.tag(tag));
        let (kernels, counts) = (query.list(), query.counts());
        if json {
            return output::print_json(
                &json!({ "kernels": Vec::from_iter(kernels.iter().map(describe)), "counts": counts }),
            );
        }
        if kernels.is_empty() {
            return output::print(&format!(
                "None of the {} kernels matches.",
                runtime.kernels().counts().total
            ));
        }
        let headings = [
            ">id",
            "kernel",
            ">version",
            "role",
            "targets",
            "precisions",
            ">variants",
            "tags",
            "file",
        ];
        output::print(&format!(
            "{}\nkernels:    {}\noperations: {}\ntargets:    {}\nprecisions: {}\ntags:       {}",
            output::columns(headings, kernels.iter().map(row)),
            counts.total,
            tally(&counts.by_operation),
            tally(&counts.by_target),
            tally(&counts.by_precision),
            tally(&counts.by_tag),
        ))
    }
}

fn target(text: &str) -> Result<Target, &'static str> {
    serde_json::from_value(text.to_lowercase().into())
        .or(Err("the targets are cpu, gpu, simd and generic"))
}

fn row(kernel: &KernelDescriptor) -> [String; 9] {
    [
        kernel.id().to_string(),
        kernel.template().to_string(),
        kernel.version().to_string(),
        if kernel.is_reference() { "reference" } else { "candidate" }.into(),
        list(kernel.targets()),
        list(kernel.precisions()),
        kernel.template().variants().to_string(),
        list(kernel.tags()),
        kernel.file().into(),
    ]
}

fn describe(kernel: &KernelDescriptor) -> serde_json::Value {
    let template = kernel.template();
    json!({
        "id": kernel.id(),
        "operation": kernel.operation().name(),
        "name": kernel.name(),
        "version": kernel.version(),
        "reference": kernel.is_reference(),
        "targets": kernel.targets(),
        "precisions": kernel.precisions(),
        "tags": kernel.tags(),
        "features": template.features(),
        "backends": template.backends(),
        "parameters": template.parameters(),
        "variants": template.variants(),
        "flops_per_element": kernel.flops_per_element(),
        "file": kernel.file(),
    })
}

fn tally(counts: &BTreeMap<impl Display, usize>) -> String {
    list(counts.iter().map(|(key, count)| format!("{key} {count}")))
}

//! `kernelyard check`.

use std::path::PathBuf;

use clap::Args;
use kernelyard::{CheckOutcome, Error, ErrorKind, KernelCheck, KernelDescriptor, KernelFile};
use kernelyard::{Result, Runtime};
use serde_json::json;

use crate::{interrupt, output};

#[derive(Args)]
pub struct Check {
    /// Kernel files, or folders of them
    #[arg(value_name = "FILE", required = true)]
    paths: Vec<PathBuf>,
}

impl Check {
    pub fn execute(&self, runtime: &Runtime, json: bool) -> Result<()> {
        let (mut files, mut errors) = (Vec::new(), Vec::new());
        for path in &self.paths {
            files.extend(
                KernelFile::open_all(path).unwrap_or_else(|error| record_error(&mut errors, error)),
            );
        }
        files.sort_by_cached_key(KernelFile::extends);
        let mut kernels = Vec::new();
        for file in files {
            kernels.extend(
                register(runtime, file).unwrap_or_else(|error| record_error(&mut errors, error)),
            );
        }

        let (mut results, mut failed) = (Vec::new(), Vec::new());
        for kernel in &kernels {
            interrupt::check()?;
            let checks = runtime.check(kernel)?;
            // A shader cannot even be parsed while a parameter has no value.
            if let Some(unset) =
                kernel.template().parameters().iter().find(|parameter| parameter.values.is_empty())
            {
                errors.push(format!(
                    "to check {}, give it --param {}=VALUE",
                    kernel.template(),
                    unset.name
                ));
            }
            if checks.iter().any(|check| matches!(check.outcome, CheckOutcome::Failed { .. })) {
                failed.push(kernel.name());
            }
            if !json {
                output::print(&report(kernel, &checks))?;
            }
            results.push(json!({ "operation": kernel.operation().name(), "kernel": kernel.name(), "file": kernel.file(), "checks": checks }));
        }
        if json {
            output::print_json(&json!({ "kernels": results, "errors": errors }))?;
        }
        if !failed.is_empty() {
            errors.push(format!(
                "{} of {} kernels failed: `{}`",
                failed.len(),
                kernels.len(),
                failed.join("`, `")
            ));
        }
        if errors.is_empty() {
            Ok(())
        } else {
            Err(Error::new(ErrorKind::Kernel, errors.join("\nerror: ")))
        }
    }
}

/// Records an error and returns no items, so that the other files are still checked.
fn record_error<T>(errors: &mut Vec<String>, error: Error) -> Vec<T> {
    errors.push(error.to_string());
    Vec::new()
}

/// Registers a file, unless `--kernels` or the config already has. Returns its kernels.
fn register(runtime: &Runtime, file: KernelFile) -> Result<Vec<KernelDescriptor>> {
    let real = |name: &str| std::fs::canonicalize(name).ok();
    let (path, mut known) = (real(&file.to_string()), runtime.kernels().list());
    known.retain(|kernel| path.is_some() && real(kernel.file()) == path);
    if known.is_empty() { runtime.register(file) } else { Ok(known) }
}

fn report(kernel: &KernelDescriptor, checks: &[KernelCheck]) -> String {
    let template = kernel.template();
    if checks.is_empty() {
        return format!("skipped {template}: it registers, but no device in use can run it");
    }
    let line = |KernelCheck { device, variants, runs, outcome, .. }: &KernelCheck| match outcome {
        CheckOutcome::Failed { why, .. } => {
            format!("FAILED  {template} on {device}\n        {why}\n")
        }
        CheckOutcome::Skipped { why, .. } => format!("skipped {template} on {device}: {why}\n"),
        _ => format!(
            "passed  {template} on {device}: {variants} of {} variants, {runs} runs\n",
            template.variants()
        ),
    };
    let warnings = checks
        .iter()
        .flat_map(|check| &check.warnings)
        .map(|warning| format!("        warning: {warning}\n"));
    checks.iter().map(line).chain(warnings).collect()
}

//! `kernelyard call`.

use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::path::Path;

use clap::Args;
use kernelyard::{Access, JobBuilder, Operation, Result, Runtime, Tensor, TensorArg, Value};
use serde_json::json;

use crate::arguments::assignment;
use crate::error::usage_error;
use crate::npy::Array;
use crate::{interrupt, output};

/// How many values of an unsaved output are shown.
const PREVIEW_LEN: usize = 12;

#[derive(Args)]
pub struct Call {
    /// The operation
    op: String,
    /// Its inputs: NAME=FILE.npy for a tensor, NAME=NUMBER for a scalar
    #[arg(value_name = "NAME=VALUE", value_parser = assignment)]
    inputs: Vec<(String, String)>,
    /// Save an output (repeatable). One that is not saved is shown
    #[arg(long, value_name = "NAME=FILE.npy", value_parser = assignment)]
    out: Vec<(String, String)>,
    /// Run this many jobs, each from the files' values
    #[arg(long, value_name = "N", default_value = "1")]
    repeat: NonZeroU64,
}

/// A call's arguments.
struct Arguments<'a> {
    scalars: Vec<(&'a str, Value)>,
    tensors: Vec<(&'a TensorArg, Tensor)>,
    /// The file that each input came from, in the order of `tensors`. Only those that a job updates
    /// in place keep their values, to reset the tensor between repeats.
    files: Vec<Array>,
}

impl Call {
    pub fn execute(&self, runtime: &Runtime, json: bool) -> Result<()> {
        let operation = runtime.operation(&self.op)?;
        self.check_outputs(&operation)?;
        let mut arguments = self.arguments(runtime, &operation)?;

        let mut served = BTreeMap::<String, u64>::new();
        let (written, report) = loop {
            interrupt::check()?;
            let written = arguments.job(runtime, &self.op).call()?;
            let report = written.job().wait()?;
            *served.entry(report.selection().chosen.kernel.clone()).or_default() += 1;
            if served.values().sum::<u64>() == self.repeat.get() {
                break (written, report);
            }
            for ((arg, tensor), file) in arguments.tensors.iter_mut().zip(&arguments.files) {
                if arg.access == Access::ReadWrite {
                    *tensor = file.to_tensor(runtime)?;
                }
            }
        };

        // Those that were read from files are listed first, in the command line's order.
        let mut written = Vec::from_iter(written.iter());
        written.sort_by_key(|(name, _)| {
            self.inputs.iter().position(|(input, _)| input == name).unwrap_or(usize::MAX)
        });
        let (mut text, mut outputs) = (String::new(), serde_json::Map::new());
        for (name, tensor) in written {
            let (shape, array) = (tensor.shape(), Array::from_tensor(tensor, &arguments.files)?);
            let file = self.out.iter().find(|(key, _)| key == name).map(|(_, file)| file);
            if let Some(file) = file {
                array.write(Path::new(file))?;
            }
            let end = file.map_or_else(
                || format!("= {}", array.preview(PREVIEW_LEN)),
                |file| format!("saved to {file}"),
            );
            text += &format!("{name}: {} {shape:?} {end}\n", tensor.dtype());
            outputs.insert(
                name.into(),
                json!({ "type": tensor.dtype(), "shape": shape, "file": file }),
            );
        }
        if json {
            return output::print_json(
                &json!({ "outputs": outputs, "served": served, "selection": report.selection() }),
            );
        }
        if self.repeat.get() > 1 {
            let counts =
                Vec::from_iter(served.iter().map(|(kernel, jobs)| format!("{jobs} by {kernel}")));
            text += &format!("jobs served: {}\n", counts.join(", "));
        }
        output::print(&format!("{text}kernel: {}", report.selection()))
    }

    fn check_outputs(&self, operation: &Operation) -> Result<()> {
        for (position, (name, file)) in self.out.iter().enumerate() {
            let (_, arg) =
                operation.tensor(name).map_err(|error| usage_error(format!("--out: {error}")))?;
            if !arg.access.writes() {
                return Err(usage_error(format!("--out: {} only reads `{name}`", self.op)));
            }
            if self.out[..position].iter().any(|earlier| earlier.0 == *name || earlier.1 == *file) {
                return Err(usage_error(format!("--out: {name}={file} repeats a name or a file")));
            }
        }
        Ok(())
    }

    /// Reads the inputs, and makes the optional outputs that `--out` asks for.
    fn arguments<'a>(
        &'a self,
        runtime: &Runtime,
        operation: &'a Operation,
    ) -> Result<Arguments<'a>> {
        let mut arguments =
            Arguments { scalars: Vec::new(), tensors: Vec::new(), files: Vec::new() };
        for (name, text) in &self.inputs {
            let is_scalar = operation.variables().any(|variable| variable == name);
            match (operation.tensor(name), text.parse::<Value>()) {
                (_, Ok(value)) => arguments.scalars.push((name, value)),
                (_, Err(error)) if is_scalar => {
                    return Err(usage_error(format!("{}: `{name}`: {error}", self.op)));
                }
                (Err(error), _) => return Err(usage_error(format!("{}: {error}", self.op))),
                (Ok((_, arg)), _)
                    if !arg.access.reads() && self.out.iter().all(|(out, _)| out != name) =>
                {
                    return Err(usage_error(format!(
                        "`{name}` is an output; to save it, write --out {name}={text}"
                    )));
                }
                (Ok((_, arg)), _) => {
                    let array = Array::read(Path::new(text), arg)?;
                    arguments.tensors.push((arg, array.to_tensor(runtime)?));
                    arguments.files.push(if arg.access == Access::ReadWrite {
                        array
                    } else {
                        array.without_values()
                    });
                }
            }
        }

        let absent = |arg: &&TensorArg| self.inputs.iter().all(|(name, _)| *name != arg.name);
        if let Some(TensorArg { name, .. }) = operation
            .tensors()
            .iter()
            .filter(absent)
            .find(|arg| arg.access.reads() && !arg.is_optional())
        {
            return Err(usage_error(format!(
                "{}: the argument `{name}` is missing; give it as {name}=FILE.npy",
                self.op
            )));
        }
        for arg in operation.tensors().iter().filter(absent) {
            if arg.is_optional() && self.out.iter().any(|(name, _)| *name == arg.name) {
                let zeros = arguments.job(runtime, &self.op).output(&arg.name)?;
                arguments.tensors.push((arg, zeros));
            }
        }
        Ok(arguments)
    }
}

impl Arguments<'_> {
    fn job<'a>(&'a self, runtime: &'a Runtime, operation: &'a str) -> JobBuilder<'a> {
        let job = self
            .scalars
            .iter()
            .fold(runtime.job(operation), |job, (name, value)| job.arg(name, value.clone()));
        self.tensors.iter().fold(job, |job, (arg, tensor)| job.arg(&arg.name, tensor))
    }
}

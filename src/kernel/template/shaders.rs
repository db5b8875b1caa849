//! A template's shaders, read together and held against what its file declares.

use std::collections::HashSet;

use super::{KernelTemplate, Point};
use crate::error::{Error, Result, suggest};
use crate::kernel::expression::Expression;
use crate::kernel::shader::{Bound, Buffer, Links};
use crate::kernel::target::FEATURES;
use crate::kernel::{Access, Feature, Limits, Problem, Shader, TensorArg, Value};

/// Choices of types whose shaders are read at registration. Any others are read when first used.
const MOST_CHOICES: usize = 64;

impl KernelTemplate {
    /// The shader of each pass.
    pub(in crate::kernel) fn shaders(&self, frame: &[Value]) -> Result<Vec<Shader>> {
        let tensors = self.operation.tensors().iter().map(|arg| Buffer {
            name: arg.name_in(self.signature()),
            access: arg.access,
            layout: arg.typed.layout(frame),
            row: arg.constant_row(),
        });
        let scratch = self.scratch.iter().map(|scratch| Buffer {
            name: &scratch.name,
            access: Access::ReadWrite,
            layout: scratch.typed.layout(frame),
            row: None,
        });
        let buffers = Vec::from_iter(tensors.chain(scratch));
        let shaders = self.passes().iter().map(|pass| {
            let links = Links {
                scope: &self.scope,
                frame,
                constants: &self.constants,
                buffers: &buffers,
                table: &pass.bind,
            };
            Shader::reflect(&pass.source, pass.entry.as_deref(), &links)
        });
        let shaders: Vec<Shader> = shaders.collect::<Result<_>>()?;
        for (position, arg) in self.operation.tensors().iter().enumerate() {
            check_access(position, arg, frame, &shaders)?;
        }
        Ok(shaders)
    }

    /// Reads the default variant with each choice of types, so that a mistake shows at registration
    /// and not in a job. Returns the features that each choice needs.
    pub(super) fn read_defaults(&self, place: &str) -> Result<Vec<(Vec<Value>, Vec<Feature>)>> {
        let (mut example, mut needs) = (Problem::example_frame(&self.operation), Vec::new());
        let choices = self
            .types
            .iter()
            .fold(1usize, |all, variable| all.saturating_mul(variable.choices.len()));
        for mut choice in (0..choices.min(MOST_CHOICES)).filter(|_| !self.passes().is_empty()) {
            for variable in &self.types {
                example[variable.slot] = variable.choices[choice % variable.choices.len()].into();
                choice /= variable.choices.len();
            }
            // A formula may rightly fail at a shape that its kernel is not meant for.
            let frame = |problem: Vec<Value>, conditions| {
                self.frame(&problem, &Limits::LEAST, &FEATURES, Point::DEFAULT, &[], conditions)
                    .ok()
            };
            let admitted = self
                .operation
                .examples(&example)
                .find_map(|problem| frame(problem, &self.conditions));
            let Some(frame) = admitted.or_else(|| frame(example.to_vec(), &[])) else { continue };
            // What has no line in a shader, such as a wrong `entry`, is for the kernel file to mend.
            let has_line = |error: &Error| {
                self.passes()
                    .iter()
                    .all(|pass| !error.to_string().starts_with(&format!("{}: ", pass.source.name)))
            };
            let shaders = self
                .shaders(&frame)
                .map_err(|error| if has_line(&error) { error } else { error.at(place) })?;
            self.check_bind_keys(&shaders).map_err(|error| error.at(place))?;
            let types = self.types.iter().map(|variable| frame[variable.slot].clone());
            needs.push((types.collect(), shaders.iter().flat_map(Shader::features).collect()));
        }
        Ok(needs)
    }

    /// A warning for each parameter or argument that no shader or formula names, as a misspelt one
    /// would be.
    pub(crate) fn warnings(&self) -> Vec<String> {
        let bound = || self.passes().iter().flat_map(|pass| pass.bind.values());
        let of_binds = bound().flat_map(Bound::values);
        let of_passes =
            self.passes().iter().flat_map(|pass| pass.workgroups.iter().chain(&pass.repeat));
        let of_scratch = self.scratch.iter().flat_map(|scratch| &scratch.shape);
        let formulas = of_passes.chain(of_binds).chain(of_scratch).chain(&self.derived);
        let used: HashSet<usize> = formulas.flat_map(Expression::slots).collect();
        let is_used = |name: &str| {
            self.scope.slot(name).is_some_and(|slot| used.contains(&slot))
                || self.passes().iter().any(|pass| pass.source.may_use(name))
        };
        // A kernel may be for one value of a scalar, or for jobs that leave a tensor out.
        let fenced: HashSet<usize> = self.conditions.iter().flat_map(Expression::slots).collect();
        let is_fenced = |slot: Option<usize>| slot.is_some_and(|slot| fenced.contains(&slot));
        let is_bound = |position: usize| {
            bound().any(|bound| matches!(*bound, Bound::Buffer(other) if other == position))
        };
        let parameters = self.parameters.iter().map(|parameter| ("parameter", &parameter.name));
        let scalars =
            self.signature().scalars().iter().filter(|arg| !is_fenced(self.scope.slot(&arg.name)));
        let tensors = self.operation.tensors().iter().enumerate();
        let tensors = tensors.filter(|&(at, arg)| {
            self.signature().has_argument(&arg.name) && !is_bound(at) && !is_fenced(arg.presence)
        });
        let unused = parameters
            .chain(scalars.map(|arg| ("scalar", &arg.name)))
            .chain(tensors.map(|(_, arg)| ("tensor", &arg.name)))
            .filter(|(_, name)| !self.passes().is_empty() && !is_used(name));
        unused.map(|(kind, name)| format!("no shader or launch uses the {kind} `{name}`")).collect()
    }

    /// A misspelt key would otherwise leave an override at its default without a word.
    fn check_bind_keys(&self, shaders: &[Shader]) -> Result<()> {
        let known = || shaders.iter().flat_map(|shader| &shader.keys).map(String::as_str);
        let is_known = |key: &str| {
            known().any(|name| name == key)
                || self.passes().iter().any(|pass| pass.source.may_declare(key))
        };
        match self.passes().iter().flat_map(|pass| pass.bind.keys()).find(|key| !is_known(key)) {
            Some(key) => Err(Error::kernel(format!(
                "`bind` has `{key}`, which the shader lacks{}",
                suggest(key, known())
            ))),
            None => Ok(()),
        }
    }
}

fn check_access(
    position: usize,
    arg: &TensorArg,
    frame: &[Value],
    shaders: &[Shader],
) -> Result<()> {
    let (name, mut written) = (&arg.name, false);
    for shader in shaders {
        let uses = || shader.uses.iter().filter(|used| used.position == position);
        if let Some(place) = uses().find_map(|used| used.written_input.as_ref()) {
            return Err(Error::kernel(format!(
                "the shader writes `{name}`, but its `access` is `read`"
            ))
            .at(place));
        }
        // Another variable may be bound to the same tensor, and a narrow element is written by
        // changing a part of a word.
        written |= uses().any(|used| used.writes && used.early_read.is_none());
        let is_narrow = arg.typed.dtype(frame).size() < 4;
        if let Some(place) =
            uses().find_map(|used| used.early_read.as_ref()).filter(|_| !written && !is_narrow)
        {
            return Err(Error::kernel(format!(
                "the shader reads `{name}` before it writes it, but its `access` is `write`, so it may hold anything; \
                 make it `read_write`, or clear it in an earlier pass"
            )).at(place));
        }
        written |= uses().any(|used| used.writes);
    }
    match shaders.last().filter(|_| arg.access.writes() && arg.is_present(frame) && !written) {
        Some(last) => Err(Error::kernel(format!(
            "the shader never writes `{name}`, but its `access` says that it is an output"
        ))
        .at(&last.place)),
        None => Ok(()),
    }
}

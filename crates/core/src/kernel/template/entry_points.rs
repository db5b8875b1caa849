//! The entry points of a template's passes, checked against what its kernel file declares.

use std::borrow::Cow;
use std::collections::HashSet;

use super::{KernelTemplate, Pass, Point, Requirements};
use crate::error::{Error, Result, suggest};
use crate::kernel::expression::Expression;
use crate::kernel::source::{BindingContext, Bound, Buffer, EntryPoint, Interface};
use crate::kernel::target::FEATURES;
use crate::kernel::{Access, Limits, Problem, TensorArg, Value};

/// Shaders are checked at registration for this many combinations of types, and for any others at
/// first use.
const MAX_TYPE_CHOICES: usize = 64;

impl KernelTemplate {
    /// The entry point of each pass.
    pub(crate) fn entry_points(&self, frame: &[Value]) -> Result<Vec<Box<dyn EntryPoint>>> {
        // A scalar's placeholder is an integer, and the arguments of C are checked by their types.
        let mut typed = Cow::Borrowed(frame);
        if self.code_kind().is_c() {
            for (slot, arg) in self.operation.scalar_slots().zip(self.operation.scalars()) {
                if let Ok(value) = frame[slot].cast(arg.typed.dtype(frame)) {
                    typed.to_mut()[slot] = value;
                }
            }
        }
        let frame = &*typed;
        let tensors = self.operation.tensors().iter().map(|arg| Buffer {
            name: arg.name_in(self.signature()),
            access: arg.access,
            layout: arg.typed.layout(frame),
            row: arg.constant_row(),
            may_repeat: arg.may_repeat(),
            texture: arg.texture(),
        });
        let scratch = self.scratch.iter().map(|scratch| Buffer {
            name: &scratch.name,
            access: Access::ReadWrite,
            layout: scratch.typed.layout(frame),
            row: None,
            may_repeat: false,
            texture: scratch.format.map(|format| (format, scratch.shape.len())),
        });
        let buffers = Vec::from_iter(tensors.chain(scratch));
        let entries = self.passes().iter().map(|pass| {
            let links = BindingContext {
                scope: &self.scope,
                frame,
                constants: &self.constants,
                buffers: &buffers,
                samplers: &self.signature().samplers,
                table: &pass.bind,
                call: pass.call.as_ref(),
            };
            pass.source.entry_point(pass.entry.as_deref(), &links)
        });
        let entries: Vec<_> = entries.collect::<Result<_>>()?;
        for (position, arg) in self.operation.tensors().iter().enumerate() {
            let is_written = self.call.as_ref().is_some_and(|call| call.binds(position));
            let is_swapped = |pass: &Pass| pass.control.swap.is_some_and(|[it, _]| it == position);
            let is_swapped = self.passes().iter().any(is_swapped);
            check_access(position, arg, frame, &entries, is_written, is_swapped)?;
        }
        Ok(entries)
    }

    /// Reads the default variant with each choice of types, so that a mistake shows at registration
    /// and not in a job. Returns what each choice needs.
    pub(super) fn read_defaults(&self, place: &str) -> Result<Vec<Requirements>> {
        if self.passes().is_empty() {
            return Ok(Vec::new());
        }
        let (mut example, mut needs) = (Problem::example_frame(&self.operation), Vec::new());
        let choices = self
            .types
            .iter()
            .fold(1usize, |all, variable| all.saturating_mul(variable.choices.len()));
        for mut choice in 0..choices.min(MAX_TYPE_CHOICES) {
            for variable in &self.types {
                example[variable.slot] = variable.choices[choice % variable.choices.len()].into();
                choice /= variable.choices.len();
            }
            // These came after its revision.
            for variable in &self.operation.types[self.types.len()..] {
                example[variable.slot] = variable.default(&example);
            }
            // A formula may fail at a shape that its kernel does not apply to, so several shapes
            // are tried.
            let frame = |problem: Vec<Value>, conditions| {
                self.frame(
                    &problem,
                    |_| None,
                    (&Limits::WEBGPU_MINIMUM, &FEATURES),
                    Point::DEFAULT,
                    &[],
                    conditions,
                )
                .ok()
            };
            let admitted = self
                .operation
                .examples(&example)
                .find_map(|problem| frame(problem, &self.conditions));
            let Some(frame) = admitted.or_else(|| frame(example.to_vec(), &[])) else { continue };
            // An error with no line in a shader, such as a wrong `entry`, is reported at the kernel
            // file.
            let has_line = |error: &Error| {
                self.passes().iter().all(|pass| {
                    !error.to_string().starts_with(&format!("{}: ", pass.source.name()))
                })
            };
            let entries = self
                .entry_points(&frame)
                .map_err(|error| if has_line(&error) { error } else { error.at(place) })?;
            self.check_bind_keys(&entries).map_err(|error| error.at(place))?;
            let types = self.types.iter().map(|variable| frame[variable.slot].clone());
            needs.push(Requirements {
                types: types.collect(),
                features: entries.iter().flat_map(|it| it.features()).collect(),
                frame,
                translations: Default::default(),
            });
        }
        Ok(needs)
    }

    /// A warning for each parameter or argument that no shader or formula uses. It may be misspelt.
    pub(crate) fn warnings(&self) -> Vec<String> {
        if self.passes().is_empty() || self.call.is_some() {
            return Vec::new();
        }
        let bound = || self.passes().iter().flat_map(Pass::bound);
        let of_binds = bound().flat_map(Bound::values);
        let of_passes = self.passes().iter().flat_map(Pass::launch_formulas);
        let of_scratch = self.scratch.iter().flat_map(|scratch| &scratch.shape);
        let calls = self.passes().iter().flat_map(|pass| &pass.call);
        let of_calls = calls.flat_map(|it| it.workgroup_size.iter().chain([&it.shared_bytes]));
        let formulas =
            of_passes.chain(of_binds).chain(of_calls).chain(of_scratch).chain(&self.derived);
        let used: HashSet<usize> = formulas.flat_map(Expression::slots).collect();
        let is_used = |name: &str| {
            self.scope.slot(name).is_some_and(|slot| used.contains(&slot))
                || self.passes().iter().any(|pass| pass.source.may_use(name))
                || self.passes().iter().any(|pass| pass.instantiates_with(name))
        };
        // An argument that `when` tests may rightly be unused: the kernel may apply to only one
        // value of a scalar, or only to jobs that omit a tensor.
        let constrained: HashSet<usize> =
            self.conditions.iter().flat_map(Expression::slots).collect();
        let is_constrained =
            |slot: Option<usize>| slot.is_some_and(|slot| constrained.contains(&slot));
        let is_bound = |position: usize| {
            bound().any(|bound| matches!(*bound, Bound::Buffer(other) if other == position))
                || self.passes().iter().any(|pass| pass.control.indirect == Some(position))
        };
        let parameters = self.parameters.iter().map(|parameter| ("parameter", &parameter.name));
        let scalars = self
            .signature()
            .scalars()
            .iter()
            .filter(|arg| !is_constrained(self.scope.slot(&arg.name)));
        let tensors = self.operation.tensors().iter().enumerate();
        let tensors = tensors.filter(|&(at, arg)| {
            self.signature().has_argument(&arg.name)
                && !is_bound(at)
                && !is_constrained(arg.presence)
        });
        let unused = parameters
            .chain(scalars.map(|arg| ("scalar", &arg.name)))
            .chain(tensors.map(|(_, arg)| ("tensor", &arg.name)))
            .filter(|(_, name)| !is_used(name));
        unused.map(|(kind, name)| format!("no shader or launch uses the {kind} `{name}`")).collect()
    }

    /// Refuses unknown `bind` keys. A misspelt one would silently leave an override at its default.
    fn check_bind_keys(&self, entries: &[Box<dyn EntryPoint>]) -> Result<()> {
        let known = || entries.iter().flat_map(|entry| &entry.interface().keys).map(String::as_str);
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
    entries: &[Box<dyn EntryPoint>],
    mut written: bool,
    is_swapped: bool,
) -> Result<()> {
    let name = &arg.name;
    for entry in entries {
        let Interface { uses, .. } = entry.interface();
        let uses = || uses.iter().filter(|used| used.position == position);
        if let Some(place) = uses().find_map(|used| used.written_input.as_ref()) {
            return Err(Error::kernel(format!(
                "the shader writes `{name}`, but its `access` is `read`"
            ))
            .at(place));
        }
        // Two early reads are allowed. Another variable that is bound to the same tensor may have
        // written it. And writing an element of under 4 bytes means reading the word that holds it.
        written |= uses().any(|used| used.writes && used.early_read.is_none());
        let is_narrow = arg.typed.dtype(frame).size() < 4;
        if !written
            && !is_narrow
            && let Some(place) = uses().find_map(|used| used.early_read.as_ref())
        {
            return Err(Error::kernel(format!(
                "the shader reads `{name}` before it writes it, but its `access` is `write`, so it may hold anything; \
                 make it `read_write`, or clear it in an earlier pass"
            )).at(place));
        }
        written |= uses().any(|used| used.writes);
    }
    if let Some(last) = entries.last()
        && arg.access.writes()
        && arg.is_present(frame)
        && !written
        && !is_swapped
    {
        return Err(Error::kernel(format!(
            "the shader never writes `{name}`, but its `access` says that it is an output"
        ))
        .at(&last.interface().place));
    }
    Ok(())
}

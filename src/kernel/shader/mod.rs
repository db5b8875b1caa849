//! Shaders: their files, their expansion, and what each of their variables is bound to.
//!
//! Only this folder, `elementwise` and `device/gpu` name naga.

mod access;
mod bind;
mod bounds;
mod conditions;
mod expand;
mod glsl;
mod guard;
mod layout;
mod read;
mod source;
mod spirv;
mod structs;
mod tokens;
mod tool;
mod wgsl;

use std::collections::BTreeSet;

use naga::valid::{Capabilities, ModuleInfo};
use naga::{Module, Span};

use super::expression::is_name;
use super::{Feature, Limits, Value};
use crate::error::{Error, Result, suggest_nearest};
use crate::thread::with_stack_for;
use expand::Expansion;

pub(crate) use self::spirv::{Need, Spirv};
pub(crate) use bind::{Binding, Extent, Resource};

pub(super) use access::Use;
pub(super) use bind::{Bound, Buffer, Links};
pub(super) use source::Source;
pub(super) use structs::Structs;

/// A mistake in a shader, at a place in its expanded text.
pub(super) type Fault = (Span, String);

/// Plain WGSL that needs no feature.
pub(super) fn read_wgsl(text: &str) -> Result<(Module, ModuleInfo), Fault> {
    with_room(text.len(), || {
        let module = wgsl::parse(text)?;
        wgsl::validate(&module, Capabilities::empty()).map(|info| (module, info))
    })
}

/// What a device compiles: an entry point alone, with its bindings numbered in order in group 0.
pub(crate) enum Code {
    /// With the values of its overrides.
    Naga(Box<Module>, Vec<(String, f64)>),
    Spirv(Box<Spirv>),
}

/// What a shader's own variables take.
#[derive(Default)]
pub(crate) struct Memory {
    pub workgroup_bytes: u32,
    /// Of those that each thread has to itself.
    largest_private_bytes: u32,
}

impl Memory {
    /// NVIDIA's limit for a whole thread. A driver can take all of the host's memory over much more.
    const MOST_PRIVATE_BYTES: u32 = 512 << 10;

    fn add_shared(&mut self, bytes: u32) {
        self.workgroup_bytes = self.workgroup_bytes.saturating_add(bytes);
    }

    fn add_private(&mut self, bytes: u32) {
        self.largest_private_bytes = self.largest_private_bytes.max(bytes);
    }
}

/// One entry point of a shader, parsed, validated and bound.
pub(crate) struct Shader {
    /// The text after expansion. SPIR-V has none.
    pub source: String,
    /// The size of that text, or of the SPIR-V.
    pub source_bytes: usize,
    pub entry_point: String,
    pub code: Code,
    pub bindings: Vec<Binding>,
    pub local_size: [u32; 3],
    pub memory: Memory,
    pub warnings: Vec<String>,
    /// Where its entry point is in the user's files.
    pub place: String,
    pub(super) uses: Vec<Use>,
    /// Every key that a `bind` table could have for it.
    pub(super) keys: Vec<String>,
}

impl Shader {
    pub(super) fn reflect(source: &Source, entry: Option<&str>, links: &Links<'_>) -> Result<Self> {
        let expansion = Expansion::new(source, links.constants())?;
        let reflected = with_room(expansion.bytes().len(), || read::read(&expansion, entry, links));
        let shader = reflected.map_err(|(span, message)| expansion.error(span, &message))?;
        Ok(Self { source: expansion.text, ..shader })
    }

    /// Fails if a thread or a workgroup asks for more than a device has.
    pub fn check_limits(&self, limits: &Limits) -> Result<()> {
        let (private, most) = (self.memory.largest_private_bytes, Memory::MOST_PRIVATE_BYTES);
        if private > most {
            let message =
                format!("a thread's variable takes {private} bytes, and the limit is {most}");
            return Err(Error::kernel(message).at(&self.place));
        }
        let threads: u128 = self.local_size.iter().map(|&axis| u128::from(axis)).product();
        let asked = [
            (threads, limits.max_threads, "threads", "max_threads"),
            (
                self.memory.workgroup_bytes.into(),
                limits.max_workgroup_bytes,
                "bytes of memory",
                "max_workgroup_bytes",
            ),
        ];
        match asked.into_iter().find(|&(asked, most, ..)| asked > most.into()) {
            None => Ok(()),
            Some((asked, most, things, limit)) => Err(Error::kernel(format!(
                "a workgroup has {asked} {things}, and the device takes {most}; \
                 a `when` on `{limit}` keeps such variants out"
            ))
            .at(&self.place)),
        }
    }

    /// The features that a device must have for it.
    pub(super) fn features(&self) -> Vec<Feature> {
        let feature = |need| if let Need::Feature(feature) = need { Some(feature) } else { None };
        match &self.code {
            Code::Naga(module, _) => wgsl::features(module),
            Code::Spirv(code) => code.needs().filter_map(feature).collect(),
        }
    }
}

/// Reads a shader of this many bytes on a stack that is large enough, where a panic is only an error.
fn with_room<T: Send>(
    bytes: usize,
    work: impl FnOnce() -> Result<T, Fault> + Send,
) -> Result<T, Fault> {
    with_stack_for(bytes, work).map_err(|error| (Span::UNDEFINED, error.to_string()))?
}

/// Adds the word of a shader that an unknown name may have been meant for.
fn with_near_name(message: String, name: &str, text: &str) -> String {
    let others =
        BTreeSet::from_iter(source::words(text).filter(|word| *word != name && is_name(word)));
    message + &suggest_nearest(name, others)
}

/// The names that are fixed when a shader is compiled, with their values.
type Constants<'a> = Vec<(&'a str, &'a Value)>;

//! The kernels that every formula gets, as a kernel file's tables.

use std::ops::Range;

use toml::Spanned;

use crate::kernel::schema::{BindEntry, KernelTable};
use crate::kernel::{Target, Value};

/// The names of the generated shader and function.
pub(in crate::kernel) const SHADER: &str = "(elementwise).wgsl";
pub(in crate::kernel) const FUNCTION: &str = "(elementwise)";

pub(super) struct Tables {
    /// An expression for the elements in each output.
    pub elements: String,
    /// Each of the shader's variables, and what it is bound to.
    pub bindings: Vec<(String, BindEntry)>,
    /// The place in the user's file that an error about these kernels names.
    pub span: Range<usize>,
}

impl Tables {
    pub fn kernels(&self) -> [KernelTable; 3] {
        let plain = KernelTable {
            reference: true,
            target: Some(Target::Generic),
            ..self.shader(
                "plain",
                &[
                    ("BLOCK", 256.into()),
                    ("PER_THREAD", 1.into()),
                    ("GROUPS", "ceil_div(ELEMENTS, 4 * BLOCK)".into()),
                ],
            )
        };
        let strided = KernelTable {
            tune: [
                self.choices("BLOCK", &[256, 64, 128, 512, 1024]),
                self.choices("PER_THREAD", &[4, 1, 2, 8]),
            ]
            .into(),
            when: vec![self.at("BLOCK <= max_threads")],
            ..self.shader(
                "strided",
                &[("GROUPS", "ceil_div(ELEMENTS, 4 * BLOCK * PER_THREAD)".into())],
            )
        };
        let simd = KernelTable {
            function: Some(FUNCTION.into()),
            reference: true,
            target: Some(Target::Simd),
            // The elements in one thread's task. With 0, one thread does all.
            tune: [self.choices("CHUNK", &[65_536, 0, 4096, 16_384, 262_144, 1_048_576])].into(),
            ..self.kernel("simd")
        };
        [plain, strided, simd]
    }

    fn kernel(&self, name: &str) -> KernelTable {
        KernelTable { any_shape: true, ..KernelTable::named(self.at(name)) }
    }

    /// `derived` must give `GROUPS`, the number of workgroups.
    fn shader(&self, name: &str, derived: &[(&str, Value)]) -> KernelTable {
        let derived =
            [("ELEMENTS", self.elements.as_str().into())].into_iter().chain(derived.to_vec());
        let bind = |(variable, to): &(String, BindEntry)| (variable.clone(), self.at(to.clone()));
        KernelTable {
            source: Some(self.at(SHADER)),
            derive: derived.map(|(name, value)| (name.into(), self.at(value))).collect(),
            bind: self.bindings.iter().map(bind).collect(),
            workgroups: vec![self.at("min(GROUPS, 32768)"), self.at("ceil_div(GROUPS, 32768)")],
            ..self.kernel(name)
        }
    }

    fn choices(&self, name: &str, values: &[i32]) -> (String, Spanned<Vec<Value>>) {
        (name.into(), self.at(Vec::from_iter(values.iter().copied().map(Value::from))))
    }

    fn at<T>(&self, value: impl Into<T>) -> Spanned<T> {
        Spanned::new(self.span.clone(), value.into())
    }
}

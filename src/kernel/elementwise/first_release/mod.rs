//! The text that identifies a formula's kernels.
//!
//! The first release hashed the whole source of its shader and of its interpreter. Users' formulas
//! must keep those identities, so copies of that source are kept here. They are never run, and must
//! never be edited. Today's source is added as [`source_version`] says.

use crate::kernel::source_version;

/// The template that stands for `strided.wgsl`.
pub(super) const STRIDED: &str = include_str!("strided.txt");

/// `shader` is a formula's shader, made from [`STRIDED`].
pub(super) fn shader_version(shader: &str) -> String {
    source_version(shader, [include_str!("../strided.wgsl"), include_str!("../functions.wgsl")])
}

pub(super) fn function_version(shader: &str) -> String {
    let files = [
        include_str!("../functions.wgsl"),
        include_str!("../lanes.rs"),
        include_str!("../long.rs"),
        include_str!("../program.rs"),
        include_str!("../run.rs"),
    ];
    source_version(&[shader, include_str!("cpu.txt")].concat(), files)
}

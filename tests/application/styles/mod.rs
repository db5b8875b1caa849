//! Shaders as people write them.

mod directives;
mod drafts;
mod launches;
mod uniforms;

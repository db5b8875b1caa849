//! The operation that is simulated: a function for the CPU and a shader for the GPUs.

use bytemuck::{cast_slice, cast_slice_mut};

use super::oracle::{FATAL, mix};
use crate::error::{Error, Result};
use crate::kernel::{ComputeKernel, Implementations, KernelFile, Point, Slot, Value};

/// Of each kernel, the variant that is the fastest and is wrong, and the one that may never return.
const WRONG: Point = Point(2);
pub const ENDLESS: Point = Point(4);

const TOML: &str = r#"
    kernel = [
      { name = "loop", function = "none", reference = true, tune = { V = [0, 1, 2, 3, 4] } },
      { name = "shader", source = "none.wgsl", reference = true, tune = { V = [0, 1, 2, 3, 4] }, workgroups = [1] },
    ]
    [operation]
    name = "mix"
    args = [
      { name = "a", access = "read", type = "u32", shape = ["n"] },
      { name = "y", access = "read_write", type = "u32", shape = ["n"] },
      { name = "out", access = "write", type = "u32", shape = ["n"] },
      { name = "salt", type = "f32" },
    ]
"#;

const SHADER: &str = "
    @group(0) @binding(0) var<storage, read> a: array<u32>;
    @group(0) @binding(1) var<storage, read_write> y: array<u32>;
    @group(0) @binding(2) var<storage, read_write> out: array<u32>;
    override V: u32;
    @compute @workgroup_size(V + 1) fn main() { y[0] += a[0]; out[0] = a[0]; }
";

/// Their own code is never run, since the simulated devices run [`interpret`] in its place.
pub fn all() -> Implementations {
    let file = KernelFile::from_text("mix.toml", TOML).source("none.wgsl", SHADER).function(
        "none",
        "1",
        |_| Ok(()),
    );
    Implementations::of(file.read(&Default::default(), &mut Default::default()).unwrap()).unwrap()
}

pub fn interpret(
    kernel: &ComputeKernel,
    mut slots: Vec<Slot<'_>>,
    scalars: &[Value],
) -> Result<()> {
    let salt = scalars[0].as_f64().unwrap() as u32;
    if salt == FATAL {
        return Err(Error::kernel("fatal salt"));
    }
    let salt = salt.wrapping_add(u32::from(kernel.point == WRONG));
    let [Slot::Input(a), Slot::Output(Some(y)), Slot::Output(Some(out))] = &mut slots[..] else {
        panic!("{kernel}")
    };
    for ((a, y), out) in cast_slice(a).iter().zip(cast_slice_mut(y)).zip(cast_slice_mut(out)) {
        (*y, *out) = mix(*a, *y, salt);
    }
    Ok(())
}

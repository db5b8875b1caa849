//! `matmul_quantized` on the CPU.

use kernelyard_simd::{Matrix, Quantized, multiply_quantized};

use crate::error::Result;
use crate::kernel::CpuCall;
use crate::ops::numbers::fill_floats;
use crate::ops::products::{method, stored};

pub(super) fn product(call: &mut CpuCall<'_>) -> Result<()> {
    let (m, k, method) = (call.integer("m")?, call.integer("k")?, method(call)?);
    let a = Matrix::strided(stored(call, "a")?, 0, [m, k], k);
    let weights = Quantized {
        bytes: call.input("weights")?,
        scales: stored(call, "scales")?,
        zeros: stored(call, "zeros")?,
        bits: call.integer("bits")?,
        group: call.integer("group")?,
        rows: call.integer("n")?,
        cols: k,
    };
    fill_floats(call, "c", |c| multiply_quantized(a, weights, c, method))
}

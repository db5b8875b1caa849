//! Turns a small matrix that is in the cache.

type Quad = [f32; 4];

/// Writes the `rows` by `cols` elements of `from` to `to`, transposed. Each comes with the distance
/// between its rows.
pub fn transpose(
    (from, from_stride): (&[f32], usize),
    [rows, cols]: [usize; 2],
    (to, to_stride): (&mut [f32], usize),
) {
    let (whole_rows, whole_cols) = (rows - rows % 4, cols - cols % 4);
    for row in (0..whole_rows).step_by(4) {
        let line = |at: usize| from[(row + at) * from_stride..][..cols].as_chunks().0;
        let quads = line(0).iter().zip(line(1)).zip(line(2)).zip(line(3));
        for (index, (((&a, &b), &c), &d)) in quads.enumerate() {
            let to = &mut to[4 * index * to_stride + row..][..3 * to_stride + 4];
            for (at, quad) in turned([a, b, c, d]).iter().enumerate() {
                to[at * to_stride..][..4].copy_from_slice(quad);
            }
        }
    }
    for row in 0..rows {
        for col in if row < whole_rows { whole_cols } else { 0 }..cols {
            to[col * to_stride + row] = from[row * from_stride + col];
        }
    }
}

/// The compiler does not find these shuffles by itself.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn turned(quads: [Quad; 4]) -> [Quad; 4] {
    let [mut a, mut b, mut c, mut d]: [_; 4] = bytemuck::cast(quads);
    // SAFETY: every x86-64 has SSE.
    unsafe { std::arch::x86_64::_MM_TRANSPOSE4_PS(&mut a, &mut b, &mut c, &mut d) };
    bytemuck::cast([a, b, c, d])
}

#[cfg(not(target_arch = "x86_64"))]
#[inline(always)]
fn turned(quads: [Quad; 4]) -> [Quad; 4] {
    [0, 1, 2, 3].map(|col| quads.map(|quad| quad[col]))
}

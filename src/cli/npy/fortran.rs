//! From column-major order to row-major.

/// Elements along each side of a block, whose lines all stay in cache.
const BLOCK: usize = 16;

/// `stored` has every element of the shape, each of `size` bytes.
pub fn to_row_major(stored: Vec<u8>, shape: &[usize], size: usize) -> Vec<u8> {
    let axes = Vec::from_iter(shape.iter().copied().filter(|&axis| axis != 1));
    let (&[first, ref middle @ .., last], false) = (&axes[..], stored.is_empty()) else {
        return stored;
    };
    // With a constant size, each copy compiles to one instruction.
    let transpose = match size {
        1 => transpose::<1>,
        2 => transpose::<2>,
        4 => transpose::<4>,
        8 => transpose::<8>,
        _ => transpose::<0>,
    };
    let (mut transposed, planes) = (vec![0; stored.len()], middle.iter().product::<usize>());
    for plane in 0..planes {
        // This plane's index in column-major order.
        let (stored_plane, _) = middle.iter().rfold((0, plane), |(stored_plane, rest), axis| {
            (stored_plane * axis + rest % axis, rest / axis)
        });
        let (from, to) =
            (&stored[stored_plane * first * size..], &mut transposed[plane * last * size..]);
        transpose(from, to, [first, last], planes, size);
    }
    transposed
}

/// Transposes one plane. Its rows are interleaved with those of the other planes.
fn transpose<const SIZE: usize>(
    from: &[u8],
    to: &mut [u8],
    [rows, cols]: [usize; 2],
    planes: usize,
    size: usize,
) {
    let size = if SIZE == 0 { size } else { SIZE };
    for top in (0..rows).step_by(BLOCK) {
        for left in (0..cols).step_by(BLOCK) {
            for row in top..rows.min(top + BLOCK) {
                for col in left..cols.min(left + BLOCK) {
                    let (source, target) = (col * planes * rows + row, row * planes * cols + col);
                    to[target * size..][..size].copy_from_slice(&from[source * size..][..size]);
                }
            }
        }
    }
}

//! From column-major order to row-major.

/// Elements along each side of a block, whose lines all stay in cache.
const BLOCK: usize = 16;

/// `stored` has every element of the shape, each of `size` bytes.
pub fn to_row_major(stored: Vec<u8>, shape: &[usize], size: usize) -> Vec<u8> {
    let axes = Vec::from_iter(shape.iter().copied().filter(|&axis| axis != 1));
    let (&[first, ref middle @ .., last], false) = (&axes[..], stored.is_empty()) else {
        return stored;
    };
    // With a size that is known, a copy is one instruction.
    let turn = match size {
        1 => turn::<1>,
        2 => turn::<2>,
        4 => turn::<4>,
        8 => turn::<8>,
        _ => turn::<0>,
    };
    let (mut turned, planes) = (vec![0; stored.len()], middle.iter().product::<usize>());
    for plane in 0..planes {
        // The same indices along the middle axes, counted with the first of them the fastest.
        let (own, _) = middle
            .iter()
            .rfold((0, plane), |(own, rest), axis| (own * axis + rest % axis, rest / axis));
        let (from, to) = (&stored[own * first * size..], &mut turned[plane * last * size..]);
        turn(from, to, [first, last], planes, size);
    }
    turned
}

/// Transposes one plane, whose lines have those of the other planes between them.
fn turn<const SIZE: usize>(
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

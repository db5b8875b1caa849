//! The entry points, which decide the part that each operand plays.

use crate::blocked::{self, Blocking};
use crate::matrix::Matrix;
use crate::output::{Finish, Output};
use crate::quantized::Quantized;
use crate::thin::{self, Long};
use crate::windows::Windows;

#[derive(Clone, Copy)]
pub enum Method {
    Blocked(Blocking),
    /// For a result with few rows or few columns. A task takes this many of the others.
    Thin(usize),
}

/// Fills `c` with the rows of a × b.
pub fn multiply(a: Matrix<'_>, b: Matrix<'_>, c: &mut [f32], method: Method, finish: Finish<'_>) {
    let (b, terms, c_len) = (b.transposed(), a.cols, c.len());
    assert!(b.cols == terms && c_len == a.rows * b.rows);
    if c.is_empty() {
        return;
    }
    let output = Output::new(c, [a.rows, b.rows], finish);
    // The second operand is the packed one, or the long one.
    let is_swapped = match method {
        Method::Thin(_) => a.rows > b.rows,
        // A line is streamed in place only if it runs along memory. If both operands' do, it is
        // whichever way transposes less: `b`, or else `a` and the result.
        Method::Blocked(_) if a.is_by_rows && b.is_by_rows => {
            a.rows * terms + c_len < b.rows * terms
        }
        Method::Blocked(_) => b.is_by_rows,
    };
    let (a, b, output) = if is_swapped { (b, a, output.transposed()) } else { (a, b, output) };
    match method {
        Method::Blocked(sizes) => blocked::multiply(&a, &b, [a.rows, b.rows, terms], sizes, output),
        Method::Thin(task) => thin::multiply(a, Long::Floats(b), task, output),
    }
}

/// Fills `c` with the rows of a × weightsᵀ.
pub fn multiply_quantized(a: Matrix<'_>, weights: Quantized<'_>, c: &mut [f32], method: Method) {
    assert!(weights.cols == a.cols && c.len() == a.rows * weights.rows);
    if c.is_empty() {
        return;
    }
    let output = Output::new(c, [a.rows, weights.rows], &|_, _| {});
    let blocking = match method {
        Method::Thin(task) if weights.is_in_steps() => {
            return thin::multiply(a, Long::Quantized(weights), task, output);
        }
        Method::Thin(_) => Blocking::default(),
        Method::Blocked(blocking) => blocking,
    };
    blocked::multiply(&weights, &a, [weights.rows, a.rows, a.cols], blocking, output.transposed());
}

/// Fills `out` with a plane for each filter of each image. The rows that `finish` gets are the
/// filters.
pub fn convolve(
    filters: Matrix<'_>,
    windows: Windows<'_>,
    out: &mut [f32],
    blocking: Blocking,
    finish: Finish<'_>,
) {
    if out.is_empty() {
        return;
    }
    let shape = [filters.rows, windows.height * windows.width];
    assert!(filters.cols == windows.terms.len() && out.len().is_multiple_of(shape[0] * shape[1]));
    let sizes = [filters.rows, out.len() / filters.rows, filters.cols];
    blocked::multiply(&filters, &windows, sizes, blocking, Output::new(out, shape, finish));
}

//! A product's result, of which each task writes its own rectangle.

use std::marker::PhantomData;
use std::ops::Range;

use crate::scratch::Scratch;
use crate::transpose::transpose;

/// Is given each finished run of one row of the result, while that is in the cache, with the row and
/// the column where it starts.
pub type Finish<'a> = &'a (dyn Fn([usize; 2], &mut [f32]) + Sync);

/// One or more matrices of `height` by `width`, whose columns are counted together.
pub struct Output<'a> {
    start: *mut f32,
    len: usize,
    height: usize,
    width: usize,
    /// Whether the product's rows are the result's columns.
    is_transposed: bool,
    finish: Finish<'a>,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: threads reach the elements only through `write`, whose callers keep them apart.
unsafe impl Sync for Output<'_> {}

impl<'a> Output<'a> {
    pub fn new(values: &'a mut [f32], [height, width]: [usize; 2], finish: Finish<'a>) -> Self {
        let (start, len) = (values.as_mut_ptr(), values.len());
        Self { start, len, height, width, is_transposed: false, finish, borrow: PhantomData }
    }

    pub fn transposed(self) -> Self {
        Self { is_transposed: !self.is_transposed, ..self }
    }

    /// Stores the sums of a rectangle of the product. Their rows are `stride` apart.
    ///
    /// # Safety
    ///
    /// No other call that runs at the same time may have an overlapping rectangle.
    pub unsafe fn write(&self, area: [Range<usize>; 2], sums: &[f32], stride: usize) {
        let ([mut rows, mut cols], mut sums, mut stride) = (area, sums, stride);
        let mut scratch = Scratch::default();
        if self.is_transposed {
            let turned = scratch.floats(rows.len() * cols.len());
            transpose((sums, stride), [rows.len(), cols.len()], (turned, rows.len()));
            (sums, stride, rows, cols) = (turned, rows.len(), cols, rows);
        }
        assert!(rows.end <= self.height);
        let mut done = 0;
        while done < cols.len() {
            let (item, col) = ((cols.start + done) / self.width, (cols.start + done) % self.width);
            let len = (cols.len() - done).min(self.width - col);
            for (index, row) in rows.clone().enumerate() {
                let at = (item * self.height + row) * self.width + col;
                assert!(at + len <= self.len);
                // SAFETY: the run is within the borrowed slice. Each row and column has an element
                // of its own, so the caller's promise means that no other thread has any of these.
                let run = unsafe { std::slice::from_raw_parts_mut(self.start.add(at), len) };
                run.copy_from_slice(&sums[index * stride + done..][..len]);
                (self.finish)([row, col], run);
            }
            done += len;
        }
    }
}

//! Copying a view's elements out of its tensor and into it, on the host.

use smallvec::{SmallVec, smallvec};

use super::View;

impl View {
    /// Fills `to` with its elements of `size` bytes in row-major order, from the `first` on.
    pub fn gather(&self, size: usize, first: usize, tensor: &[u8], to: &mut [u8]) {
        match size {
            1 => self.gather_as::<1>(first, tensor, to),
            2 => self.gather_as::<2>(first, tensor, to),
            4 => self.gather_as::<4>(first, tensor, to),
            _ => self.in_bytes(size).gather_as::<1>(first * size, tensor, to),
        }
    }

    /// Overwrites its elements of `size` bytes with those of `from`, in row-major order.
    pub fn scatter(&self, size: usize, from: &[u8], tensor: &mut [u8]) {
        match size {
            4 => self.scatter_as::<4>(from, tensor),
            _ => self.in_bytes(size).scatter_as::<1>(from, tensor),
        }
    }

    fn gather_as<const SIZE: usize>(&self, first: usize, tensor: &[u8], to: &mut [u8]) {
        let (tensor, to) = (tensor.as_chunks::<SIZE>().0, to.as_chunks_mut::<SIZE>().0);
        self.for_each_row(first, to.len(), |done, count, start, stride| {
            let to = &mut to[done..][..count];
            match stride {
                0 => to.fill(tensor[start]),
                1 => to.copy_from_slice(&tensor[start..][..count]),
                _ => {
                    for (to, index) in to.iter_mut().zip(0..) {
                        *to = tensor[start.wrapping_add_signed(index * stride)];
                    }
                }
            }
        });
    }

    fn scatter_as<const SIZE: usize>(&self, from: &[u8], tensor: &mut [u8]) {
        let (from, tensor) = (from.as_chunks::<SIZE>().0, tensor.as_chunks_mut::<SIZE>().0);
        self.for_each_row(0, from.len(), |done, count, start, stride| {
            let from = &from[done..][..count];
            if stride == 1 {
                return tensor[start..][..count].copy_from_slice(from);
            }
            for (from, index) in from.iter().zip(0..) {
                tensor[start.wrapping_add_signed(index * stride)] = *from;
            }
        });
    }

    /// Visits `total` elements from the `first` on, a row at a time. `visit` gets the number of
    /// elements visited so far, and the row's length, start and stride.
    fn for_each_row(
        &self,
        first: usize,
        total: usize,
        mut visit: impl FnMut(usize, usize, usize, isize),
    ) {
        if total == 0 {
            return;
        }
        let Self { offset, axes } = self.merged();
        let (row, outer) = (axes[axes.len() - 1], &axes[..axes.len() - 1]);
        let (mut column, mut rest, mut start) = (first % row.size, first / row.size, offset);
        let mut index: SmallVec<[usize; 4]> = smallvec![0; outer.len()];
        for (index, axis) in index.iter_mut().zip(outer).rev() {
            (*index, rest) = (rest % axis.size, rest / axis.size);
            start = start.wrapping_add_signed(*index as isize * axis.stride);
        }
        let mut done = 0;
        while done < total {
            let count = (row.size - column).min(total - done);
            visit(done, count, start.wrapping_add_signed(column as isize * row.stride), row.stride);
            (done, column) = (done + count, 0);
            for (index, axis) in index.iter_mut().zip(outer).rev() {
                *index += 1;
                if *index < axis.size {
                    start = start.wrapping_add_signed(axis.stride);
                    break;
                }
                (*index, start) = (0, start.wrapping_add_signed(-axis.reach()));
            }
        }
    }
}

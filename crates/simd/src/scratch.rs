//! Working memory that a thread uses again, since fresh pages cost as much as packing them does.

use std::cell::RefCell;

use crate::isa::{Block, LANES};

/// The most floats that a thread keeps between products: 8 MiB.
const MAX_KEPT: usize = 2 << 20;

thread_local! {
    static KEPT: RefCell<Vec<Vec<f32>>> = const { RefCell::new(Vec::new()) };
}

#[derive(Default)]
pub struct Scratch(Vec<f32>);

impl Scratch {
    /// `len` floats that start at a cache line. They hold whatever was last written there.
    pub fn floats(&mut self, len: usize) -> &mut [f32] {
        if self.0.len() < len + LANES {
            // Powers of two, so that a few buffers serve every size.
            let size = (len + LANES).next_power_of_two();
            let size = if size <= MAX_KEPT { size } else { len + LANES };
            let kept = KEPT.with_borrow_mut(|kept| {
                kept.iter().position(|buffer| buffer.len() == size).map(|at| kept.remove(at))
            });
            *self = Self(kept.unwrap_or_else(|| vec![0.0; size]));
        }
        let start = self.0.as_ptr().addr().wrapping_neg() % size_of::<Block>() / size_of::<f32>();
        &mut self.0[start..][..len]
    }

    pub(crate) fn blocks(&mut self, count: usize) -> &mut [Block] {
        self.floats(count * LANES).as_chunks_mut().0
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if self.0.is_empty() || self.0.len() > MAX_KEPT {
            return;
        }
        KEPT.with_borrow_mut(|kept| {
            kept.push(std::mem::take(&mut self.0));
            while kept.iter().map(Vec::len).sum::<usize>() > MAX_KEPT {
                kept.remove(0);
            }
        });
    }
}

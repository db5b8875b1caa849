//! A GPU's buffers: those of its tensors, those of the current order, and a pool of free ones.

use foldhash::HashMap;

use super::Pool;
use crate::error::{Error, Result};
use crate::message::{Operand, TensorId, footprint};
use crate::shared::Region;

/// Past this many bytes in the pool, the oldest buffers are dropped until half is left.
const MAX_POOLED_BYTES: u64 = 1 << 30;

/// The most lent buffers that wait for their streams. Each order on shared memory looks at them all.
const MAX_RETURNED: usize = 1024;

/// Where a back end's buffers come from. Dropping the last clone of a buffer frees it.
pub trait Allocator {
    type Buffer: Clone;

    /// Whether a buffer holds zeros when it is allocated.
    const ZEROES: bool;

    fn allocate(&mut self, size: u64) -> Result<Self::Buffer>;

    /// A buffer for the application's memory. Dropping it frees nothing.
    fn import(&mut self, _: &Region) -> Result<Self::Buffer> {
        Err(Error::call("this device cannot share memory"))
    }

    /// Some free buffers have been dropped, so whatever may keep them alive must be dropped too.
    fn forget_buffers(&mut self) {}

    /// Makes the driver take back the memory of the buffers that have been dropped.
    fn reclaim(&mut self);
}

pub struct Buffers<A: Allocator> {
    pub allocator: A,
    /// The scheduler keeps `used_bytes` under this limit, and the pool may hold the remainder.
    pub limit: u64,
    used_bytes: u64,
    max_pooled_bytes: u64,
    pool: Pool<A::Buffer>,
    /// Each buffer is kept with its size, which is 0 for an imported one.
    tensors: HashMap<TensorId, (A::Buffer, u64)>,
    /// The streams on which the application may use each buffer that it has been lent. There are none
    /// for a buffer that it may keep.
    lent: HashMap<TensorId, Vec<u64>>,
    /// Lent buffers that have been freed, with the streams whose work on them may not have ended.
    returned: Vec<(A::Buffer, u64, Vec<u64>)>,
    temporaries: Vec<(A::Buffer, u64)>,
    /// While this is set, each buffer that an order uses is lent to a capture. That counts as a stream
    /// with this id, which nothing follows until [`Self::take_back`].
    pub borrower: Option<u64>,
    /// Tensors' new buffers that may hold old data. They must be cleared before their first use.
    pub needs_clearing: Vec<(A::Buffer, u64)>,
}

impl<A: Allocator> Buffers<A> {
    pub fn new(allocator: A, limit: Option<u64>) -> Self {
        let (pool, tensors, lent, returned, temporaries, needs_clearing) = Default::default();
        let limit = limit.unwrap_or(u64::MAX);
        Self {
            allocator,
            limit,
            used_bytes: 0,
            max_pooled_bytes: MAX_POOLED_BYTES,
            pool,
            tensors,
            lent,
            returned,
            temporaries,
            borrower: None,
            needs_clearing,
        }
    }

    /// A tensor's buffer, which is zero on first use.
    pub fn tensor(&mut self, tensor: &Operand) -> Result<A::Buffer> {
        self.find_or_add(tensor, true)
    }

    /// The buffer of a tensor that has no padding and is about to be overwritten, so needs no clearing.
    pub fn overwritten(&mut self, tensor: &Operand) -> Result<A::Buffer> {
        self.find_or_add(tensor, false)
    }

    /// A tensor's buffer, for the application to use on the stream with this id.
    pub fn lend(&mut self, tensor: &Operand, stream: u64) -> Result<A::Buffer> {
        self.tensor(tensor).inspect(|_| self.record_loan(tensor.part.tensor, stream))
    }

    fn record_loan(&mut self, tensor: TensorId, stream: u64) {
        let streams = self.lent.entry(tensor).or_default();
        if !streams.contains(&stream) {
            streams.push(stream);
        }
    }

    /// Ends the loans to a [borrower](Self::borrower), whose work must have ended.
    pub fn take_back(&mut self, borrower: u64) {
        self.lent.retain(|_, streams| {
            let was_only_loan = streams[..] == [borrower];
            streams.retain(|&other| other != borrower);
            !was_only_loan
        });
        self.follow(borrower);
    }

    /// A tensor's buffer, for the application to keep as long as it likes. It never returns to the pool.
    pub fn give_away(&mut self, tensor: &Operand) -> Result<A::Buffer> {
        let buffer = self.tensor(tensor)?;
        self.lent.entry(tensor.part.tensor).or_default();
        Ok(buffer)
    }

    /// Whether the application has this tensor's buffer too.
    pub fn is_shared(&self, tensor: TensorId) -> bool {
        self.lent.contains_key(&tensor) || matches!(self.tensors.get(&tensor), Some((_, 0)))
    }

    /// Records that all later orders follow the work that is on this stream now. Only so can a lent
    /// buffer be used again: its stream may be gone by the time that it is freed.
    pub fn follow(&mut self, stream: u64) {
        for (buffer, size, mut streams) in std::mem::take(&mut self.returned) {
            streams.retain(|&other| other != stream);
            if streams.is_empty() {
                self.release(buffer, size);
            } else {
                self.returned.push((buffer, size, streams));
            }
        }
    }

    fn find_or_add(&mut self, tensor: &Operand, must_be_zero: bool) -> Result<A::Buffer> {
        if let Some(borrower) = self.borrower {
            self.record_loan(tensor.part.tensor, borrower);
        }
        if let Some((buffer, _)) = self.tensors.get(&tensor.part.tensor) {
            return Ok(buffer.clone());
        }
        if let Some(region) = tensor.host.gpu_region() {
            let buffer = self.allocator.import(region)?;
            self.tensors.insert(tensor.part.tensor, (buffer.clone(), 0));
            return Ok(buffer);
        }
        let size = footprint(tensor.host.len());
        let (buffer, is_zero) = self.take(size)?;
        if must_be_zero && !is_zero {
            self.needs_clearing.push((buffer.clone(), size));
        }
        self.tensors.insert(tensor.part.tensor, (buffer.clone(), size));
        Ok(buffer)
    }

    /// A buffer for the current order only. Its contents are undefined.
    pub fn temporary(&mut self, len: usize) -> Result<A::Buffer> {
        let size = footprint(len);
        let own = self.borrower.and_then(|id| self.scratch_of(id, size));
        let buffer = match own {
            Some(position) => self.returned.swap_remove(position).0,
            None => self.take(size)?.0,
        };
        self.temporaries.push((buffer.clone(), size));
        Ok(buffer)
    }

    /// No tensor is freed while a capture is made, so all that it has returned were its temporaries.
    fn scratch_of(&self, borrower: u64, size: u64) -> Option<usize> {
        self.returned.iter().position(|(_, own, streams)| *own == size && streams[..] == [borrower])
    }

    pub fn has_temporaries(&self) -> bool {
        !self.temporaries.is_empty()
    }

    /// Releases the current order's temporaries. That is safe before it has run, since the GPU runs
    /// orders in sequence.
    pub fn end_order(&mut self) {
        while let Some((buffer, size)) = self.temporaries.pop() {
            match self.borrower {
                Some(borrower) => self.returned.push((buffer, size, vec![borrower])),
                None => self.release(buffer, size),
            }
        }
    }

    pub fn free(&mut self, tensor: TensorId) {
        match (self.tensors.remove(&tensor), self.lent.remove(&tensor)) {
            (None | Some((_, 0)), _) => {}
            (Some((buffer, size)), None) => self.release(buffer, size),
            (Some((_, size)), Some(streams)) if streams.is_empty() => self.used_bytes -= size,
            (Some((buffer, size)), Some(streams)) => {
                self.returned.push((buffer, size, streams));
                let bytes: u64 = self.returned.iter().map(|&(_, size, _)| size).sum();
                if bytes > self.max_pooled_bytes || self.returned.len() > MAX_RETURNED {
                    self.drop_returned();
                }
            }
        }
    }

    pub fn stop_pooling(&mut self) {
        self.max_pooled_bytes = 0;
        self.trim(0);
    }

    pub fn pooled_bytes(&self) -> u64 {
        self.pool.bytes
    }

    /// A buffer, and whether it is known to hold zeros.
    fn take(&mut self, size: u64) -> Result<(A::Buffer, bool)> {
        let taken = match self.pool.take(size) {
            Some(buffer) => (buffer, false),
            None => (self.create(size)?, A::ZEROES),
        };
        self.used_bytes += size;
        Ok(taken)
    }

    fn create(&mut self, size: u64) -> Result<A::Buffer> {
        if self.used_bytes + size > self.limit {
            self.drop_returned();
        }
        self.trim(self.limit.saturating_sub(self.used_bytes + size));
        self.allocator.allocate(size).or_else(|_| {
            self.drop_returned();
            self.trim(0);
            self.allocator.reclaim();
            self.allocator.allocate(size)
        })
    }

    fn release(&mut self, buffer: A::Buffer, size: u64) {
        self.used_bytes -= size;
        self.pool.put(buffer, size);
        if self.pool.bytes > self.max_pooled_bytes {
            self.trim(self.max_pooled_bytes / 2);
        }
    }

    /// The driver frees a buffer only once the whole device is done with it.
    fn drop_returned(&mut self) {
        self.used_bytes -= self.returned.drain(..).map(|(_, size, _)| size).sum::<u64>();
    }

    fn trim(&mut self, bytes: u64) {
        if self.pool.trim(bytes) {
            self.allocator.forget_buffers();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::HostBuffer;
    use crate::message::Part;

    /// Its buffers are numbered from 1.
    struct Counter(u32);

    impl Allocator for Counter {
        type Buffer = u32;

        const ZEROES: bool = true;

        fn allocate(&mut self, _: u64) -> Result<u32> {
            self.0 += 1;
            Ok(self.0)
        }

        fn reclaim(&mut self) {}
    }

    #[test]
    fn a_borrower_reuses_its_scratch_and_nobody_else_gets_its_buffers_until_they_are_taken_back() {
        let (mut buffers, mut ids) = (Buffers::new(Counter(0), None), slotmap::SlotMap::with_key());
        let [freed, kept] = [(); 2].map(|()| Operand {
            part: Part { tensor: ids.insert(()), start: 0, len: 64 },
            host: HostBuffer::zeros(64),
        });
        let scratch = |buffers: &mut Buffers<Counter>, count| {
            let mut taken = Vec::from_iter((0..count).map(|_| buffers.temporary(64).unwrap()));
            buffers.end_order();
            taken.sort_unstable();
            taken
        };
        buffers.borrower = Some(7);
        assert_eq!([scratch(&mut buffers, 1), scratch(&mut buffers, 1)], [[1], [1]]);
        assert_eq!([&freed, &kept].map(|it| buffers.tensor(it).unwrap()), [2, 3]);
        buffers.borrower = None;
        buffers.free(freed.part.tensor);
        buffers.follow(8);
        assert_eq!(scratch(&mut buffers, 1), [4]);

        buffers.take_back(7);
        buffers.free(kept.part.tensor);
        assert_eq!(scratch(&mut buffers, 4), [1, 2, 3, 4]);
    }
}

//! Transfers that wait for the stream, for a host that needs a result before it can go on.

use std::ops::Range;
use std::sync::Arc;

use kernelyard_core::error::Result;

use super::api::{Api, Command, Slice};

/// Large enough that the wait for each chunk adds little.
const CHUNK_BYTES: usize = 2 << 20;

pub(crate) struct BlockingTransfers<A: Api> {
    api: Arc<A>,
    /// Made at the first transfer. No command uses it between transfers.
    pinned: Option<Arc<A::Pinned>>,
}

impl<A: Api> BlockingTransfers<A> {
    pub fn new(api: Arc<A>) -> Self {
        Self { api, pinned: None }
    }

    /// # Safety
    ///
    /// The slice must lie within its buffer.
    pub unsafe fn read(&mut self, from: &Slice<A>) -> Result<Vec<u8>> {
        let mut values = Vec::with_capacity(from.bytes.len());
        for chunk in chunks(from.bytes.clone()) {
            let (pinned, len) = (self.take_pinned()?, chunk.len());
            // SAFETY: the chunk fits both memories, and the device has finished before it is read.
            unsafe {
                self.run(Command::Download(Slice::new(&from.buffer, chunk), pinned.clone()))?;
                values.extend_from_slice(std::slice::from_raw_parts(A::address(&pinned), len));
            }
            self.pinned = Some(pinned);
        }
        Ok(values)
    }

    /// # Safety
    ///
    /// The buffer must have room for the values from `start` on.
    pub unsafe fn write(&mut self, values: &[u8], to: &Arc<A::Buffer>, start: usize) -> Result<()> {
        for chunk in chunks(0..values.len()) {
            let pinned = self.take_pinned()?;
            let place = Slice::new(to, start + chunk.start..start + chunk.end);
            // SAFETY: the chunk fits both memories, and no command uses the pinned one yet.
            unsafe {
                A::address(&pinned).copy_from(values[chunk.clone()].as_ptr(), chunk.len());
                self.run(Command::Upload(pinned.clone(), place))?;
            }
            self.pinned = Some(pinned);
        }
        Ok(())
    }

    /// It is put back only after a transfer that has ended, since a failed one may still use it.
    fn take_pinned(&mut self) -> Result<Arc<A::Pinned>> {
        self.pinned.take().map_or_else(|| self.api.allocate_pinned(CHUNK_BYTES).map(Arc::new), Ok)
    }

    /// # Safety
    ///
    /// As for [`Api::enqueue`].
    unsafe fn run(&self, command: Command<A>) -> Result<()> {
        // SAFETY: the caller vouches for the command.
        unsafe { self.api.enqueue(&[command]) }?;
        self.api.wait(&self.api.record()?)
    }
}

fn chunks(bytes: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    bytes.clone().step_by(CHUNK_BYTES).map(move |start| start..bytes.end.min(start + CHUNK_BYTES))
}

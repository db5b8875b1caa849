//! Copying a large tensor's bytes. One core copies at a fraction of the speed of a GPU's link, and
//! at a fraction of that if it must also fault the pages in.

use parking_lot::Mutex;

/// More threads would only wait for the memory.
const MAX_THREADS: usize = 8;

/// Enough to pay for starting a thread. It is also one huge page.
const BYTES_PER_THREAD: usize = 2 << 20;

/// `copy_from_slice`, on several threads if the slices are large.
pub(crate) fn copy(from: &[u8], to: &mut [u8]) {
    if from.len() < 2 * BYTES_PER_THREAD {
        return to.copy_from_slice(from);
    }
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let threads = (from.len() / BYTES_PER_THREAD).min(cores).min(MAX_THREADS);
    let share = from.len().div_ceil(threads);
    let shares = Mutex::new(from.chunks(share).zip(to.chunks_mut(share)));
    let next_share = || shares.lock().next();
    let work = || {
        while let Some((from, to)) = next_share() {
            to.copy_from_slice(from);
        }
    };
    std::thread::scope(|scope| {
        // If a thread cannot start, the others take its share.
        for _ in 1..threads {
            let thread = std::thread::Builder::new().name("kernelyard-copy".into());
            let _ = thread.spawn_scoped(scope, work);
        }
        work();
    });
}

/// [`copy`], into memory that has just been allocated. Huge pages spare it most of its faults.
pub(crate) fn copy_to_new(from: &[u8], to: &mut [u8]) {
    #[cfg(target_os = "linux")]
    if to.len() >= 2 * BYTES_PER_THREAD {
        let skipped = to.as_ptr().addr().wrapping_neg() % BYTES_PER_THREAD;
        let pages = &mut to[skipped..];
        let len = pages.len() - pages.len() % BYTES_PER_THREAD;
        // SAFETY: the range lies within `to`, and this advice changes none of its bytes.
        unsafe { libc::madvise(pages.as_mut_ptr().cast(), len, libc::MADV_HUGEPAGE) };
    }
    copy(from, to);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_is_copied_however_the_length_divides() {
        let mut all = vec![0; 5 * BYTES_PER_THREAD + 3];
        fastrand::Rng::with_seed(1).fill(&mut all);
        for len in [0, 2 * BYTES_PER_THREAD - 1, 2 * BYTES_PER_THREAD, all.len()] {
            let mut copied = vec![0; len];
            copy_to_new(&all[..len], &mut copied);
            assert!(copied == all[..len], "{len}");
        }
    }
}

//! Draws a large tensor's pieces on several threads.

use rayon::ThreadPoolBuilder;
use rayon::prelude::*;

use crate::data::{Piece, in_order};
use crate::error::{Error, Result};

/// An [`Executor`](crate::data::Executor) that starts up to this many threads.
pub(crate) fn in_parallel(pieces: Vec<Piece<'_>>, threads: usize) -> Result<()> {
    let threads = threads.min(pieces.len());
    if threads <= 1 {
        return in_order(pieces);
    }
    // Not the global pool, whose threads a forked process lacks.
    let pool = ThreadPoolBuilder::new().num_threads(threads).build();
    let pool = pool.map_err(|error| Error::out_of_memory(&error).with_source(error))?;
    pool.install(|| pieces.into_par_iter().for_each(|it| it()));
    Ok(())
}

//! Compares a candidate with a reference, for proofs, audits and checks, and forecasts a run's
//! time.
//!
//! What to run next depends on how the last runs went. So each of these is a [`Procedure`], which
//! asks for a stage of runs and is resumed with their outcome. It has no thread, clock or device.
//! Each file imports only from those above it in this list.
//!
//! | File | Job |
//! |---|---|
//! | [`verdict`] | What a procedure can conclude. |
//! | [`cache`] | Keeps the hard data that a pair of kernels takes. |
//! | [`verifier`], [`procedure`] | Get runs made, in short stages. |
//! | [`bounds`] | Bounds a run's time by its size. |
//! | [`resize`] | Finds other shapes that a kernel admits. |
//! | [`forecast`] | Predicts a run's time from runs at smaller sizes. |
//! | [`shapes`] | Picks the shapes that a proof uses. |
//! | [`rounds`] | Compares the two kernels on one set of inputs. |
//! | [`hard`] | Finds the hardest data that the reference takes. |
//! | [`prove`] | Combines rounds into a proof, an audit or a check. |

mod bounds;
mod cache;
mod forecast;
mod hard;
mod procedure;
mod prove;
mod resize;
mod rounds;
mod shapes;
mod verdict;
mod verifier;

pub use bounds::size_bound;
pub use cache::HardDataCache;
pub use procedure::{Procedure, Progress};
pub use resize::approach;
pub use rounds::RoundOutcome;
pub use verdict::{Passed, StrayWrite, Verdict};
pub use verifier::Verifier;

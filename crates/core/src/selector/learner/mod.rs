//! The selector as the runtime sees it: samples and trial results go in, and [`Effect`]s come out.
//!
//! | File | What it handles |
//! |---|---|
//! | [`state`] | The [`Learner`]'s data, and publishing a plan. |
//! | [`report`] | Statistics, and what goes to the profile. |
//! | [`problems`] | Problems that appear, and those that are forgotten. |
//! | [`revise`] | New kernels, and quarantines. |
//! | [`news`] | What other processes have learned. |
//! | [`host`] | Charging the host's time to the budget. |
//! | [`offers`] | Offering the next trial. |
//! | [`results`] | A trial's stages and its result. |
//! | [`jobs`] | A job's sample. |

mod effect;
mod host;
mod jobs;
mod news;
mod offers;
mod problems;
mod report;
mod results;
mod revise;
mod state;
mod warnings;

pub use effect::Effect;
pub use state::Learner;

//! Tunes one problem: applies measuring, searching, budgeting and proving to it, on every device.
//!
//! A [`ProblemTuner`] has a [`DeviceTuner`] for each device. [`jobs`] and [`results`] feed it, the
//! [`TrialPlanner`] picks its next trial, and [`explain`] turns it into a plan for the scheduler.

mod builder;
mod device;
mod explain;
mod first_job;
mod jobs;
mod planner;
mod problem;
mod results;
mod trial_state;
mod warm_start;

pub(crate) use device::DeviceTuner;
pub(crate) use explain::INITIAL_SAMPLES;
pub(crate) use planner::TrialPlanner;
pub(crate) use problem::ProblemTuner;

//! Profiles, which Python holds as JSON text.

use std::path::PathBuf;
use std::thread;

use kernelyard::Profile;
use pyo3::prelude::*;
use tokio::sync::oneshot;

use crate::error::{ConfigError, raise};
use crate::process::refuse_if_forked;
use crate::report::json;
use crate::wait::wait;

pub fn parse(text: &str) -> PyResult<Profile> {
    serde_json::from_str(text)
        .map_err(|error| ConfigError::new_err(format!("cannot read the profile: {error}")))
}

#[pyfunction]
pub fn read_profile(py: Python, path: Option<PathBuf>) -> PyResult<String> {
    py.detach(|| json(path.map(Profile::open).transpose().map_err(raise)?.unwrap_or_default()))
}

#[pyfunction]
pub fn merge_profiles(text: &str, other: &str) -> PyResult<String> {
    let mut profile = parse(text)?;
    profile.merge(parse(other)?);
    json(profile)
}

#[pyfunction]
pub fn summarize_profile(text: &str) -> PyResult<String> {
    let profile = parse(text)?;
    json((profile.entries(), profile.quarantines()))
}

#[pyfunction]
pub fn save_profile(py: Python, text: &str, path: PathBuf) -> PyResult<()> {
    // A child may have inherited the file's lock, and would wait for itself.
    refuse_if_forked()?;
    let (update, (reply, saved)) = (parse(text)?, oneshot::channel());
    // `Profile::update` blocks on that lock. It runs on another thread, so that Ctrl-C works here.
    thread::Builder::new()
        .spawn(move || reply.send(Profile::update(path, |profile| profile.merge(update))))?;
    let lost = |_| kernelyard::Error::new(kernelyard::ErrorKind::Config, "the save was cut short");
    wait(py, async { saved.await.map_err(lost)? })
}

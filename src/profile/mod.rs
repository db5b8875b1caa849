//! What was learned, on disk: one JSON file, read at start-up and added to at shutdown.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Write};
use std::path::Path;
use std::time::Duration;

use atomic_write_file::AtomicWriteFile;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::kernel::{ComputeKernel, DeviceInfo, Fingerprint, Problem, Value};
use crate::message::Standing;

const FORMAT: u32 = 1;

/// A shader's code and speed depend on the compiler, so its version is part of a device's key.
const COMPILER: &str = "wgpu 31";

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Profile {
    format: u32,
    /// By device and driver, then by problem.
    devices: BTreeMap<String, BTreeMap<String, Vec<Saved>>>,
}

/// One candidate on one problem.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Saved {
    pub kernel: String,
    pub parameters: BTreeMap<String, Value>,
    pub fingerprint: Fingerprint,
    pub serving: bool,
    nanoseconds: Vec<u64>,
    verdict: Option<Verdict>,
    /// The references that the verdict was reached against.
    references: Fingerprint,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Verdict {
    Proven,
    Rejected(String),
}

impl Saved {
    pub fn new(
        kernel: &ComputeKernel,
        standing: &Standing,
        references: Fingerprint,
        samples: impl Iterator<Item = Duration>,
        serving: bool,
    ) -> Self {
        Self {
            kernel: kernel.template().name().into(),
            parameters: kernel.tuned().map(|(name, value)| (name.into(), value.clone())).collect(),
            fingerprint: kernel.fingerprint,
            serving,
            nanoseconds: samples.map(|time| time.as_nanos() as u64).collect(),
            verdict: match standing {
                Standing::Proven => Some(Verdict::Proven),
                Standing::Rejected(why) => Some(Verdict::Rejected(why.clone())),
                Standing::Reference | Standing::Unproven => None,
            },
            references,
        }
    }

    pub fn samples(&self) -> impl Iterator<Item = Duration> {
        self.nanoseconds.iter().filter(|&&time| time > 0).map(|&time| Duration::from_nanos(time))
    }

    /// Its standing where these are the references. A changed reference voids a verdict.
    pub fn standing_under(&self, references: Fingerprint) -> Standing {
        match self.verdict.as_ref().filter(|_| self.references == references) {
            Some(Verdict::Proven) => Standing::Proven,
            Some(Verdict::Rejected(why)) => Standing::Rejected(why.clone()),
            None => Standing::Unproven,
        }
    }
}

impl Default for Profile {
    fn default() -> Self {
        Self { format: FORMAT, devices: BTreeMap::new() }
    }
}

impl Profile {
    /// Reads a file. One that is missing or empty is an empty profile.
    pub fn read(path: &Path) -> Result<Self> {
        let read = || match File::open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Self::default()),
            Ok(file) if file.metadata().is_ok_and(|about| about.is_file() && about.len() == 0) => {
                Ok(Self::default())
            }
            file => match serde_json::from_reader(BufReader::new(file?))? {
                profile @ Self { format: FORMAT, .. } => Ok(profile),
                Self { format, .. } => {
                    Err(io::Error::other(format!("its format is {format}, not {FORMAT}")))
                }
            },
        };
        read().map_err(|error| {
            Error::config(format!("cannot read the profile {}: {error}", path.display()))
        })
    }

    pub fn get(&self, problem: &Problem, device: &DeviceInfo) -> &[Saved] {
        let problems = self.devices.get(&key(device));
        problems.and_then(|problems| problems.get(&problem.to_string())).map_or(&[], Vec::as_slice)
    }

    pub fn put(&mut self, problem: &Problem, device: &DeviceInfo, saved: Saved) {
        replace(
            self.devices.entry(key(device)).or_default().entry(problem.to_string()).or_default(),
            saved,
        );
    }

    /// Adds these entries to a file, and keeps the others that it has. The file is replaced whole
    /// or not at all, and never if it cannot be read.
    pub fn merge_into(self, path: &Path) -> Result<()> {
        if self.devices.is_empty() {
            return Ok(());
        }
        let fail = |error: io::Error| {
            Error::config(format!("cannot write the profile {}: {error}", path.display()))
        };
        fs::create_dir_all(path.parent().unwrap_or(path)).map_err(fail)?;
        // The profile itself is replaced by renaming, so processes queue on a file beside it.
        let mut lock = path.as_os_str().to_owned();
        lock.push(".lock");
        let lock = File::create(lock).map_err(fail)?;
        lock.lock().map_err(fail)?;

        let mut merged = Self::read(path)?;
        for (device, problems) in self.devices {
            let known = merged.devices.entry(device).or_default();
            for (problem, candidates) in problems {
                let known = known.entry(problem).or_default();
                candidates.into_iter().for_each(|saved| replace(known, saved));
            }
        }
        let write = || {
            let mut file = AtomicWriteFile::open(path)?;
            let mut writer = BufWriter::new(&mut file);
            serde_json::to_writer(&mut writer, &merged)?;
            writer.flush()?;
            drop(writer);
            file.commit()
        };
        write().map_err(fail)
    }
}

fn key(device: &DeviceInfo) -> String {
    format!("{}; {}; {COMPILER}", device.model, device.driver)
}

fn replace(candidates: &mut Vec<Saved>, saved: Saved) {
    match candidates.iter_mut().find(|other| other.fingerprint == saved.fingerprint) {
        Some(older) => *older = saved,
        None => candidates.push(saved),
    }
}

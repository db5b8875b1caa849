//! A profile as one JSON document, which is read and replaced whole.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;

use kernelyard_core::profile::{FORMAT, ProfileData};
use serde::Deserialize;

use super::fault::{Fault, Outcome};
use super::lock::WriteLock;
use super::sharing;

const MAX_BYTES: u64 = 1 << 30;
const MAX_READS: usize = 8;

/// The one field that every format has.
#[derive(Deserialize)]
struct Version {
    format: u32,
}

pub(super) fn read(path: &Path) -> Outcome<ProfileData> {
    if fs::metadata(path)?.len() > MAX_BYTES {
        return Err(Fault::Unusable("it is over 1 GiB".into()));
    }
    let bytes = read_bytes(path)?;
    let text = encoding_rs::UTF_8.decode(&bytes).0;
    let parsed = serde_json::from_str::<ProfileData>(&text);
    let format = match &parsed {
        Ok(data) => data.format,
        Err(_) => serde_json::from_str::<Version>(&text)?.format,
    };
    if format == FORMAT { Ok(parsed?) } else { Err(Fault::newer(format, FORMAT)) }
}

/// Reads the file again if another machine replaces it meanwhile, which on NFS ends a read.
fn read_bytes(path: &Path) -> io::Result<Vec<u8>> {
    let is_replaced = |error: &io::Error| error.kind() == io::ErrorKind::StaleNetworkFileHandle;
    let mut attempts = std::iter::repeat_with(|| fs::read(path)).take(MAX_READS - 1);
    attempts.find(|it| !it.as_ref().is_err_and(is_replaced)).unwrap_or_else(|| fs::read(path))
}

/// Replaces the file atomically.
pub(super) fn write(lock: &WriteLock, data: &ProfileData) -> Outcome<()> {
    let fill = |file: &File| {
        let mut writer = BufWriter::new(file);
        serde_json::to_writer(&mut writer, data).map_err(io::Error::from)?;
        Ok(writer.flush()?)
    };
    let Ok(old) = fs::metadata(&lock.path) else {
        return lock.create(&lock.path, |file, _| fill(file));
    };
    let file = crate::files::replace::open(&lock.path)?;
    // That keeps the group only along with the owner, which another user cannot do.
    sharing::copy_access(&file, &old);
    fill(&file)?;
    Ok(file.commit()?)
}

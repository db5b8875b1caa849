//! Reading and comparing the files that a command line names.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use kernelyard::Result;

use crate::error::file_error;
use crate::replace;

/// The largest workload or table that is read.
const MAX_BYTES: u64 = 16 << 20;

pub fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
    if read.map_err(|error| file_error(path, error))? as u64 > MAX_BYTES {
        return Err(file_error(path, format!("the file is over {} MiB", MAX_BYTES >> 20)));
    }
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

pub fn is_same_file(a: &Path, b: &Path) -> bool {
    let [a, b] = [a, b].map(|path| std::path::absolute(replace::target(path)).ok());
    a.is_some() && a == b
}

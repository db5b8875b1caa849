//! Gets around the caches of a client of NFS, which remembers for up to a minute which file a name
//! has, or that it has none. Taking a lock on another file does not make it ask again.

use std::path::Path;
use std::{fs, io};

/// Makes the next look at a file, and at those beside it, see what other machines have made or
/// renamed. Opening a folder does that. The folder too may only seem to be missing.
pub(super) fn refresh(path: &Path) {
    if let Ok(path) = std::path::absolute(crate::files::replace::target(path)) {
        let _ = path.ancestors().skip(1).find_map(|folder| fs::read_dir(folder).ok());
    }
}

/// Renames a file to a name that seemed to be free, and fails if it is not. [`refresh`] goes by the
/// folder's time, so it can miss a change in the same tick of the server's clock as the one before.
pub(super) fn rename_new(draft: &Path, path: &Path) -> io::Result<()> {
    let outcome = match fs::hard_link(draft, path) {
        // Some file systems have no links.
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => fs::rename(draft, path),
        outcome => outcome,
    };
    let _ = fs::remove_file(draft);
    outcome
}

//! Permissions and lock files for a profile that several users share.

use std::fs::{self, File, Metadata};
use std::io;
use std::path::Path;

use super::lock::beside;

/// Opens a lock file, and creates it if it is missing. It has its permissions before it has its
/// name, so that no other user finds it read-only, even if this process is killed.
pub(super) fn open_lock(path: &Path) -> io::Result<File> {
    match open_to_lock(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
        outcome => return outcome,
    }
    let draft = beside(path, &format!(".{:016x}", fastrand::u64(..)));
    create(&draft)?;
    // Some file systems have no links. A rename might replace a lock that is held.
    let outcome = fs::hard_link(&draft, path).or_else(|_| create(path).map(drop));
    let _ = fs::remove_file(&draft);
    match outcome {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
        _ => open_to_lock(path),
    }
}

/// Creates a file, and [`share`]s it.
pub(super) fn create(path: &Path) -> io::Result<File> {
    File::create_new(path).inspect(|file| share(file, path))
}

/// NFS only locks a file that is open for writing. Other file systems also lock a read-only one, so
/// this falls back to that for another user's file.
pub(super) fn open_to_lock(path: &Path) -> io::Result<File> {
    match File::options().read(true).write(true).open(path) {
        // A file that was missing may be there by now, and would be opened read-only for no reason.
        Err(error) if error.kind() != io::ErrorKind::NotFound => File::open(path),
        outcome => outcome,
    }
}

/// Whether a file's mode lets nobody write it. That is respected even by root.
pub(super) fn is_marked_read_only(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|metadata| metadata.permissions().readonly())
}

/// Gives a new file another's group and permissions. Errors are ignored.
pub(super) fn copy_access(new: &File, other: &Metadata) {
    #[cfg(unix)]
    let _ = std::os::unix::fs::fchown(new, None, Some(std::os::unix::fs::MetadataExt::gid(other)));
    let _ = new.set_permissions(other.permissions());
}

/// Gives access to a new file or folder to everyone who could replace it anyway: those who may
/// write in its parent folder, unless that is sticky. Errors are ignored.
#[cfg(unix)]
pub(super) fn share(new: &File, path: &Path) {
    use std::fs::Permissions;
    use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};

    const STICKY: u32 = 0o1000;

    let widen = || {
        let (folder, own) =
            (fs::metadata(std::path::absolute(path)?.with_file_name(""))?, new.metadata()?);
        let may_write =
            |class: u32| folder.mode() & class & 0o222 != 0 && folder.mode() & STICKY == 0;
        let is_in_group = may_write(0o070) && fchown(new, None, Some(folder.gid())).is_ok();
        let classes = if may_write(0o007) { 0o077 } else { 0o070 * u32::from(is_in_group) };
        match classes & if own.is_dir() { 0o777 } else { 0o666 } {
            0 => Ok(()),
            added => new.set_permissions(Permissions::from_mode(own.mode() | added)),
        }
    };
    let _: io::Result<()> = widen();
}

/// On other systems, a new file inherits its folder's permissions.
#[cfg(not(unix))]
pub(super) fn share(_: &File, _: &Path) {}

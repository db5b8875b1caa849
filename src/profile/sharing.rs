//! The files of a profile that several users add to.

use std::fs::File;
use std::io;
use std::path::Path;

/// Opens a file to lock it, and makes it if it is not there.
pub(super) fn open_lock(path: &Path) -> io::Result<File> {
    match File::create_new(path) {
        Ok(file) => {
            share(&file, path);
            Ok(file)
        }
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => open_to_lock(path),
        Err(error) => Err(error),
    }
}

/// NFS locks only a file that is open for writing. Elsewhere, another user's does as well.
pub(super) fn open_to_lock(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).open(path).or_else(|_| File::open(path))
}

/// Opens a new file or folder to all who could replace it anyway: those who may write in the folder
/// that has it, unless that is sticky. Where the file system refuses, it stays as it is.
#[cfg(unix)]
pub(super) fn share(new: &File, path: &Path) {
    use std::fs::{self, Permissions};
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

/// There a new file inherits its folder's rights.
#[cfg(not(unix))]
pub(super) fn share(_: &File, _: &Path) {}

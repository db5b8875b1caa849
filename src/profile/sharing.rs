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
    use std::os::unix::fs::PermissionsExt;

    const STICKY: u32 = 0o1000;

    let widen = || {
        let folder =
            fs::metadata(std::path::absolute(path)?.with_file_name(""))?.permissions().mode();
        let own = new.metadata()?;
        let classes = [0o070, 0o007].into_iter().filter(|class| folder & class & 0o222 != 0);
        let added = classes.sum::<u32>() & if own.is_dir() { 0o777 } else { 0o666 };
        match added != 0 && folder & STICKY == 0 {
            true => new.set_permissions(Permissions::from_mode(own.permissions().mode() | added)),
            false => Ok(()),
        }
    };
    let _: io::Result<()> = widen();
}

/// There a new file inherits its folder's rights.
#[cfg(not(unix))]
pub(super) fn share(_: &File, _: &Path) {}

//! Keeps a profile to one machine, where a mount of NFS has locks that no other machine sees.
//!
//! Two machines would overwrite each other's saves there, and one could undo a write that the other
//! has under way. So the first to save puts its name in a file beside the profile.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use super::lock::beside;
use super::{nfs, sharing};

const SUFFIX: &str = ".machine";

/// Comes before each write, and fails as [`check`] does.
pub(super) fn make(profile: &Path) -> io::Result<()> {
    if has_local_locks(profile) {
        make_for(profile, &this_machine())?;
    }
    check(profile)
}

/// Fails if the profile is reserved for another machine.
pub(super) fn check(profile: &Path) -> io::Result<()> {
    let path = beside(&crate::files::replace::target(profile), SUFFIX);
    match fs::read_to_string(&path) {
        Ok(owner) if owner.trim() != this_machine() => Err(io::Error::other(format!(
            "only the machine `{}` may use it, since that one has mounted it with `nolock` or \
             `local_lock`; give each machine a profile of its own, or mount it with locks and \
             delete {}",
            owner.trim(),
            path.display()
        ))),
        _ => Ok(()),
    }
}

fn make_for(profile: &Path, machine: &str) -> io::Result<()> {
    let path = beside(profile, SUFFIX);
    if path.exists() {
        return Ok(());
    }
    let draft = beside(&path, &format!(".{:016x}", fastrand::u64(..)));
    let written = sharing::create(&draft).and_then(|mut file| {
        writeln!(file, "{machine}")?;
        file.sync_all()
    });
    written.inspect_err(|_| _ = fs::remove_file(&draft))?;
    match nfs::rename_new(&draft, &path) {
        // To be refused, it must be read, though this machine has just cached that it is missing.
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => fs::read(&path).map(drop),
        outcome => outcome,
    }
}

fn this_machine() -> String {
    fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default().trim().into()
}

/// Only Linux says so.
fn has_local_locks(profile: &Path) -> bool {
    let folder = std::path::absolute(profile).and_then(|it| it.with_file_name("").canonicalize());
    let mounts = fs::read("/proc/self/mounts").unwrap_or_default();
    folder.is_ok_and(|folder| is_locked_locally(&folder, &String::from_utf8_lossy(&mounts)))
}

/// `mounts` is in the form of `/proc/self/mounts`, where a later line hides an earlier one.
fn is_locked_locally(folder: &Path, mounts: &str) -> bool {
    let holding = mounts.lines().filter_map(|line| {
        let [_, point, _, options, ..] = Vec::from_iter(line.split(' '))[..] else { return None };
        let point = point.replace("\\040", " ");
        folder.starts_with(&point).then_some((point.len(), options))
    });
    holding.max_by_key(|&(length, _)| length).is_some_and(|(_, options)| {
        options.split(',').any(|it| it.starts_with("local_lock=") && it != "local_lock=none")
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::profile::Profile;

    #[test]
    fn the_innermost_mount_says_whether_locks_are_local() {
        let mounts = "/dev/vda / ext4 rw 0 0
s:/a /my\\040home nfs rw,vers=3,nolock,local_lock=all,addr=10.0.0.1 0 0
s:/b /my\\040home/b nfs4 rw,vers=4.2,local_lock=none 0 0
auto.c /c autofs rw 0 0
s:/c /c nfs rw,local_lock=posix 0 0";
        let folders = ["/my home/x", "/my home/b/x", "/my homes", "/c", "/my home/bb"];
        let found = folders.map(|it| is_locked_locally(Path::new(it), mounts));
        assert_eq!(found, [true, false, false, true, true]);
    }

    #[test]
    fn a_profile_that_is_reserved_for_another_machine_is_left_as_it_is() {
        let folder = tempfile::tempdir().unwrap();
        for (name, is_read) in [("profile.db", false), ("profile.json", true)] {
            let path = folder.path().join(name);
            Profile::default().save(&path).unwrap();
            let saved = fs::read(&path).unwrap();
            make_for(&path, "another one").unwrap();
            make_for(&path, &this_machine()).unwrap();

            let message = Profile::default().save(&path).unwrap_err().to_string();
            assert!(message.contains("only the machine `another one`"), "{message}");
            assert_eq!((Profile::open(&path).is_ok(), fs::read(&path).unwrap()), (is_read, saved));

            fs::remove_file(beside(&path, SUFFIX)).unwrap();
            make_for(&path, &this_machine()).unwrap();
            Profile::default().save(&path).unwrap();
        }
    }
}

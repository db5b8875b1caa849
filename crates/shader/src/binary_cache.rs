//! Compiled binaries on disk, so that a restart compiles nothing.
//!
//! Each binary is a file, named by a hash of all that went into it, and ending in a checksum. A file
//! appears whole, by a rename, so processes share the folder with no lock. Any failure is a miss.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::SystemTime;

use kernelyard_core::kernel::Fingerprint;

#[derive(Clone)]
pub struct BinaryCache {
    pub folder: PathBuf,
    pub max_bytes: u64,
}

/// Two independent hashes, since a collision would run the wrong kernel.
#[derive(Clone, Copy)]
pub struct BinaryKey([Fingerprint; 2]);

impl BinaryKey {
    pub fn new(parts: &[&str]) -> Self {
        let hash =
            |seed| parts.iter().fold(seed, |all: Fingerprint, it| all.and_bytes(it.as_bytes()));
        Self([Fingerprint(0), Fingerprint(1)].map(hash))
    }

    fn checksum(self, binary: &[u8]) -> [u8; 8] {
        self.0[0].and_bytes(binary).0.to_le_bytes()
    }
}

impl BinaryCache {
    pub fn get(&self, key: BinaryKey) -> Option<Vec<u8>> {
        let path = self.path(key);
        let contents = fs::read(&path).ok()?;
        let (binary, checksum) = contents.split_last_chunk()?;
        if *checksum != key.checksum(binary) {
            return None;
        }
        // The time of its last use decides when it is removed.
        let file = File::options().append(true).open(&path);
        let _ = file.and_then(|file| file.set_modified(SystemTime::now()));
        Some(binary.to_vec())
    }

    pub fn insert(&self, key: BinaryKey, binary: &[u8]) {
        if let Err(error) = self.write(key, binary).and_then(|()| self.trim()) {
            tracing::debug!("a compiled kernel is not kept in {}: {error}", self.folder.display());
        }
    }

    fn path(&self, BinaryKey([high, low]): BinaryKey) -> PathBuf {
        self.folder.join(format!("{:016x}{:016x}", high.0, low.0))
    }

    fn write(&self, key: BinaryKey, binary: &[u8]) -> io::Result<()> {
        fs::create_dir_all(&self.folder)?;
        let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
        file.write_all(binary)?;
        file.write_all(&key.checksum(binary))?;
        file.persist(self.path(key))?;
        Ok(())
    }

    /// Removes the files that were used longest ago, until the rest are within the limit.
    fn trim(&self) -> io::Result<()> {
        let mut files = Vec::from_iter(fs::read_dir(&self.folder)?.flatten().filter_map(|entry| {
            let metadata = entry.metadata().ok()?;
            Some((metadata.modified().ok()?, metadata.len(), entry.path()))
        }));
        files.sort();
        let mut bytes: u64 = files.iter().map(|(_, len, _)| len).sum();
        for (_, len, path) in files {
            if bytes <= self.max_bytes {
                break;
            }
            // Another process may have removed it first.
            let _ = fs::remove_file(path);
            bytes -= len;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn cache(max_bytes: u64) -> (tempfile::TempDir, BinaryCache) {
        let parent = tempfile::tempdir().unwrap();
        let folder = parent.path().join("binaries");
        (parent, BinaryCache { folder, max_bytes })
    }

    #[test]
    fn a_file_that_is_cut_short_changed_or_renamed_is_a_miss() {
        let (_parent, cache) = cache(1000);
        let [key, other] = [["a", "bc"], ["ab", "c"]].map(|parts| BinaryKey::new(&parts));
        cache.insert(key, b"binary");
        assert_eq!(cache.get(key).unwrap(), b"binary");

        let whole = fs::read(cache.path(key)).unwrap();
        fs::write(cache.path(other), &whole).unwrap();
        assert_eq!(cache.get(other), None);
        for at in 0..whole.len() {
            let mut changed = whole.clone();
            changed[at] ^= 1;
            for damaged in [&whole[..at], &changed] {
                fs::write(cache.path(key), damaged).unwrap();
                assert_eq!(cache.get(key), None);
            }
        }
    }

    #[test]
    fn the_binary_that_was_used_longest_ago_makes_room() {
        let (_parent, cache) = cache(250);
        let keys = ["first", "second", "third"].map(|name| BinaryKey::new(&[name]));
        for (seconds, key) in [(1, keys[0]), (2, keys[1])] {
            cache.insert(key, &[0; 100]);
            let file = File::options().append(true).open(cache.path(key)).unwrap();
            file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)).unwrap();
        }
        cache.get(keys[0]).unwrap();
        cache.insert(keys[2], &[0; 100]);
        assert_eq!(keys.map(|key| cache.get(key).is_some()), [true, false, true]);
    }

    #[test]
    fn a_reader_always_finds_a_whole_binary_while_others_replace_it() {
        let (_parent, cache) = cache(1 << 30);
        let (cache, key) = (&cache, BinaryKey::new(&["shared"]));
        std::thread::scope(|scope| {
            for byte in 0..4 {
                scope.spawn(move || {
                    for _ in 0..50 {
                        cache.insert(key, &[byte; 100_000]);
                        assert_eq!(cache.get(key).unwrap().len(), 100_000);
                    }
                });
            }
        });
    }
}

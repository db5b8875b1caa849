//! Running the command in a folder of its own.

use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

/// A folder to run in, which is also the user's cache folder.
pub struct Shell(pub TempDir);

pub struct Ran {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Shell {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::write(self.0.path().join(name), contents).unwrap();
    }

    /// saxpy.toml, with the reference `plain`.
    pub fn write_saxpy(&self) {
        self.write("saxpy.toml", include_str!("../saxpy/kernels.toml"));
        self.write("plain.wgsl", include_str!("../saxpy/plain.wgsl"));
    }

    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_kernelyard"));
        command
            .args(line.split(' '))
            .current_dir(self.0.path())
            .env("XDG_CACHE_HOME", self.0.path());
        command
    }

    pub fn run(&self, line: &str) -> Ran {
        let output = self.command(line).output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Ran {
            status: output.status.code().unwrap(),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
        }
    }

    pub fn json(&self, line: &str) -> Value {
        let ran = self.run(&format!("{line} --json"));
        assert_eq!(ran.status, 0, "{}", ran.stderr);
        serde_json::from_str(&ran.stdout).unwrap()
    }

    #[track_caller]
    pub fn fails(&self, line: &str, status: i32, expected: &str) {
        let ran = self.run(line);
        assert!(ran.stderr.contains(expected), "{line}: {}", ran.stderr);
        assert_eq!((ran.status, ran.stdout.as_str()), (status, ""), "{line}");
    }

    pub fn read_npy(&self, name: &str) -> (Vec<u64>, Vec<f32>) {
        let file =
            npyz::NpyFile::new(std::fs::File::open(self.0.path().join(name)).unwrap()).unwrap();
        (file.shape().to_vec(), file.into_vec().unwrap())
    }
}

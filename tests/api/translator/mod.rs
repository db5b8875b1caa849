//! WGSL keeps its meaning on CUDA and OpenCL.
//!
//! Each test runs on every native device, and reports all of its mismatches at once.

mod arithmetic;
mod barriers;
mod flow;
mod generator;
mod memory;
mod random;
mod subgroups;

use std::sync::atomic::{AtomicU32, Ordering};

use kernelyard::{Feature, KernelFile, Result, Runtime};

use crate::support::{frozen, native_devices};

/// What `out` holds before a shader runs.
const UNTOUCHED: u32 = 0xdead_beef;

/// The usual declarations of the two tensors.
const WORDS: &str = "
    @group(0) @binding(0) var<storage, read> x: array<u32>;
    @group(0) @binding(1) var<storage, read_write> out: array<u32>;";

/// A shader that reads the words `x` and writes the words `out`.
struct Program {
    source: String,
    x: Vec<u32>,
    /// The kernel's other keys.
    keys: &'static str,
    needs: Option<Feature>,
}

impl Program {
    fn new(source: String) -> Self {
        Self { source, x: vec![0], keys: "workgroups = [1]", needs: None }
    }

    /// A shader that uses [`WORDS`].
    fn of_words(source: &str) -> Self {
        Self::new(format!("{WORDS}\n{source}"))
    }

    fn run(&self, rt: &Runtime, words: usize) -> Result<Vec<u32>> {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let name = format!("program{}", COUNT.fetch_add(1, Ordering::Relaxed));
        let file = format!(
            "[operation]
            name = '{name}'
            args = [
              {{ name = 'x', access = 'read', type = 'u32', shape = ['n'] }},
              {{ name = 'out', access = 'read_write', type = 'u32', shape = ['m'] }},
            ]
            [[kernel]]
            name = 'k'
            source = 'k.wgsl'
            reference = true
            {}",
            self.keys
        );
        rt.register(
            KernelFile::from_text(&format!("{name}.toml"), &file).source("k.wgsl", &self.source),
        )?;
        let (x, out) =
            (rt.tensor([self.x.len()], &self.x)?, rt.tensor([words], &vec![UNTOUCHED; words])?);
        rt.job(&name).arg("x", &x).arg("out", &out).submit()?;
        out.read()
    }

    /// Runs on each native device that has what it needs. `judge` describes a wrong word.
    #[track_caller]
    fn check_with(&self, words: usize, judge: impl Fn(usize, u32) -> Option<String>) {
        let mut faults = Vec::new();
        for device in native_devices() {
            let rt = frozen(device);
            let has = |feature| rt.devices().iter().any(|it| it.features.contains(&feature));
            if !self.needs.is_none_or(has) {
                eprintln!("skipped on {device}, which lacks {:?}", self.needs);
                continue;
            }
            match self.run(&rt, words) {
                Err(error) => faults.push(format!("{device}: {error}")),
                Ok(out) => {
                    let wrong =
                        out.into_iter().enumerate().filter_map(|(at, word)| judge(at, word));
                    faults.extend(wrong.take(100).map(|fault| format!("{device}: {fault}")));
                }
            }
        }
        assert!(faults.is_empty(), "{}", faults.join("\n"));
    }

    #[track_caller]
    fn check(&self, expected: &[u32]) {
        self.check_with(expected.len(), |at, word| {
            (word != expected[at])
                .then(|| format!("out[{at}] is {word:#x}, not {:#x}", expected[at]))
        });
    }
}

//! The small job with which the benchmarks of overhead measure a GPU.

use kernelyard::{Graph, KernelFile, PreparedJob, Result, Runtime, Tensor};

pub const LEN: usize = 64;

pub const SHADER: &str = "@group(0) @binding(0) var<storage, read_write> x: array<f32>;
@compute @workgroup_size(64) fn main(@builtin(local_invocation_index) i: u32) { x[i] += 1.0; }";

/// The jobs in the graph.
const RECORDED: u32 = 500;

/// Each case's name, the jobs before each read, the reads in one round, and whether it is replayed.
pub const CASES: [(&str, u32, u32, bool); 3] = [
    ("in a stream", 20_000, 1, false),
    ("in a graph", 40 * RECORDED, 1, true),
    ("submit, wait and read", 1, 1000, false),
];

/// A tensor, and a job that adds 1 to each of its elements.
pub struct Counter {
    x: Tensor,
    job: PreparedJob,
    graph: Graph,
}

impl Counter {
    pub fn new(rt: &Runtime) -> Result<Self> {
        let toml = "[operation]\nname = 'count'
            args = [{ name = 'x', access = 'read_write', type = 'f32', shape = [64] }]
            [[kernel]]\nname = 'k'\nsource = 's'\nreference = true\nworkgroups = [1]";
        rt.register(KernelFile::from_text("count.toml", toml).source("s", SHADER))?;
        let x = rt.zeros::<f32>([LEN])?;
        let job = rt.job("count").arg("x", &x).prepare()?;
        let recording = rt.record("count")?;
        (0..RECORDED).try_for_each(|_| rt.job("count").arg("x", &x).submit().map(drop))?;
        Ok(Self { graph: recording.finish(&[])?, x, job })
    }

    /// Submits this many jobs, and reads how many have run in all.
    pub fn run(&self, jobs: u32, is_replayed: bool) -> Result<f32> {
        if is_replayed {
            (0..jobs / RECORDED).try_for_each(|_| self.graph.replay().call().map(drop))?;
        } else {
            (0..jobs).try_for_each(|_| self.job.submit().map(drop))?;
        }
        Ok(self.x.read::<f32>()?[0])
    }
}

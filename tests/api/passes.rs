//! Kernels of several passes, and their scratch memory.

use kernelyard::{CheckOutcome, KernelFile, Problem};

use crate::support::{assert_has, frozen, gpus, message, outcome};

const SOURCE: &str = "
    @group(0) @binding(0) var<uniform> pass_index: u32;
    @group(0) @binding(1) var<storage, read> x: array<u32>;
    @group(0) @binding(2) var<storage, read_write> total: atomic<u32>;
    @group(0) @binding(3) var<storage, read_write> out: u32;
    @compute @workgroup_size(1)
    fn gather(@builtin(global_invocation_id) id: vec3u) { atomicAdd(&total, (pass_index + 1) * x[id.x]); }
    @compute @workgroup_size(1)
    fn finish() { out = atomicLoad(&total); }";

/// `out = (1 + 2 + ... + rounds) * sum(x)`.
fn file(zeroed: bool) -> KernelFile {
    let toml = format!(
        "[operation]
        name = 'weigh'
        args = [
          {{ name = 'x', access = 'read', type = 'u32', shape = ['n'] }},
          {{ name = 'out', access = 'write', type = 'u32', shape = [] }},
          {{ name = 'rounds', type = 'u32', role = 'value' }},
        ]
        [[kernel]]
        name = 'k'
        source = 'k.wgsl'
        reference = true
        scratch = [{{ name = 'total', type = 'u32', shape = [1], zeroed = {zeroed} }}]
        pass = [
          {{ entry = 'gather', workgroups = ['n'], repeat = 'rounds' }},
          {{ entry = 'finish', workgroups = [1] }},
        ]
        [[kernel]]
        name = 'formula'
        function = 'f'
        reference = true"
    );
    KernelFile::from_text("weigh.toml", &toml).source("k.wgsl", SOURCE).function("f", "1", |call| {
        let rounds: u64 = call.integer("rounds")?;
        let sum = call.input::<u32>("x")?.iter().fold(0, |sum, x| x.wrapping_add(sum));
        call.output::<u32>("out")?[0] = sum.wrapping_mul((rounds * (rounds + 1) / 2) as u32);
        Ok(())
    })
}

#[test]
fn a_pass_repeats_as_often_as_a_job_says_and_scratch_starts_as_zeros_each_time() {
    for gpu in gpus() {
        let rt = frozen(gpu);
        let kernels = rt.register(file(true)).unwrap();
        let (x, out) = (rt.tensor([3], &[1u32, 20, 300]).unwrap(), rt.zeros::<u32>([]).unwrap());
        let job = |rounds: u32| {
            rt.job("weigh").arg("x", &x).arg("out", &out).arg("rounds", rounds).submit()?.wait()
        };
        for (rounds, expected) in [(4, 3210), (1, 321), (0, 0), (2000, 321 * 2_001_000)] {
            job(rounds).unwrap();
            assert_eq!(out.read::<u32>().unwrap(), [expected]);
        }
        assert_has(&message(job(u32::MAX)), &["`rounds`", "65536 dispatches"]);

        let problem = Problem::new(kernels[0].operation(), [("n", 3)]).unwrap();
        let passes = kernels[0]
            .template()
            .instantiate(&problem, &rt.devices()[0], &[])
            .unwrap()
            .passes()
            .unwrap();
        let launches =
            passes.iter().map(|pass| (pass.entry_point.as_str(), &pass.global_sizes[..]));
        assert_eq!(
            Vec::from_iter(launches),
            [("gather", &[[3, 1, 1]][..]), ("finish", &[[1, 1, 1]])]
        );
    }
}

#[test]
fn a_kernel_that_counts_on_zeros_without_asking_for_them_is_caught() {
    let rt = kernelyard::Runtime::builder().without_profile().build().unwrap();
    for zeroed in [true, false] {
        let kernels = rt.replace(file(zeroed)).unwrap();
        assert_eq!(outcome(&rt, &kernels[1]) == CheckOutcome::Passed, zeroed);
    }
}

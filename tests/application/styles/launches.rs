//! Counts of workgroups that are on the device, tensors that trade places, and scatters.

use kernelyard::{CheckOutcome, KernelFile};

use crate::support::{assert_has, frozen, gpus, message, outcome};

const BITONIC: &str = "struct Step { block: u32, distance: u32 }
    @group(0) @binding(0) var<storage, read> input: array<i32>;
    @group(0) @binding(1) var<storage, read_write> output: array<i32>;
    @group(0) @binding(2) var<uniform> step_of: Step;
    @compute @workgroup_size(64) fn main(@builtin(global_invocation_id) id: vec3u) {
        if id.x >= arrayLength(&input) { return; }
        let pair = vec2(input[id.x], input[id.x ^ step_of.distance]);
        let keeps_least = ((id.x & step_of.block) == 0) == ((id.x & step_of.distance) == 0);
        output[id.x] = select(max(pair.x, pair.y), min(pair.x, pair.y), keeps_least);
    }";

fn bitonic(swap: &str) -> KernelFile {
    let toml = format!(
        "[operation]\nname = 'sort'
        args = [{{ name = 'keys', access = 'read_write', type = 'i32', shape = ['n'] }}]
        require = ['n == pow(2, ceil_log(n, 2))']
        [[kernel]]\nname = 'k'\nsource = 's'\nreference = true
        scratch = [{{ name = 'spare', type = 'i32', shape = ['n'] }}]
        [[kernel.pass]]\nrepeat = {{ stage = 'ceil_log(n, 2)', step = 'stage + 1' }}\nswap = {swap}
        bind = {{ input = 'keys', output = 'spare', block = 'pow(2, stage + 1)', distance = 'pow(2, stage - step)' }}
        workgroups = ['ceil_div(n, 64)']"
    );
    KernelFile::from_text("sort.toml", &toml).source("s", BITONIC)
}

#[test]
fn a_bitonic_sort_swaps_two_buffers_in_nested_loops_for_odd_and_even_turns() {
    for gpu in gpus() {
        let (rt, mut random) = (frozen(gpu), fastrand::Rng::with_seed(1));
        assert_has(&message(rt.register(bitonic("['spare', 'keys']"))), &["then a scratch tensor"]);
        let kernels = rt.register(bitonic("['keys', 'spare']")).unwrap();
        for n in [1, 2, 4, 8, 16, 512] {
            let mut values = Vec::from_iter((0..n).map(|_| random.i32(-99..99)));
            let keys = rt.tensor([n], &values).unwrap();
            rt.job("sort").arg("keys", &keys).submit().unwrap();
            values.sort();
            assert_eq!(keys.read::<i32>().unwrap(), values);
        }
        assert_eq!(outcome(&rt, &kernels[0]), CheckOutcome::Passed);
    }
}

#[test]
fn a_texture_can_be_swapped_too() {
    let toml = "[operation]\nname = 'shift'\nargs = [
          { name = 'cells', access = 'read_write', type = 'u32', format = 'r32uint', shape = ['h', 'w', 1] },
          { name = 'turns', type = 'u32' },
        ]
        [[kernel]]\nname = 'k'\nsource = 's'\nreference = true
        scratch = [{ name = 'next', type = 'u32', format = 'r32uint', shape = ['h', 'w', 1] }]
        pass = [{ repeat = 'turns', swap = ['cells', 'next'], workgroups = ['w', 'h'] }]";
    let shader = "@group(0) @binding(0) var cells: texture_2d<u32>;
        @group(0) @binding(1) var next: texture_storage_2d<r32uint, write>;
        @compute @workgroup_size(1) fn main(@builtin(global_invocation_id) id: vec3u) {
            textureStore(next, id.xy, textureLoad(cells, vec2((id.x + 1) % textureDimensions(cells).x, id.y), 0));
        }";
    let rt = frozen("gpu0");
    let wrong = KernelFile::from_text("shift.toml", toml)
        .source("s", shader.replace("r32uint", "r32sint").replace("<u32>", "<i32>"));
    assert_has(&message(rt.register(wrong)), &["s:1", "is not for `r32uint`"]);
    rt.register(KernelFile::from_text("shift.toml", toml).source("s", shader)).unwrap();
    for (turns, expected) in [(1, [2, 3, 1, 5, 6, 4]), (2, [3, 1, 2, 6, 4, 5])] {
        let cells = rt.tensor([2, 3, 1], &[1u32, 2, 3, 4, 5, 6]).unwrap();
        rt.job("shift").arg("cells", &cells).arg("turns", turns).submit().unwrap();
        assert_eq!(cells.read::<u32>().unwrap(), expected);
    }
}

#[test]
fn a_pass_takes_its_workgroups_from_an_earlier_one_and_too_many_fail_the_job() {
    let toml = "[operation]\nname = 'tally'\nargs = [
          { name = 'x', access = 'read', type = 'u32', shape = ['n'], range = [0, 9] },
          { name = 'total', access = 'read_write', type = 'u32', shape = [] },
        ]
        [[kernel]]\nname = 'k'\nsource = 's'\nreference = true
        scratch = [{ name = 'counts', type = 'u32', shape = [2], zeroed = true }]
        pass = [{ entry = 'count', workgroups = ['n'] }, { entry = 'tally', indirect = 'counts' }]";
    let shader = "@group(0) @binding(0) var<storage, read> x: array<u32>;
        @group(0) @binding(1) var<storage, read_write> counts: array<atomic<u32>, 2>;
        @group(0) @binding(2) var<storage, read_write> total: atomic<u32>;
        @compute @workgroup_size(1) fn count(@builtin(global_invocation_id) id: vec3u) {
            atomicMax(&counts[0], x[id.x]);
            atomicStore(&counts[1], 3);
        }
        @compute @workgroup_size(2) fn tally() { atomicAdd(&total, 1); }";
    let rt = frozen("gpu0");
    let unbounded =
        toml.replace(", range = [0, 9]", "").replace("indirect = 'counts'", "indirect = 'x'");
    assert_has(
        &message(rt.register(KernelFile::from_text("t", &unbounded).source("s", shader))),
        &["`range`"],
    );
    let kernels = rt.register(KernelFile::from_text("t", toml).source("s", shader)).unwrap();
    let tally = |values: [u32; 3]| {
        let (x, total) = (rt.tensor([3], &values)?, rt.zeros::<u32>([])?);
        rt.job("tally").arg("x", &x).arg("total", &total).submit()?;
        total.read::<u32>()
    };
    assert_has(&message(tally([1, u32::MAX, 2])), &["`indirect`", "`max_workgroups`"]);
    assert_eq!([[2, 7, 5], [0, 0, 0]].map(|it| tally(it).unwrap()[0]), [7 * 3 * 2, 0]);
    assert_eq!(outcome(&rt, &kernels[0]), CheckOutcome::Passed);
}

#[test]
fn a_check_says_that_a_scatter_disagrees_with_itself_until_its_indices_are_distinct() {
    let shader = "@group(0) @binding(0) var<storage, read> x: array<f32>;
        @group(0) @binding(1) var<storage, read> places: array<u32>;
        @group(0) @binding(2) var<storage, read_write> y: array<f32>;
        @compute @workgroup_size(1) fn main() {
            let n = arrayLength(&x);
            for (var k = 0u; k < n; k++) {
                let i = select(k, n - 1 - k, BACKWARDS);
                var place = places[i];
                y[place] = x[i];
            }
        }";
    let check = |keys: &str| {
        let toml = format!(
            "[operation]\nname = 'scatter'\nargs = [
              {{ name = 'x', access = 'read', type = 'f32', shape = ['n'] }},
              {{ name = 'places', access = 'read', type = 'u32', shape = ['n'], range = [0, 'n - 1']{keys} }},
              {{ name = 'y', access = 'read_write', type = 'f32', shape = ['n'] }},
            ]
            [[kernel]]\nname = 'k'\nsource = 's'\nreference = true\nwhen = ['n < 1000']
            tune = {{ BACKWARDS = [false, true] }}\nworkgroups = [1]"
        );
        let rt = frozen("gpu0");
        let kernels = rt.register(KernelFile::from_text("t", &toml).source("s", shader)).unwrap();
        rt.check(&kernels[0]).unwrap().remove(0)
    };
    let (repeating, advice) =
        (check(""), ["disagrees with itself", "`places` `data = \"distinct\"`"]);
    let CheckOutcome::Failed { why, .. } = repeating.outcome else { panic!("{repeating:?}") };
    assert_has(&why, &advice);
    assert_has(&repeating.warnings[0], &["s:9", advice[0], advice[1]]);
    let distinct = check(", data = 'distinct'");
    assert_eq!((distinct.outcome, distinct.warnings), (CheckOutcome::Passed, vec![]));
}

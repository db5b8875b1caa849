// Looks for indices at or above a limit, and reports the largest in the error flags. If several
// arguments have such indices, the first one checked is reported.

override THREADS: u32;

struct ErrorFlags { is_truncated: u32, argument: atomic<u32>, index: atomic<u32>, unused: u32 }
struct Rule { position: u32, limit: u32 }

@group(0) @binding(0) var<storage, read_write> flags: ErrorFlags;
@group(0) @binding(1) var<uniform> rule: Rule;
@group(0) @binding(2) var<storage, read> indices: array<u32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
    var largest = 0u;
    for (var at = id.x; at < arrayLength(&indices); at += groups.x * THREADS) {
        largest = max(largest, indices[at]);
    }
    let argument = rule.position + 1u;
    if largest >= rule.limit {
        let earlier = atomicLoad(&flags.argument);
        if earlier == 0u || earlier == argument {
            atomicStore(&flags.argument, argument);
            atomicMax(&flags.index, largest);
        }
    }
}

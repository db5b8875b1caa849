// Looks for indices at or above a limit, and reports one in the error flags: the largest, or any
// one if they have 64 bits. If several arguments have such indices, the first one checked is reported.

override THREADS: u32;

struct ErrorFlags { is_truncated: u32, argument: atomic<u32>, low: atomic<u32>, high: u32 }
struct Rule { position: u32, limit: u32, is_wide: u32 }

@group(0) @binding(0) var<storage, read_write> flags: ErrorFlags;
@group(0) @binding(1) var<uniform> rule: Rule;
@group(0) @binding(2) var<storage, read> indices: array<u32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
    var largest = 0u;
    var high = 0u;
    let words = 1u + rule.is_wide;
    for (var at = id.x * words; at < arrayLength(&indices); at += groups.x * THREADS * words) {
        if high == 0u && rule.is_wide == 1u && indices[at + 1u] != 0u {
            largest = indices[at];
            high = indices[at + 1u];
        } else if high == 0u {
            largest = max(largest, indices[at]);
        }
    }
    let argument = rule.position + 1u;
    if largest >= rule.limit || high != 0u {
        let earlier = atomicLoad(&flags.argument);
        if earlier == 0u || earlier == argument {
            // Two words cannot be written at once, so only the first thread to get here writes them.
            let is_first = atomicExchange(&flags.argument, argument) == 0u;
            if is_first {
                flags.high = high;
            }
            if is_first || rule.is_wide == 0u {
                atomicMax(&flags.low, largest);
            }
        }
    }
}

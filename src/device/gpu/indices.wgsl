// Reports the largest index that is not below its limit, of the first argument that has one.

override THREADS: u32;

struct Alarm { is_cut: u32, argument: atomic<u32>, index: atomic<u32>, unused: u32 }
struct Rule { position: u32, limit: u32 }

@group(0) @binding(0) var<storage, read_write> alarm: Alarm;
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
        let earlier = atomicLoad(&alarm.argument);
        if earlier == 0u || earlier == argument {
            atomicStore(&alarm.argument, argument);
            atomicMax(&alarm.index, largest);
        }
    }
}

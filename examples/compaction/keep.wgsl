override BLOCK: u32;
override PER_THREAD: u32;

@group(0) @binding(0) var<uniform> threshold: f32;
@group(0) @binding(1) var<storage, read> x: array<f32>;
@group(0) @binding(2) var<storage, read_write> kept: array<f32>;
@group(0) @binding(3) var<storage, read_write> count: atomic<u32>;

@compute @workgroup_size(1)
fn clear() {
    atomicStore(&count, 0);
}

// Each value that is kept claims its own place, so every thread queues on one counter.
@compute @workgroup_size(BLOCK)
fn one_by_one(@builtin(global_invocation_id) id: vec3u) {
    if id.x < arrayLength(&x) && x[id.x] > threshold { kept[atomicAdd(&count, 1)] = x[id.x]; }
}

// A thread marks what it keeps of up to 32 values, and claims room for all of those at once.
@compute @workgroup_size(BLOCK)
fn in_runs(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let first = group.x * BLOCK * PER_THREAD + thread;
    let last = arrayLength(&x) - 1;
    var marks = 0u;
    for (var j = 0u; j < PER_THREAD; j++) {
        let i = first + j * BLOCK;
        marks |= u32((i <= last) & (x[min(i, last)] > threshold)) << j;
    }
    for (var place = atomicAdd(&count, countOneBits(marks)); marks != 0; place++) {
        kept[place] = x[first + firstTrailingBit(marks) * BLOCK];
        marks &= marks - 1;
    }
}

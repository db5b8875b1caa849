// Fills a trial's output, so that an element which the candidate leaves unwritten shows.

override POISON: u32;
override THREADS: u32;

@group(0) @binding(0) var<storage, read_write> words: array<u32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
    for (var i = id.x; i < arrayLength(&words); i += groups.x * THREADS) {
        words[i] = POISON;
    }
}

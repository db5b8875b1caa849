// Fills a range of a buffer's bytes with a repeating word.

override THREADS: u32;

struct Range { start: u32, end: u32, word: u32 }

@group(0) @binding(0) var<storage, read_write> words: array<u32>;
@group(0) @binding(1) var<uniform> range: Range;

// The bits of word `i` that lie before the byte `edge`.
fn before(edge: u32, i: u32) -> u32 {
    let bytes = edge - min(edge, 4 * i);
    return select((1u << (8 * (bytes % 4))) - 1, 0xffffffffu, bytes >= 4);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
    for (var i = range.start / 4 + id.x; i < (range.end + 3) / 4; i += groups.x * THREADS) {
        let inside = before(range.end, i) & ~before(range.start, i);
        if inside == 0xffffffffu {
            words[i] = range.word;
        } else {
            words[i] = (words[i] & ~inside) | (range.word & inside);
        }
    }
}

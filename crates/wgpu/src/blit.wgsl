// Fills a range of a buffer's bytes: with a repeating word, or from another buffer.

override THREADS: u32;
override COPIES: bool;

// With COPIES, `word` is the byte of `source` that goes to `start`.
struct Range { start: u32, end: u32, word: u32 }

@group(0) @binding(0) var<storage, read_write> words: array<u32>;
@group(0) @binding(1) var<uniform> range: Range;
@group(0) @binding(2) var<storage, read> source: array<u32>;

// The bits of word `i` that lie before the byte `edge`.
fn before(edge: u32, i: u32) -> u32 {
    let bytes = edge - min(edge, 4 * i);
    return select((1u << (8 * (bytes % 4))) - 1, 0xffffffffu, bytes >= 4);
}

// The four bytes of `source` that belong in word `i`. The caller masks off any outside the range.
fn copied(i: u32) -> u32 {
    // Offset by one word, so that it cannot be negative.
    let byte = 4 * i + 4 + range.word - range.start;
    let last = arrayLength(&source) - 1;
    let low = source[min(max(byte / 4, 1) - 1, last)];
    let shift = 8 * (byte % 4);
    if shift == 0 {
        return low;
    }
    return (low >> shift) | (source[min(byte / 4, last)] << (32 - shift));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
    for (var i = range.start / 4 + id.x; i < (range.end + 3) / 4; i += groups.x * THREADS) {
        var word = range.word;
        if COPIES {
            word = copied(i);
        }
        let inside = before(range.end, i) & ~before(range.start, i);
        if inside == 0xffffffffu {
            words[i] = word;
        } else {
            words[i] = (words[i] & ~inside) | (word & inside);
        }
    }
}

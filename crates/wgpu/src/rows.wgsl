// Copies bytes between two buffers whose rows may be padded, as those that textures are copied
// through are.

override THREADS: u32;

// The starts and the length count the bytes of the rows alone.
struct Copy {
    row: u32,
    len: u32,
    source_start: u32,
    source_pitch: u32,
    start: u32,
    pitch: u32,
}

@group(0) @binding(0) var<storage, read_write> words: array<u32>;
@group(0) @binding(1) var<uniform> copy: Copy;
@group(0) @binding(2) var<storage, read> source: array<u32>;

fn padded(byte: u32, pitch: u32) -> u32 {
    return byte / copy.row * pitch + byte % copy.row;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
    let last = padded(copy.start + copy.len - 1, copy.pitch) / 4;
    for (var i = padded(copy.start, copy.pitch) / 4 + id.x; i <= last; i += groups.x * THREADS) {
        var word = words[i];
        for (var lane = 0u; lane < 4; lane++) {
            let column = (4 * i + lane) % copy.pitch;
            // It wraps around for a byte before the start.
            let done = (4 * i + lane) / copy.pitch * copy.row + column - copy.start;
            if column < copy.row && done < copy.len {
                let byte = padded(copy.source_start + done, copy.source_pitch);
                word = insertBits(word, source[byte / 4] >> (8 * (byte % 4)), 8 * lane, 8);
            }
        }
        words[i] = word;
    }
}

// A tree whose level 0 is `x`. Each level above it has a sum for each FAN values below, and those
// levels lie one after another in `sums`. Going up fills them; coming down scans them.

override FAN: u32;
override BLOCK: u32;

struct Launch { n: u32, level: u32 }

@group(0) @binding(0) var<uniform> launch: Launch;
@group(0) @binding(1) var<storage, read> x: array<u32>;
@group(0) @binding(2) var<storage, read_write> out: array<u32>;
@group(0) @binding(3) var<storage, read_write> sums: array<u32>;

// Where this pass's level starts, how many values it has, and where the next one starts.
struct Level { start: u32, count: u32, above: u32 }

fn this_level() -> Level {
    var level = Level(0, launch.n, 0);
    for (var i = 0u; i < launch.level; i++) {
        let count = (level.count + FAN - 1) / FAN;
        level = Level(level.above, count, level.above + count);
    }
    return level;
}

@compute @workgroup_size(BLOCK)
fn up(@builtin(global_invocation_id) id: vec3u) {
    let level = this_level();
    if id.x * FAN >= level.count { return; }
    var sum = 0u;
    for (var i = id.x * FAN; i < min((id.x + 1) * FAN, level.count); i++) {
        if launch.level == 0 { sum += x[i]; } else { sum += sums[level.start + i]; }
    }
    sums[level.above + id.x] = sum;
}

@compute @workgroup_size(BLOCK)
fn down(@builtin(global_invocation_id) id: vec3u) {
    let level = this_level();
    if id.x * FAN >= level.count { return; }
    var sum = 0u;
    if id.x > 0 { sum = sums[level.above + id.x - 1]; }
    for (var i = id.x * FAN; i < min((id.x + 1) * FAN, level.count); i++) {
        if launch.level == 0 {
            sum += x[i];
            out[i] = sum;
        } else {
            sum += sums[level.start + i];
            sums[level.start + i] = sum;
        }
    }
}

// Passes on the workgroups of an indirect dispatch. A count over the device's limit sets an error flag
// instead, since a driver may do anything with it.

@group(0) @binding(0) var<storage, read_write> workgroups: vec3u;
@group(0) @binding(1) var<storage, read_write> flags: array<u32>;
@group(0) @binding(2) var<storage, read> counts: array<u32>;

override MAX_WORKGROUPS: u32;
override FLAG: u32;

@compute @workgroup_size(1)
fn main() {
    var wanted = vec3u(1);
    for (var axis = 0u; axis < min(3, arrayLength(&counts)); axis++) {
        wanted[axis] = counts[axis];
    }
    if any(wanted > vec3u(MAX_WORKGROUPS)) {
        flags[0] = FLAG;
        wanted = vec3u(0);
    }
    workgroups = wanted;
}

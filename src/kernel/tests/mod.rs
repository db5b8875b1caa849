//! Identities that profiles already hold. If one of these changes, users lose what they learned.

use super::{DeviceInfo, DeviceKind, Implementations, KernelFile, Point, Problem};

/// Every key of a signature and of a kernel that an identity depends on.
const EVERYTHING: &str = r#"
[operation]
name = "all \"ö\"\tof it's\\"
structs = "item.wgsl"
types = { T = ["f32", "f16", "f64"], U = ["i8", "u8", "i32", "u32"] }
args = [
  { name = "x", access = "read", type = "T", shape = ["..batch", "m", "n"], transposed_if = "turned", range = [-2.5, "n - 1"] },
  { name = "keys", access = "read", type = "U", shape = ["n"], optional = true },
  { name = "items", access = "read_write", type = "Item", shape = ["m + 1", 3] },
  { name = "kept", access = "write", type = "f32", shape = ["n"], compare = { tolerance = 1e-3, scale = "1 if T == f16 else 0.5", min_scale = 1e-7, count = "found", any_order = true, outliers = 0.00001 } },
  { name = "found", access = "write", type = "u32", shape = [], compare = { count = "min(m,\n1)", outliers = 0.25 } },
  { name = "turned", type = "bool", default = false },
  { name = "steps", type = "u32", role = "size", default = 3, range = [1, 9] },
  { name = "seed", type = "i32", role = "value", default = -7 },
  { name = "gain", type = "T", default = 1e21 },
  { name = "eps", type = "f32", default = 1e-5 },
  { name = "rate", type = "f64" },
]

[[kernel]]
name = "function"
function = "f"
reference = true
params = { GAIN = 2.0, WORD = { type = "string", default = "it's \"so\"" }, KIND = "f16", ON = true }
tune = { BLOCK = [64, 128], SHARE = [0.5, 1e-6] }
derive = { TILE = "BLOCK * 2", NAME = "'tile'" }

[[kernel]]
name = "passes"
source = "passes.wgsl"
types = { T = ["f32"] }
tune = { BLOCK = [64, 128], SUM = ["f32", "i32"] }
bind = { out = "kept", size = ["n", "n + 1"] }
scratch = [
  { name = "sums", type = "SUM", shape = ["n // BLOCK", 2], zeroed = true },
  { name = "spare", type = "Item", shape = [4] },
]
pass = [
  { entry = "main", workgroups = ["ceil_div(n, BLOCK)", 2], bind = { partial = "sums" } },
  { source = "other.comp", repeat = "steps", workgroups = ["pass_index + 1"] },
]
"#;

const ITEM: &str = "struct Item { at: vec3f, count: u32, pad: f32, pair: array<i32, 2> }";

const PASSES: &str = r#"{% include "item.wgsl" %}
@group(0) @binding(0) var<storage, read_write> out: array<f32>;
@group(0) @binding(1) var<storage, read_write> items: array<Item>;
@group(0) @binding(2) var<storage, read_write> partial: array<{{ SUM }}>;
@group(0) @binding(3) var<uniform> size: vec2u;
@compute @workgroup_size({{ BLOCK }})
fn main() { out[size.x] = {{ m }}.0; items[0].count = 1u; partial[0] = 1; }"#;

const OTHER: &str = "#version 450
layout(local_size_x = BLOCK) in;
layout(binding = 0) buffer Found { uint found; };
void main() { found = 1u; }";

const FORMULA: &str = r#"
[operation]
name = "swiglu"
args = [
  { name = "x", access = "read", type = "f32", shape = ["..rows", "cols"] },
  { name = "bias", access = "read", type = "f32", shape = ["cols"] },
  { name = "out", access = "write", type = "f32", shape = ["..rows", "cols"] },
]
[elementwise]
out = "x / (1 + exp(-x - bias))"
"#;

fn implementations(file: &KernelFile) -> Implementations {
    Implementations::of(file.read(&Default::default(), &mut Default::default()).unwrap()).unwrap()
}

/// For each kernel, its last variant's identity, and the first release's key of its proofs.
fn identities(file: &KernelFile) -> Vec<[u64; 2]> {
    let all = implementations(file);
    let sizes = all.operation.dimensions().iter().map(|name| (name.as_str(), 256));
    let problem = Problem::new(&all.operation, sizes).unwrap();
    let each = all.kernels.values().map(|kernel| {
        let (template, device) = (kernel.template(), DeviceInfo::new("any", DeviceKind::Cpu));
        let variant = template.at(Point(template.variants() - 1), &problem, &device).unwrap();
        [variant.identity().0, variant.fingerprint.and(all.legacy_references_key()).0]
    });
    each.collect()
}

#[test]
fn users_kernels_keep_the_identities_that_the_first_release_gave_them() {
    let everything = KernelFile::from_text("everything.toml", EVERYTHING)
        .source("item.wgsl", ITEM)
        .source("passes.wgsl", PASSES)
        .source("other.comp", OTHER)
        .function("f", "version \"1\"\n", |_| Ok(()));
    let golden =
        [[8434233031572846102, 4607693056313288200], [10527000207089001480, 2673879908048782487]];
    assert_eq!(identities(&everything), golden);
}

#[test]
fn a_users_formula_keeps_its_identities() {
    let golden = [
        [8256083560372820307, 7320467482622223575],
        [3226314507755020602, 5639938211797950723],
        [17161022412614273841, 14783907064947274157],
    ];
    assert_eq!(identities(&KernelFile::from_text("swiglu.toml", FORMULA)), golden);
}

/// A user's kernel for a built-in operation is identified by that operation's first signature.
#[test]
fn built_in_operations_keep_their_first_signatures() {
    let signatures = Vec::from_iter(crate::ops::files().map(|file| {
        let operation = implementations(&file).operation;
        format!("{} {}", operation.name(), operation.at_revision(1).fingerprint.0)
    }));
    for line in include_str!("signatures.txt").lines() {
        assert!(signatures.iter().any(|it| it == line), "{line}: add an `[[operation.earlier]]`");
    }
    for signature in signatures {
        let is_listed = include_str!("signatures.txt").lines().any(|line| line == signature);
        assert!(is_listed, "add this line to signatures.txt: {signature}");
    }
}

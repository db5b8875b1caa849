//! .npy files in each form that NumPy writes or reads.

use crate::npy;
use crate::shell::Shell;

#[test]
fn a_type_may_be_spelt_in_any_of_numpys_ways() {
    let shell = Shell::new();
    for descr in ["=f4", "f4", "|f4", "<f", ">f", "float32"] {
        shell.write("x.npy", npy(descr, false, "(2,)", &[1.5, 8.0]));
        shell.json("call copy x=x.npy --out out=y.npy --device cpu");
        assert_eq!(shell.read_npy("y.npy").1, [1.5, 8.0], "{descr}");
    }
}

#[test]
fn fortran_order_is_read_at_any_shape() {
    let shell = Shell::new();
    for shape in [&[37, 50][..], &[1, 19, 1, 3, 2, 33, 1], &[5, 1], &[2, 3, 4, 5, 6]] {
        let stored = Vec::from_iter((0..shape.iter().product()).map(|it: usize| it as f32));
        let place = |index: usize| {
            let step = |(rest, place): (usize, usize), axis: &usize| {
                (rest / axis, place * axis + rest % axis)
            };
            shape.iter().rfold((index, 0), step).1 as f32
        };
        shell.write("x.npy", npy("<f4", true, &format!("{shape:?}"), &stored));
        shell.json("call copy x=x.npy --out out=y.npy --device cpu");
        assert_eq!(
            shell.read_npy("y.npy").1,
            Vec::from_iter((0..stored.len()).map(place)),
            "{shape:?}"
        );
    }
}

#[test]
fn structs_may_have_titles_and_latin_1_names_but_not_other_offsets() {
    let shell = Shell::new();
    shell.write(
        "k.toml",
        "[operation]\nname = 'bump'\nargs = [{ name = 'all', access = 'read_write', type = 'Pair', shape = ['n'] }]
        [[kernel]]\nname = 'k'\nsource = 'k.wgsl'\nreference = true\nworkgroups = [1]",
    );
    shell.write(
        "k.wgsl",
        "struct Pair { a: f32, b: f32 } @group(0) @binding(0) var<storage, read_write> all: array<Pair>;
        @compute @workgroup_size(1) fn main() { all[0].b += all[0].a; }",
    );
    let write = |fields: &[u8]| {
        let header =
            [b"{'descr': [", fields, b"], 'fortran_order': False, 'shape': (1,)}\n"].concat();
        let start = [b"\x93NUMPY\x01\x00", &[header.len() as u8, 0][..]].concat();
        shell.write("x.npy", [&start, &header, bytemuck::bytes_of(&[1.0f32, 4.0])].concat());
    };
    let line = "call bump all=x.npy --out all=y.npy --kernels k.toml";
    write(b"(('The first', 'a'), '<f4'), ('gr\xf6\xdfe', '=f4')");
    shell.json(line);
    let saved = std::fs::read(shell.0.path().join("y.npy")).unwrap();
    assert!(
        saved.ends_with(&5.0f32.to_le_bytes()) && String::from_utf8_lossy(&saved).contains("größe")
    );
    for (fields, found) in [
        ("('b', '<f4'), ('a', '<f4')", "offset 0, where the array has `b`"),
        ("('a', '<f4'), ('b', '<i4')", "offset 4, where the array has the i32 of `b`"),
        ("('a', '<f4'), ('', '|V4')", "offset 4, where the array has no number"),
    ] {
        write(fields.as_bytes());
        shell.fails(line, 2, found);
    }
}

#[test]
fn int64_and_bool_have_their_own_types_and_bf16_is_raw_pairs_of_bytes() {
    let shell = Shell::new();
    let whole = -0x5123_4567_89ab_cdefi64;
    for (descr, stored, saved_as, saved) in [
        (">i8", &whole.to_be_bytes()[..], "<i8", &whole.to_le_bytes()[..]),
        ("|b1", &[7], "|b1", &[1]),
        ("<V2", &[0xc0, 0x3f], "|V2", &[0xc0, 0x3f]),
    ] {
        shell.write("x.npy", [&npy(descr, false, "(1,)", &[]), stored].concat());
        shell.json("call copy x=x.npy --out out=y.npy --device cpu");
        let file = std::fs::read(shell.0.path().join("y.npy")).unwrap();
        assert!(
            file.ends_with(saved) && String::from_utf8_lossy(&file).contains(saved_as),
            "{descr}"
        );
    }
}

#[test]
fn init_writes_a_kernel_file_once_and_call_passes_its_textures_as_arrays() {
    let shell = Shell::new();
    shell.write(
        "flip.wgsl",
        "@group(0) @binding(0) var image: texture_storage_2d<r32float, read>;
        @group(0) @binding(1) var out: texture_storage_2d<r32float, write>;
        @compute @workgroup_size(1) fn main(@builtin(global_invocation_id) id: vec3u) {
            textureStore(out, id.xy, textureLoad(image, textureDimensions(image) - 1 - id.xy));
        }",
    );
    assert_eq!(shell.json("init flip.wgsl")["file"], "flip.toml");
    shell.fails("init flip.wgsl", 1, "flip.toml");
    shell.write("x.npy", npy("<f4", false, "(2, 3, 1)", &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]));
    shell.json("--kernels flip.toml call flip image=x.npy --out out=y.npy");
    assert_eq!(shell.read_npy("y.npy"), (vec![2, 3, 1], vec![6.0, 5.0, 4.0, 3.0, 2.0, 1.0]));
}

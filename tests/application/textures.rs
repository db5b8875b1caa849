//! The application's textures as tensors.

use kernelyard::wgpu::util::{DeviceExt, TextureDataOrder};
use kernelyard::wgpu::{self, TextureDimension, TextureFormat, TextureUsages};
use kernelyard::{CheckOutcome, KernelFile, Runtime, Tensor};

use crate::application::Application;
use crate::support::{assert_has, message, outcome};

const ALL: TextureUsages = TextureUsages::TEXTURE_BINDING
    .union(TextureUsages::STORAGE_BINDING)
    .union(TextureUsages::COPY_SRC)
    .union(TextureUsages::COPY_DST);

const WIDTH: usize = 37;
const HEIGHT: usize = 5;

fn descriptor(format: TextureFormat, usage: TextureUsages) -> wgpu::TextureDescriptor<'static> {
    wgpu::TextureDescriptor {
        label: Some("mine"),
        size: wgpu::Extent3d {
            width: WIDTH as u32,
            height: HEIGHT as u32,
            depth_or_array_layers: 1,
        },
        mip_level_count: 1,
        sample_count: 1,
        dimension: TextureDimension::D2,
        format,
        usage,
        view_formats: &[],
        texture_binding_view_dimension: None,
    }
}

fn filled(
    app: &Application,
    descriptor: &wgpu::TextureDescriptor<'_>,
    bytes: &[u8],
) -> wgpu::Texture {
    app.device.create_texture_with_data(&app.queue, descriptor, TextureDataOrder::default(), bytes)
}

fn noise(len: usize) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(3);
    (0..len).map(|_| random.u8(..)).collect()
}

/// Each texel becomes the mean of itself and the one to its right, which wraps around.
fn smear() -> KernelFile {
    let kernel = |name: &str, keys: &str| {
        format!(
            "[[kernel]]\nname = '{name}'\nsource = 's'\nworkgroups = ['width', 'height']\n{keys}\n"
        )
    };
    let toml = [
        "[operation]\nname = 'smear'\nargs = [
          { name = 'image', access = 'read', type = 'u8', format = 'rgba8unorm', shape = ['height', 'width', 4] },
          { name = 'out', access = 'write', type = 'u8', format = 'rgba8unorm', shape = ['height', 'width', 4] },
          { name = 'wrapping', type = 'sampler', filter = 'linear', address = 'repeat' },
        ]\n",
        &kernel("sampled", "reference = true\nparams = { SAMPLES = true }\nbind = { taps = 'wrapping' }"),
        &kernel("loaded", "params = { STEP = 1 }"),
        &kernel("wrong", "params = { STEP = 2 }"),
    ];
    let shader = "@group(0) @binding(0) var image: texture_2d<f32>;
        @group(0) @binding(1) var taps: sampler;
        @group(1) @binding(0) var out: texture_storage_2d<rgba8unorm, write>;
        @compute @workgroup_size(1) fn main(@builtin(global_invocation_id) id: vec3u) {
            let size = textureDimensions(image);
        #ifdef SAMPLES
            let mean = textureSampleLevel(image, taps, (vec2f(id.xy) + vec2(1.0, 0.5)) / vec2f(size), 0.0);
        #else
            let mean = (textureLoad(image, id.xy, 0) + textureLoad(image, vec2((id.x + STEP) % size.x, id.y), 0)) / 2;
        #endif
            textureStore(out, id.xy, mean);
        }";
    KernelFile::from_text("smear.toml", &toml.concat()).source("s", shader)
}

fn run(rt: &Runtime, image: &Tensor, out: &Tensor) -> kernelyard::Result<Vec<u8>> {
    rt.job("smear").arg("image", image).arg("out", out).submit()?.enqueued()?;
    out.read()
}

#[test]
fn a_shader_takes_textures_and_ordinary_tensors_alike_even_in_place() {
    let app = Application::plain();
    let (rt, bytes) = (app.frozen(), noise(4 * WIDTH * HEIGHT));
    rt.register(smear()).unwrap();
    let texture = || {
        rt.import_texture(&filled(&app, &descriptor(TextureFormat::Rgba8Unorm, ALL), &bytes))
            .unwrap()
    };
    let ordinary = || rt.tensor([HEIGHT, WIDTH, 4], &bytes).unwrap();
    let both = texture();
    for (image, out) in [
        (texture(), texture()),
        (ordinary(), texture()),
        (texture(), ordinary()),
        (both.clone(), both),
    ] {
        for (at, got) in run(&rt, &image, &out).unwrap().into_iter().enumerate() {
            let right = at - at % (4 * WIDTH) + (at + 4) % (4 * WIDTH);
            let mean = (f32::from(bytes[at]) + f32::from(bytes[right])) / 2.0;
            assert!((f32::from(got) - mean).abs() <= 1.0, "[{at}] is {got}, not {mean}");
        }
    }
}

#[test]
fn a_check_allows_for_the_rounding_of_a_channel_and_finds_a_wrong_kernel() {
    let app = Application::full();
    let rt = app.frozen();
    let kernels = rt.register(smear()).unwrap();
    assert_eq!(outcome(&rt, &kernels[1]), CheckOutcome::Passed);
    assert!(matches!(outcome(&rt, &kernels[2]), CheckOutcome::Failed { .. }));
}

#[test]
fn any_view_of_a_texture_can_be_read_and_written() {
    let app = Application::plain();
    let (rt, mut bytes) = (app.frozen(), noise(3 * WIDTH * HEIGHT));
    for dimension in [TextureDimension::D2, TextureDimension::D3] {
        let mut descriptor =
            descriptor(TextureFormat::R8Uint, ALL - TextureUsages::STORAGE_BINDING);
        (descriptor.dimension, descriptor.size.depth_or_array_layers) = (dimension, 3);
        let tensor = rt.import_texture(&filled(&app, &descriptor, &bytes)).unwrap();
        assert_eq!(tensor.shape(), [3, HEIGHT, WIDTH, 1]);
        let (layer, middle) = (tensor.rows(1..2).unwrap(), WIDTH * HEIGHT..2 * WIDTH * HEIGHT);
        assert_eq!(layer.read::<u8>().unwrap(), bytes[middle.clone()]);
        bytes[middle.clone()].reverse();
        layer.write(&bytes[middle]).unwrap();
        assert_eq!(tensor.read::<u8>().unwrap(), bytes);
    }
}

#[test]
fn a_bad_texture_is_refused_by_name() {
    let app = Application::plain();
    let rt = app.frozen();
    rt.register(smear()).unwrap();
    let new = |format, usage| app.device.create_texture(&descriptor(format, usage));
    let (rgba, sampled) = (TextureFormat::Rgba8Unorm, ALL - TextureUsages::STORAGE_BINDING);
    let import = |format, usage| rt.import_texture(&new(format, usage));

    assert_has(&message(import(TextureFormat::Depth32Float, sampled)), &["Depth32Float"]);
    assert_has(&message(import(rgba, TextureUsages::TEXTURE_BINDING)), &["`COPY_SRC`"]);
    assert_has(&message(import(rgba, TextureUsages::COPY_SRC)), &["`TEXTURE_BINDING`"]);
    let levels = wgpu::TextureDescriptor { mip_level_count: 2, ..descriptor(rgba, ALL) };
    assert_has(&message(rt.import_texture(&app.device.create_texture(&levels))), &["mip levels"]);

    let (texture, good) = (new(rgba, ALL), import(rgba, ALL).unwrap());
    let swapped = import(TextureFormat::Bgra8Unorm, sampled).unwrap();
    assert_has(&message(run(&rt, &swapped, &good)), &["`image`", "bgra8unorm", "rgba8unorm"]);
    assert_has(
        &message(run(&rt, &good, &import(rgba, sampled).unwrap())),
        &["`out`", "`STORAGE_BINDING`"],
    );
    assert_has(&message(good.export_buffer()), &["texture"]);
    let image = rt.import_texture(&texture).unwrap();
    (0..3).for_each(|_| _ = run(&rt, &image, &good).unwrap());
    texture.destroy();
    assert_has(&message(run(&rt, &image, &good)), &["`image`", "'mine'", "destroyed"]);
    assert_has(&message(rt.import_texture(&texture)), &["destroyed"]);
    run(&rt, &good, &good).unwrap();
}

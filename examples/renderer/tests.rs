//! The saved picture, against one computed on the host, under Vulkan's validation layers.

use std::io::BufReader;
use std::sync::Mutex;

use kernelyard::{Problem, Standing};

use super::scene::{DT, Particle, texel};
use super::*;

const SIZE: [u32; 2] = [101, 67];
const PARTICLES: usize = 23;

/// The errors and warnings that wgpu logs, which include the layers' findings.
struct Findings(Mutex<Vec<String>>);

impl log::Log for Findings {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        self.0.lock().unwrap().push(record.args().to_string());
    }

    fn flush(&self) {}
}

fn blurred(x: u32, y: u32) -> [f64; 4] {
    let around =
        |at: u32, size: u32| (-4..=4).map(move |by| at.saturating_add_signed(by).min(size - 1));
    let texels = || around(y, SIZE[1]).flat_map(|y| around(x, SIZE[0]).map(move |x| texel(x, y)));
    [0, 1, 2, 3].map(|channel| texels().map(|it| f64::from(it[channel])).sum::<f64>() / 81.0)
}

/// Where a particle is on the screen after some frames, in pixels.
fn place(index: usize, frames: usize) -> [f64; 2] {
    let Particle { position, velocity } = Particle::initial(index);
    let [x, y] = [0, 1].map(|axis| {
        let (mut position, mut velocity) = (f64::from(position[axis]), f64::from(velocity[axis]));
        for _ in 0..frames {
            velocity -= f64::from(DT) * position;
            position += f64::from(DT) * velocity;
        }
        position
    });
    [(1.0 + x) / 2.0 * f64::from(SIZE[0]), (1.0 - y) / 2.0 * f64::from(SIZE[1])]
}

fn check_picture(gpu: &Gpu, scene: &Scene, frames: usize) {
    let file = tempfile::NamedTempFile::new().unwrap();
    save(gpu, &scene.painter.screen, file.path()).unwrap();
    let mut pixels = vec![0; 4 * (SIZE[0] * SIZE[1]) as usize];
    let decoder = png::Decoder::new(BufReader::new(File::open(file.path()).unwrap()));
    decoder.read_info().unwrap().next_frame(&mut pixels).unwrap();

    let places = Vec::from_iter((0..PARTICLES).map(|index| place(index, frames)));
    for (index, pixel) in (0..).zip(pixels.chunks(4)) {
        let (x, y) = (index % SIZE[0], index / SIZE[0]);
        let distance = |&[px, py]: &[f64; 2]| {
            (px - f64::from(x) - 0.5).abs().max((py - f64::from(y) - 0.5).abs())
        };
        // A pixel on a square's very edge may go either way.
        let expected = match places.iter().map(distance).fold(f64::MAX, f64::min) {
            ..1.9 => [255.0, 255.0, 0.0, 255.0],
            2.1.. => blurred(x, y),
            _ => continue,
        };
        let is_near =
            pixel.iter().zip(expected).all(|(&got, it)| (f64::from(got) - it).abs() <= 1.0);
        assert!(is_near, "({x}, {y}) is {pixel:?} after {frames} frames, not {expected:?}");
    }
}

#[test]
fn the_picture_is_right_before_and_after_tuning_and_the_validation_layers_find_nothing() {
    static FINDINGS: Findings = Findings(Mutex::new(Vec::new()));
    log::set_logger(&FINDINGS).unwrap();
    log::set_max_level(log::LevelFilter::Warn);
    // `DEBUG` would name WGSL as each shader's language, which Debian 12's layers do not know.
    let gpu = Gpu::open(wgpu::InstanceFlags::VALIDATION).unwrap();
    if cfg!(target_os = "linux") {
        let libraries = std::fs::read_to_string("/proc/self/maps").unwrap();
        assert!(libraries.contains("khronos_validation"), "scripts/test installs the layers");
    }
    let builder = Runtime::builder().without_profile().disk_cache_limit(0).budget(1.0);
    let scene = Scene::new(&gpu, builder, SIZE, PARTICLES).unwrap();

    (0..40).for_each(|_| _ = scene.frame(&gpu).unwrap());
    check_picture(&gpu, &scene, 40);

    let sizes = [("width", SIZE[0]), ("height", SIZE[1])];
    let problem = Problem::new(&scene.rt.operation("blur").unwrap(), sizes).unwrap();
    scene.rt.tune(&problem, |so_far| so_far.chosen.standing != Standing::Proven).unwrap();
    (0..20).for_each(|_| _ = scene.frame(&gpu).unwrap());
    check_picture(&gpu, &scene, 60);

    assert!(scene.rt.quarantines().is_empty());
    scene.rt.shutdown().unwrap();
    let mut findings = FINDINGS.0.lock().unwrap();
    findings.retain(|it| it.contains("VALIDATION") || it.contains("Validation"));
    assert!(findings.is_empty(), "{findings:#?}");
}

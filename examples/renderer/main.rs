//! An application that has its own wgpu device. kernelyard steps its particles and blurs its image, in
//! place, and its own render pass draws them. It reads back only the last frame, and saves that.
//!
//! `cargo run --release --example renderer [FILE.png]`

mod gpu;
mod scene;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use gpu::{Gpu, Result};
use kernelyard::{Runtime, wgpu};
use scene::Scene;

const FRAMES: usize = 240;

fn main() -> Result<()> {
    let path = std::env::args_os().nth(1).map_or("renderer.png".into(), PathBuf::from);
    let gpu = Gpu::open(wgpu::InstanceFlags::empty())?;
    let builder = Runtime::builder().frame_slack(Duration::from_millis(2));
    let scene = Scene::new(&gpu, builder, [480, 360], 600)?;
    for _ in 1..FRAMES {
        scene.frame(&gpu)?;
    }
    for job in scene.frame(&gpu)? {
        println!("{}", job.wait()?.selection());
    }
    save(&gpu, &scene.painter.screen, &path)?;
    println!("Saved frame {FRAMES} as {}.", path.display());
    Ok(())
}

fn save(gpu: &Gpu, screen: &wgpu::Texture, path: &Path) -> Result<()> {
    let mut encoder = png::Encoder::new(File::create(path)?, screen.width(), screen.height());
    encoder.set_color(png::ColorType::Rgba);
    Ok(encoder.write_header()?.write_image_data(&gpu.read(screen)?)?)
}

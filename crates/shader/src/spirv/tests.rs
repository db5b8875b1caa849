//! A module still passes `spirv-val` after every rewrite.

use crate::reflect::reflect;
use crate::shader::Code;
use crate::source::ShaderSource;
use crate::tool::ToolDir;
use kernelyard_core::document::Contents;
use kernelyard_core::kernel::expression::Scope;
use kernelyard_core::kernel::source::{BindingContext, Buffer};
use kernelyard_core::kernel::{Access, DType};

const SOURCE: &str = "#version 450
layout(local_size_x = 4, local_size_x_id = 0) in;
layout(constant_id = 1) const uint ROWS = 3;
layout(binding = 0) uniform Input { vec4 x[2]; };
layout(binding = 1) buffer Output { float y[]; };
shared float tile[ROWS][ROWS + 1];
shared uint unused;
struct Cell { float v[3]; uint n; };
shared Cell cells[2][3];
Cell kept[2][150];
float sum(int n) { float many[200]; many[n] = kept[n][n].v[n]++; float s = many[7] + cells[n][n].n; do { s += tile[n][n]; } while (--n > 0); return s; }
void main() {
    vec4 own[2] = x;
    for (int i = 0; i < y.length(); i++) {
        while (own[i][i] > 1 && sum(i) < 9) own[i] /= 2;
        y[i] = own[0].x;
    }
}";

#[test]
fn a_module_that_is_bound_clamped_guarded_and_watched_is_valid_for_vulkan() {
    let dir = ToolDir::new().unwrap();
    dir.write("k.comp", SOURCE).unwrap();
    for (version, effort) in
        ["1.0", "1.1", "1.3"].into_iter().flat_map(|it| [(it, "-g"), (it, "-O")])
    {
        let target = format!("vulkan{version}");
        dir.run("glslc", &[effort, &format!("--target-env={target}"), "k.comp", "-o", "k.spv"])
            .unwrap()
            .unwrap();
        let read = |name: &str| Ok(Contents { name: name.into(), bytes: dir.read(name).unwrap() });
        let buffer = |name, access| Buffer {
            name,
            access,
            layout: std::sync::Arc::new(DType::F32.into()),
            row: None,
            may_repeat: false,
            texture: None,
        };
        let buffers = [buffer("0.0", Access::Read), buffer("0.1", Access::Write)];
        let links = BindingContext {
            call: None,
            scope: &Scope::default(),
            frame: &[],
            constants: &[],
            buffers: &buffers,
            samplers: &[],
            table: &Default::default(),
        };
        let mut shader =
            reflect(&ShaderSource::load("k.spv", false, &[], read).unwrap(), None, &links).unwrap();
        shader.guard_loops(2);
        shader.watch_loops();
        let Code::Spirv(code) = shader.code else { panic!("it was translated") };
        dir.write("ours.spv", bytemuck::cast_slice(&code.words())).unwrap();
        assert_eq!(
            dir.run("spirv-val", &["--target-env", &target, "ours.spv"]).unwrap(),
            Ok(()),
            "{target} {effort}"
        );
    }
}

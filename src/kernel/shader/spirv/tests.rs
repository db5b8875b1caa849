//! What we add to a module leaves it valid, by Khronos's validator.

use crate::document::Contents;
use crate::kernel::expression::Scope;
use crate::kernel::shader::Buffer;
use crate::kernel::shader::tool::Workshop;
use crate::kernel::shader::{Code, Links, Shader, Source};
use crate::kernel::{Access, DType};

const SOURCE: &str = "#version 450
layout(local_size_x_id = 0) in;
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
fn a_module_that_is_bound_confined_guarded_and_watched_is_valid_for_vulkan() {
    let shop = Workshop::new().unwrap();
    shop.put("k.comp", SOURCE).unwrap();
    for (version, effort) in
        ["1.0", "1.1", "1.3"].into_iter().flat_map(|it| [(it, "-g"), (it, "-O")])
    {
        let target = format!("vulkan{version}");
        shop.run("glslc", &[effort, &format!("--target-env={target}"), "k.comp", "-o", "k.spv"])
            .unwrap()
            .unwrap();
        let read = |name: &str| Ok(Contents { name: name.into(), bytes: shop.take(name).unwrap() });
        let buffer = |name, access| Buffer {
            name,
            access,
            layout: std::sync::Arc::new(DType::F32.into()),
            row: None,
        };
        let buffers = [buffer("0.0", Access::Read), buffer("0.1", Access::Write)];
        let links = Links {
            scope: &Scope::default(),
            frame: &[],
            constants: &[],
            buffers: &buffers,
            table: &Default::default(),
        };
        let mut shader =
            Shader::reflect(&Source::load("k.spv", false, read).unwrap(), None, &links).unwrap();
        shader.guard_loops(2);
        shader.watch_loops();
        let Code::Spirv(code) = shader.code else { panic!("it was translated") };
        shop.put("ours.spv", bytemuck::cast_slice(&code.words())).unwrap();
        assert_eq!(
            shop.run("spirv-val", &["--target-env", &target, "ours.spv"]).unwrap(),
            Ok(()),
            "{target} {effort}"
        );
    }
}

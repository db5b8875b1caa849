//! What can be seen without a device. tests/api/translator runs the results.

use std::sync::Arc;

use kernelyard_core::document::Contents;
use kernelyard_core::kernel::source::{BindingContext, Buffer};
use kernelyard_core::kernel::{Access, DType};

use super::{Barriers, Dialect, Options, barriers, translate};
use crate::reflect::reflect;
use crate::{Extent, Shader, ShaderSource};

const CUDA: Options = Options { dialect: Dialect::Cuda, is_built_in: false };
const OPENCL: Options = Options { dialect: Dialect::OpenCl, is_built_in: false };

/// A shader with these declarations and this body, which can use the words `x` and `out`.
fn shader(declarations: &str, body: &str) -> Shader {
    let text = format!(
        "{declarations}
        @group(3) @binding(9) var<storage, read_write> out: array<u32>;
        @group(0) @binding(0) var<storage, read> x: array<u32>;
        @compute @workgroup_size(40) fn main() {{ {body} }}"
    );
    let read = |name: &str| Ok(Contents { name: name.into(), bytes: text.clone().into() });
    let source = ShaderSource::load("k.wgsl", false, &[], read).unwrap();
    let buffers = [("x", Access::Read), ("out", Access::ReadWrite)].map(|(name, access)| Buffer {
        name,
        access,
        layout: Arc::new(DType::U32.into()),
        row: None,
        may_repeat: false,
        texture: None,
    });
    let (scope, table) = Default::default();
    let links = BindingContext {
        call: None,
        scope: &scope,
        frame: &[],
        constants: &[],
        buffers: &buffers,
        samplers: &[],
        table: &table,
    };
    reflect(&source, None, &links).unwrap()
}

#[track_caller]
fn assert_refused(shader: &Shader, options: Options, what: &str) {
    let message = translate(shader, options).unwrap_err().to_string();
    assert!(message.starts_with("k.wgsl:") && message.contains(what), "{message}");
}

fn signature(text: &str) -> &str {
    text.lines().find(|line| line.starts_with("KERNEL")).unwrap()
}

#[test]
fn parameters_follow_the_bindings_and_only_inputs_are_restrict() {
    let text = translate(&shader("", "out[0] = x[1];"), CUDA).unwrap();
    let parameters = "GLOBAL char* p0, u32 last0, const GLOBAL char* RESTRICT p1, u32 last1";
    let wanted = format!("KERNEL(40, 1, 1) kernelyard_main({parameters}, u32 most_prefetched) {{");
    assert_eq!(signature(&text), wanted);
}

#[test]
fn a_guards_buffer_is_a_parameter_even_without_a_loop() {
    for declaration in ["const N = 1u;", "override N = 1u;"] {
        let mut shader = shader(declaration, "out[0] = N;");
        shader.guard_loops(2);
        assert_eq!(signature(&translate(&shader, OPENCL).unwrap()).matches("char*").count(), 2);
    }
}

#[test]
fn no_name_of_the_authors_reaches_the_text() {
    let declarations =
        "struct Secret { secret: u32 } const SECRET = Secret(3); var<private> secrets: Secret;
        fn secretly(secret_a: Secret) -> u32 { var secret_b = secret_a; return secret_b.secret; }";
    let text =
        translate(&shader(declarations, "out[0] = secretly(SECRET) + secrets.secret;"), CUDA);
    assert!(!text.unwrap().to_lowercase().contains("secret"));
}

#[test]
fn opencl_refuses_what_needs_warps() {
    let shader = shader("", "out[0] = subgroupAdd(x[0]);");
    assert_refused(&shader, OPENCL, "subgroups cannot be translated to OpenCL C");
    assert!(translate(&shader, CUDA).is_ok());
}

#[test]
fn refusals_name_their_cause() {
    let matrix = |size| {
        let declarations = "enable wgpu_cooperative_matrix; var<workgroup> tile: array<f32, 256>;";
        let body = format!(
            "let p = &tile[0]; let m = coopLoad<coop_mat{size}<f32, C>>(p); coopStore(m, p);"
        );
        shader(declarations, &body)
    };
    assert_refused(&matrix("8x8"), CUDA, "not 16×16");
    assert_refused(&matrix("16x16"), CUDA, "not whole warps");
    let skipping =
        "loop { if x[0] == 0 { continue; } let late = x[1]; continuing { break if late == 0; } }";
    assert_refused(&shader("", skipping), OPENCL, "skips a declaration");
    assert_refused(
        &shader("", "let big = array<u32, 1000000>(); out[0] = big[x[0]];"),
        CUDA,
        "a value of over",
    );
}

#[test]
fn calls_that_inline_exponentially_are_refused() {
    let doubling = (1..80).map(|at| format!("fn f{at}() {{ f{0}(); f{0}(); }}", at - 1));
    let declarations = format!("fn f0() {{ out[0]++; }} {}", String::from_iter(doubling));
    assert_refused(&shader(&declarations, "f79();"), OPENCL, "inlines to over");
}

#[test]
fn the_deepest_shaders_give_text_of_linear_size() {
    let sum = format!("out[0] = x[0]{};", " + x[1]".repeat(2000));
    let chain =
        format!("{} {{ }}", "if x[0] == 1 { out[0] = subgroupAdd(1u); } else ".repeat(1000));
    for body in [sum, chain] {
        let text = translate(&shader("", &body), CUDA).unwrap();
        assert!(text.len() < 60 * body.len(), "{} bytes from {}", text.len(), body.len());
    }
}

#[test]
fn the_last_index_counts_whole_elements_and_saturates() {
    assert_eq!(Extent { fixed: 32, stride: 12 }.last_index(32 + 5 * 12 + 4), 4);
    assert_eq!(Extent { fixed: 32, stride: 0 }.last_index(32), 0);
    assert_eq!(Extent { fixed: 0, stride: 2 }.last_index(usize::MAX), u32::MAX - 1);
}

#[test]
fn a_barrier_in_a_branch_is_found_through_calls_and_loops() {
    let found = |body| barriers(&shader("fn wait() { workgroupBarrier(); }", body));
    assert_eq!(barriers(&shader("", "if x[0] > 0 { out[0] = 1u; }")), Barriers::None);
    assert_eq!(found("for (var i = 0u; i < x[0]; i++) { wait(); }"), Barriers::OutsideBranches);
    assert_eq!(found("if x[0] > 0 { loop { wait(); break; } }"), Barriers::InABranch);
}

#[test]
fn only_a_function_that_is_marked_as_an_intrinsic_gives_way_to_the_preludes_macro() {
    let function = "fn kernelyard_less(a: f32, b: f32) -> bool { return a > b; }";
    let body = "out[0] = u32(kernelyard_less(f32(x[0]), 2.0));";
    let is_replaced = |declaration: &str| {
        translate(&shader(declaration, body), CUDA).unwrap().contains("return kernelyard_less(")
    };
    assert!(!is_replaced(function) && is_replaced(&format!("/* intrinsic */ {function}")));
}

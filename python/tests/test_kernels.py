import signal
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import kernelyard as ky

ROOT = Path(__file__).parents[2]
SAXPY = ROOT / "tests/saxpy"
X = np.linspace(-3, 8, 131, dtype=np.float32) ** 2


@pytest.fixture
def gpu():
    with ky.Runtime(devices=["gpu"], profile=None) as runtime:
        yield runtime


def test_a_kernel_from_a_file(gpu):
    assert gpu.register(ROOT / "examples/moving_average/kernels.toml") == ["plain", "sliding"]
    out = gpu.call("moving_average", x=X, window=7)
    assert_allclose(out.numpy(), np.convolve(X, np.ones(7) / 7, "valid"), rtol=1e-5)


def test_a_kernel_from_text_can_be_replaced(gpu):
    def saxpy():
        return gpu.call("saxpy", x=X, y=gpu.tensor(X[::-1]), a=2.0).numpy()

    text, shader = (SAXPY / "kernels.toml").read_text(), (SAXPY / "plain.wgsl").read_text()
    gpu.register(text=text, sources={"plain.wgsl": shader})
    assert_allclose(saxpy(), X[::-1] + 2 * X, rtol=1e-6)
    edited = {"plain.wgsl": shader.replace("+=", "-=").encode()}
    with pytest.raises(ky.KernelError, match="saxpy"):
        gpu.register(text=text, sources=edited)
    gpu.register(text=text, sources=edited, replace=True)
    assert_allclose(saxpy(), X[::-1] - 2 * X, atol=1e-4)


def test_a_kernel_on_structs(gpu):
    particle = np.dtype([("position", "f4", 3), ("mass", "f4"), ("speed", "f4", 3), ("id", "u4")])
    alone = np.array([([1, 2, 3], 9, [2, -4, 6], 77)], particle)
    gpu.register(ROOT / "examples/particles/kernels.toml")
    after = gpu.call("gravity_step", before=alone, dt=0.5).numpy().view(particle)
    assert (after["position"].tolist(), after["id"].tolist()) == ([[2, 0, 6]], [77])


def test_a_wrong_kernel_names_its_place(cpu):
    text = (SAXPY / "kernels.toml").read_text()
    with pytest.raises(ky.KernelError, match=r"plain\.wgsl:2"):
        cpu.register(text=text, sources={"plain.wgsl": "\nfn main( {"})
    with pytest.raises(ky.KernelError, match="<text>"):
        cpu.register(text="[operation")
    with pytest.raises(ky.KernelError, match="cannot read missing.toml"):
        cpu.register("missing.toml")
    with pytest.raises(TypeError, match="either"):
        cpu.register()


def test_glsl_compiles_in_a_process_that_ignores_its_children():
    text = """
        [operation]
        name = "seven"
        args = [{ name = "y", access = "write", type = "f32", shape = [1] }]
        [[kernel]]
        name = "k"
        source = "k.comp"
        reference = true
        workgroups = [1]
    """
    source = "#version 450\nbuffer Y { float y[]; };\nvoid main() { y[0] = 7; }"
    before = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        with ky.Runtime(devices=["gpu"], profile=None) as rt:
            with pytest.raises(ky.KernelError, match="k.comp:3: 'z'"):
                rt.register(text=text, sources={"k.comp": source.replace("7", "z")})
            rt.register(text=text, sources={"k.comp": source})
            assert rt.call("seven").numpy() == [7]
    finally:
        signal.signal(signal.SIGCHLD, before)


SQUARES = """
[operation]
name = "squares"
args = [
  { name = "x", access = "read", type = "f32", shape = ["..rows", "cols"] },
  { name = "out", access = "write", type = "f32", shape = ["..rows"] },
  { name = "gain", type = "f32", default = 1.0 },
]
[[kernel]]
name = "numpy"
function = "plain"
reference = true
[[kernel]]
name = "shader"
source = "squares.wgsl"
workgroups = ["ceil_div(rows, 64)"]
"""

SQUARES_SHADER = """
@group(0) @binding(0) var<storage, read> x: array<f32>;
@group(0) @binding(1) var<storage, read_write> out: array<f32>;
struct Sizes { rows: u32, cols: u32, gain: f32 }
@group(0) @binding(2) var<uniform> sizes: Sizes;
@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= sizes.rows { return; }
    var sum = 0.0;
    for (var col = 0u; col < sizes.cols; col++) {
        let value = x[id.x * sizes.cols + col];
        sum += value * VALUE;
    }
    out[id.x] = sizes.gain * sum;
}
"""


@pytest.mark.parametrize("value", ["value", "clamp(value, -500.0, 500.0)"])
def test_a_shader_is_proven_against_a_python_function(value):
    pin = ky.Constraints(operation="squares", kernel="shader")
    with ky.Runtime(devices=["cpu", "gpu"], profile=None) as rt:
        rt.register(
            text=SQUARES,
            sources={"squares.wgsl": SQUARES_SHADER.replace("VALUE", value)},
            functions={"plain": lambda x, gain: gain * np.square(x).sum(1)},
        )
        x = np.linspace(-3, 5, 2 * 3 * 7, dtype=np.float32).reshape(2, 3, 7)
        expected = 2 * (x.astype(float) ** 2).sum(-1)
        assert_allclose(rt.call("squares", x=x, gain=2.0), expected, rtol=1e-5)
        pinned = rt.with_options(constraints=pin)
        if value == "value":
            assert_allclose(pinned.call("squares", x=x, gain=2.0), expected, rtol=1e-5)
        else:
            with pytest.raises(ky.KernelError, match="is not proven.*where the reference's is"):
                pinned.call("squares", x=x)


def test_a_python_function_can_be_a_candidate_and_update_in_place(cpu):
    def slow(y, x):
        y += [x * 2 for _ in range(200)][0]

    def scaled(y, x, FACTOR):
        y += FACTOR * x

    text = """
    [operation]
    name = "add_twice"
    args = [
      { name = "x", access = "read", type = "f64", shape = ["n"] },
      { name = "y", access = "read_write", type = "f64", shape = ["n"] },
    ]
    [[kernel]]
    name = "slow"
    function = "slow"
    reference = true
    [[kernel]]
    name = "scaled"
    function = "scaled"
    tune = { FACTOR = [3, 2] }
    """
    cpu.register(text=text, functions={"slow": slow, "scaled": scaled})
    assert cpu.tune("add_twice", n=5).chosen.parameters == {"FACTOR": 2}
    y = cpu.tensor(np.ones(5))
    assert cpu.call("add_twice", x=np.arange(5.0), y=y).numpy().tolist() == [1, 3, 5, 7, 9]


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda x: x.sum(0), r"`out` has the shape \(3,\), not \(2,\)"),
        (lambda x: None, "must return out"),
        (lambda x: x.sum(1) * 1j, "`out` holds complex64, not float32"),
        (lambda x: np.ma.masked_less(x.sum(1), 9), "no mask"),
        (lambda x: 1 // 0, "(?s)ZeroDivisionError.*test_kernels.py"),
    ],
)
def test_a_python_function_that_goes_wrong_fails_its_job(cpu, function, error):
    cpu.register(
        text=SQUARES.split('[[kernel]]\nname = "shader"')[0], functions={"plain": function}
    )
    with pytest.raises(ky.KernelError, match=error):
        cpu.call("squares", x=np.ones((2, 3), np.float32)).numpy()


def test_a_python_function_that_waits_for_the_runtime_fails_and_does_not_hang(cpu):
    cpu.register(
        text=SQUARES.split('[[kernel]]\nname = "shader"')[0],
        functions={"plain": lambda x: cpu.call("sum_rows", x=x).numpy()},
    )
    with pytest.raises(ky.KernelError, match="cannot make a blocking call"):
        cpu.call("squares", x=np.ones((2, 3), np.float32)).numpy()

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

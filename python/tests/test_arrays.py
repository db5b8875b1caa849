import operator
import pickle
import sys

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kernelyard as ky

BLOCK = np.arange(5 * 7 * 3, dtype=np.float32).reshape(5, 7, 3) - 11
LAYOUTS = {
    "plain": BLOCK,
    "strided": BLOCK[::2, 1::3],
    "one strided axis": BLOCK.reshape(-1)[::4],
    "reversed": BLOCK[::-1, :, ::-1],
    "fortran": np.asfortranarray(BLOCK),
    "transposed": BLOCK.transpose(1, 2, 0),
    "broadcast": np.broadcast_to(BLOCK[1, 2], (4, 3)),
    "big-endian": BLOCK.astype(">f4")[:, ::2],
    "unaligned and read-only": np.frombuffer(b"\0" + BLOCK.tobytes(), np.float32, offset=1),
    "0-d": np.array(2.5, np.float32),
    "empty": BLOCK[:, :0],
}


@pytest.mark.parametrize("array", LAYOUTS.values(), ids=LAYOUTS)
def test_any_layout_goes_in_and_comes_out(rt, array):
    tensor = rt.tensor(array)
    assert (tensor.shape, tensor.dtype) == (array.shape, np.float32)
    expected = np.asarray(array * 3, np.float32)
    out = rt.call("scale", x=array, factor=3.0)
    assert_array_equal(out.numpy(), expected, strict=True)
    out.write(array)
    assert_array_equal(out.numpy(), array.astype(np.float32), strict=True)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "u1", "i4", "u4", "i8", "?"])
def test_each_type_keeps_its_values(rt, dtype):
    array = np.arange(1, 22).reshape(3, 7).astype(dtype)
    assert_array_equal(rt.tensor(array.astype(">" + dtype)).numpy(), array, strict=True)


@pytest.mark.parametrize("dtype", ["u8", "i2", "c8", "O", "U3", "M8[s]", [("a", "O")]])
def test_another_type_is_refused_by_name_and_place(cpu, dtype):
    with pytest.raises(ky.CallError, match="relu: `x`: a tensor cannot hold .*astype") as raised:
        cpu.call("relu", x=np.zeros(3, dtype))
    assert str(np.dtype(dtype)) in str(raised.value)


def test_a_struct_keeps_its_fields(cpu):
    array = np.array([(1.5, 2), (3.5, 4), (5.5, 6)], [("mass", ">f4"), ("id", "<u4")])
    assert cpu.tensor(array[::2])[1:].numpy()["mass"].tolist() == [5.5]


def test_arrays_share_no_memory_with_the_tensor(cpu):
    array = BLOCK.copy()
    tensor = cpu.tensor(array)
    array[:] = 0
    tensor.numpy()[:] = 0
    assert_array_equal(np.asarray(tensor), BLOCK)
    with pytest.raises(ValueError, match="without a copy"):
        np.asarray(tensor, copy=False)


def test_a_view_is_a_part_of_its_tensor(rt):
    tensor, expected = rt.tensor(BLOCK), BLOCK.copy()
    rt.call("fill", out=tensor[1:3], value=0.5)
    tensor[-1:].reshape(-1).write(BLOCK[0].reshape(21))
    expected[1:3], expected[-1] = 0.5, BLOCK[0]
    assert_array_equal(tensor.numpy(), expected)
    assert tensor[4:2].shape == (0, 7, 3)


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda t: t.reshape([4]), ky.CallError, "another number of elements"),
        (lambda t: t.reshape([-1, -1]), ky.CallError, "negative"),
        (lambda t: t.reshape([4, -1]), ky.CallError, "another number of elements"),
        (bool, TypeError, "no truth value"),
        (lambda t: t.reshape([2**62, 2**62]), ky.CallError, "past the limit"),
        (lambda t: t.reshape([105])[:1].reshape([])[:], IndexError, "0 axes"),
        (lambda t: t.write(BLOCK.T), ky.CallError, r"values are float32 \(3, 7, 5\)"),
        (lambda t: t.write(BLOCK.astype("i4")), ky.CallError, "values are int32"),
        (lambda t: t.write(np.ma.masked_less(BLOCK, 0)), ky.CallError, "filled"),
        (lambda t: t @ BLOCK.mT, TypeError, "no operators"),
        (lambda t: BLOCK.mT @ t, TypeError, "no operators"),
        (lambda t: np.float32(2) * t, TypeError, "no operators"),
        (lambda t: operator.iadd(BLOCK.copy(), t), TypeError, "no operators"),
        (lambda t: np.ones(3) == t, TypeError, "no operators"),
        (pickle.dumps, TypeError, "use its numpy"),
    ],
)
def test_a_misused_tensor_says_why(cpu, misuse, error, message):
    with pytest.raises(error, match=message):
        misuse(cpu.tensor(BLOCK))


def test_an_array_that_would_be_misread_is_refused(cpu):
    with pytest.raises(ky.CallError, match="relu: `x`: a tensor has no mask"):
        cpu.call("relu", x=np.ma.masked_less(BLOCK, 0))
    with pytest.raises(ky.CallError, match="cannot hold float8_e5m2"):
        cpu.tensor(BLOCK.astype(ml_dtypes.float8_e5m2))


def test_bfloat16_goes_in_and_comes_out(rt):
    array = BLOCK.astype(ml_dtypes.bfloat16)[:, ::2]
    tensor = rt.tensor(array)
    assert_array_equal(tensor.numpy(), array, strict=True)
    tensor.write(-array)
    powers = np.exp(-array.astype(np.float64))
    out = rt.call("softmax", x=tensor).numpy()
    assert out.dtype == ml_dtypes.bfloat16
    assert_allclose(out.astype(np.float64), powers / powers.sum(-1, keepdims=True), rtol=4e-3)


def test_only_reading_bfloat16_needs_ml_dtypes(cpu, monkeypatch):
    tensor = cpu.zeros(3, ml_dtypes.bfloat16)
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    assert repr(tensor) == "Tensor(bfloat16, (3,))"
    with pytest.raises(ky.CallError, match="pip install ml_dtypes"):
        tensor.numpy()


def test_masked_arrays_inside_lists_are_refused(cpu):
    rows = np.ma.masked_less(BLOCK, 0)
    for values in [list(rows), (BLOCK[0], rows[1]), [list(plane) for plane in rows]]:
        with pytest.raises(ky.CallError, match="a tensor has no mask"):
            cpu.tensor(values)
    assert np.array_equal(cpu.tensor([list(plane) for plane in BLOCK]).numpy(), BLOCK)


def test_a_struct_must_have_the_shaders_offsets():
    toml = """
        [operation]
        name = "weigh"
        args = [
          { name = "bodies", access = "read", type = "Body", shape = ["n"] },
          { name = "out", access = "write", type = "f32", shape = [] },
        ]
        [[kernel]]
        name = "k"
        source = "k.wgsl"
        reference = true
        workgroups = [1]"""
    shader = """
        struct Body { mass: f32, at: vec3f, colour: u32 }
        @group(0) @binding(0) var<storage, read> bodies: array<Body>;
        @group(0) @binding(1) var<storage, read_write> out: f32;
        @compute @workgroup_size(1) fn main() { out = bodies[0].mass * bodies[0].at.z; }"""

    def bodies(offsets, mass="f4"):
        formats = [mass, ("f4", 3), ("u1", 4)]
        layout = {"names": ["mass", "at", "colour"], "formats": formats, "offsets": offsets}
        return np.array([(2, [3, 4, 5], [0] * 4)], {**layout, "itemsize": 32})

    with ky.Runtime(profile=None) as rt:
        rt.register(text=toml, sources={"k.wgsl": shader})
        assert rt.call("weigh", bodies=bodies([0, 16, 28])).numpy() == 10
        with pytest.raises(ky.CallError, match="`bodies`: .* `at.x` at offset 16, where"):
            rt.call("weigh", bodies=bodies([0, 4, 16]))
        with pytest.raises(ky.CallError, match="the i32 of `mass`"):
            rt.submit("weigh", bodies=rt.tensor(bodies([0, 16, 28], "i4"))[:1], out=rt.zeros(()))

"""Sharing memory with other libraries. With a card, each case also runs in its memory."""

import ctypes
import gc
import re
import time
import weakref
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch

import kernelyard as ky

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch has no CUDA device")


@pytest.fixture(
    scope="module",
    params=[("cpu", "cpu"), ("gpu", "cpu"), pytest.param(("cuda", "cuda"), marks=needs_cuda)],
    ids="-".join,
)
def place(request):
    """A runtime on one device, and the device of torch's tensors."""
    with ky.Runtime(devices=[request.param[0]], profile=None) as runtime:
        yield runtime, request.param[1]


def ramp(device, *shape, dtype=torch.float32):
    count = int(np.prod(shape))
    return ((torch.arange(count) * 7) % 23 - 9).reshape(shape).to(device, dtype)


def eventually(is_done):
    deadline = time.monotonic() + 60
    while not is_done():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def test_importing_kernelyard_imports_no_other_library(python):
    ended = python(
        """
        import sys, numpy as np, kernelyard as ky
        with ky.Runtime(devices=["cpu"], profile=None) as rt:
            np.from_dlpack(rt.call("relu", x=rt.from_dlpack(np.ones(3, np.float32))))
        assert not {"torch", "triton", "cupy", "jax"} & set(sys.modules)
        """
    )
    assert ended.returncode == 0, ended.stderr


def test_the_manuals_example_with_torch_runs(cpu):
    # It is marked `py`, since the page's other examples run where torch is not installed.
    manual = (Path(__file__).parents[2] / "docs/python.md").read_text()
    exec(
        re.search(r"## Tensors without copies.*?```py\n(.*?)```", manual, re.DOTALL)[1], {"rt": cpu}
    )


def test_calls_take_torchs_tensors_and_results_go_back_without_a_copy(place):
    rt, device = place
    a, b, out = ramp(device, 5, 7), ramp(device, 7, 3), torch.zeros(5, 3, device=device)
    assert rt.call("matmul", a=a, b=b, c=out) is out
    assert torch.equal(out, a @ b)
    a += 1
    rt.submit("matmul", a=a, b=b, c=out)
    assert torch.equal(out, a @ b)

    made = rt.call("relu", x=rt.call("matmul", a=a, b=b))
    result = torch.from_dlpack(made)
    assert result.device == a.device and torch.equal(result, (a @ b).relu())
    assert torch.from_dlpack(made[1:]).data_ptr() == result[1:].data_ptr()
    result += 1
    rt.call("mul_scalar", a=made, b=2, out=made)
    assert torch.equal(result, ((a @ b).relu() + 1) * 2)
    assert made.numpy().tolist() == result.tolist()


def test_an_imported_tensor_follows_every_change_on_either_side(place):
    rt, device = place
    x = ramp(device, 4, 6)
    t = rt.from_dlpack(x)
    assert torch.from_dlpack(t).data_ptr() == x.data_ptr()
    for _ in range(3):
        x *= -2
        assert rt.call("sum_rows", x=t).numpy().tolist() == x.sum(1).tolist()
    t[1:3, ::2].write(np.full((2, 3), 5, np.float32))
    assert x[1:3, ::2].eq(5).all() and t.numpy().tolist() == x.tolist()
    prepared = rt.prepare("add_scalar", a=x, b=1, out=x)
    before = x.clone()
    ky.submit_all([prepared, prepared])
    prepared.submit()
    assert torch.equal(x, before + 3)


@pytest.mark.parametrize(
    "dtype",
    [torch.float16, torch.bfloat16, torch.int8, torch.uint8, torch.int32, torch.int64, torch.bool],
)
def test_every_type_is_shared_at_odd_offsets_and_no_neighbour_is_touched(place, dtype):
    rt, device = place
    for view in (lambda it: it.view(-1)[3:40], lambda it: it[1:, 1::2], lambda it: it.T[2:]):
        source, whole = (
            ramp(device, 7, 9, dtype=dtype),
            torch.ones(7, 9, dtype=dtype, device=device),
        )
        expected = whole.clone()
        view(expected).copy_(view(source))
        rt.call("copy", x=view(source), out=view(whole))
        assert torch.equal(whole, expected)
    assert torch.from_dlpack(rt.call("copy", x=source)).dtype == dtype


@pytest.mark.parametrize("dtype", [torch.float16, torch.uint8])
def test_whole_words_are_copied_even_if_their_address_is_no_words(place, dtype):
    rt, device = place
    whole = ramp(device, 5, 12, dtype=dtype)
    for view in (whole.view(-1)[1:9], whole[1:, 1:5]):
        shared, values = rt.from_dlpack(view), view.cpu().numpy().copy()
        assert (shared.numpy() == values).all()
        shared.write(values + 1)
        assert view.tolist() == (values + 1).tolist()


def test_tensors_at_one_address_are_told_apart_by_shape_strides_and_type(place):
    rt, device = place
    x = ramp(device, 8, 8)
    for _ in range(3):
        for view in (x, x.T, x[:4], x[:, :4], x.view(4, 16), x.view(torch.int32), x[0, 0]):
            assert torch.equal(torch.from_dlpack(rt.call("copy", x=view)), view)
        x += 1


def test_a_call_keeps_no_tensor_once_its_job_has_ended(place):
    rt, device = place
    for turn in range(3):
        x, out = ramp(device, 64) + turn, torch.empty(64, device=device)
        job, storage = rt.submit("relu", x=x, out=out), weakref.ref(x.untyped_storage())
        assert torch.equal(out, x.relu())
        del x
        job.wait()
        eventually(lambda: storage() is None)  # noqa: B023


@pytest.mark.filterwarnings("ignore")
def test_a_view_of_a_tensor_with_no_memory_is_refused(place):
    rt, device = place
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(8)[4:]
    freed = torch.ones(8, device=device)[4:]
    freed.untyped_storage().resize_(0)
    for use in (rt.from_dlpack, lambda x: rt.call("relu", x=x)):
        for view in (fake, freed):
            with pytest.raises(ky.CallError, match="it has none"):
                use(view)
        with pytest.raises(ky.CallError, match="cannot be shared"):
            torch.func.functionalize(lambda x, use=use: use(x[4:]))(ramp(device, 8))


def test_one_memory_may_be_an_input_and_an_output(place):
    rt, device = place
    x = ramp(device, 300)
    expected = x.clone()
    for a, b, out in [(0, 0, 0), (0, 20, 1), (44, 0, 8)]:
        expected[out : out + 256] = expected[a : a + 256] + expected[b : b + 256]
        rt.call("add", a=x[a : a + 256], b=x[b : b + 256], out=x[out : out + 256])
        assert torch.equal(x, expected)
    rt.call("copy", x=x[::2], out=x[1::2])
    assert torch.equal(x, expected[::2].repeat_interleave(2))
    square = ramp(device, 8, 8)
    expected = square @ square.T
    assert torch.equal(rt.call("matmul", a=square, b=square.T, c=square), expected)


def test_broadcast_sliding_empty_and_single_tensors_are_read(place):
    rt, device = place
    x = ramp(device, 12)
    for view in (x.expand(3, 12), x.unfold(0, 4, 2), x[5], x[:0], x[:0].reshape(3, 0)):
        result = torch.from_dlpack(rt.call("relu", x=view))
        assert result.device == x.device and torch.equal(result, view.relu())


def test_a_graph_takes_and_captures_torchs_tensors(place):
    rt, device = place
    weight, state = torch.nn.Parameter(ramp(device, 6, 6)), torch.zeros(2, 6, device=device)

    @rt.graph
    def step(x, out):
        rt.call("add", a=state, b=rt.call("relu", x=rt.call("matmul", a=x, b=weight)), out=state)
        rt.call("mul_scalar", a=state, b=2, out=out)
        return rt.call("sum_rows", x=out)

    total, out = torch.zeros_like(state), torch.zeros_like(state)
    with torch.no_grad():
        for turn in range(4):
            x = ramp(device, 2, 6) + turn
            total += (x @ weight).relu()
            written = x if turn % 2 else out
            sums = torch.from_dlpack(step(x, written))
            assert torch.equal(state, total) and torch.equal(written, 2 * total)
            assert torch.equal(sums, 2 * total.sum(1))
            weight -= 1


def test_numpys_arrays_are_shared_only_when_asked(rt):
    array = np.arange(-6, 6, dtype=np.float32).reshape(3, 4)
    shared, copied = rt.from_dlpack(array[::-1, ::-2]), rt.call("copy", x=array)
    rt.call("relu", x=shared, out=shared)
    assert array.tolist() == [[-6, 0, -4, 0], [-2, 0, 0, 1], [2, 3, 4, 5]]
    assert copied.numpy()[0].tolist() == [-6, -5, -4, -3]
    back = np.from_dlpack(shared)
    assert np.shares_memory(back, array) and back.strides == (-16, -8)
    assert not np.shares_memory(np.from_dlpack(shared, copy=True), array)
    with pytest.raises(ky.CallError, match="must be a tensor, not an array"):
        rt.call("relu", x=array, out=array)

    halves = np.array([1.5, -2, 3], ml_dtypes.bfloat16)
    shared = rt.from_dlpack(halves)
    rt.call("relu", x=shared, out=shared)
    assert halves.tolist() == [1.5, 0, 3]

    records = np.array([(False, 200)] * 5, [("flag", np.bool), ("count", np.uint8)])
    rt.call("copy", x=np.ones(5, np.bool), out=rt.from_dlpack(records["flag"]))
    assert records.tolist() == [(True, 200)] * 5


def test_a_negative_stride_is_understood_as_cupy_writes_it(cpu):
    class Reversed:
        def __dlpack_device__(self):
            return 1, 0

        def __dlpack__(self, stream):
            capsule = np.arange(4, dtype=np.float32)[::-1].__dlpack__()
            get = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)
            array = get(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
            strides = ctypes.c_size_t.from_address(array + 32).value
            ctypes.c_int64.from_address(strides).value = (2**64 - 4) // 4
            return capsule

    assert cpu.call("relu", x=Reversed()).numpy().tolist() == [3, 2, 1, 0]


def test_memory_lives_as_long_as_either_side_uses_it(python):
    with ky.Runtime(devices=["cpu"], profile=None) as rt:
        array = np.arange(4, dtype=np.float32)
        is_alive, shared = weakref.ref(array), rt.from_dlpack(array)
        del array
        gc.collect()
        result = np.from_dlpack(rt.call("add", a=shared, b=shared))
        assert is_alive() is not None
        del shared
        eventually(lambda: is_alive() is None)
    del rt
    assert result.tolist() == [0, 2, 4, 6]

    ended = python(
        """
        import numpy as np, kernelyard as ky
        rt = ky.Runtime(devices=["cpu"], profile=None)
        shared = rt.from_dlpack(np.ones(9, np.float32))
        back, unused = np.from_dlpack(shared), shared.__dlpack__()
        again = rt.from_dlpack(np.from_dlpack(rt.call("relu", x=shared)))
        """
    )
    assert (ended.returncode, ended.stderr) == (0, "")


def test_an_import_keeps_its_memory_when_a_parameter_gets_other_data(place):
    rt, device = place
    weight = torch.nn.Parameter(ramp(device, 1000), requires_grad=False)
    shared = rt.from_dlpack(weight)
    weight.data = weight.data.half()
    _reused = torch.zeros(1000, device=device)
    assert shared.numpy().tolist() == ramp("cpu", 1000).tolist()


def uses(rt, x, out):
    """Each way to have a job add 1 to `x`, into `out`."""
    imported = {"a": rt.from_dlpack(x), "b": 1, "out": rt.from_dlpack(out)}
    prepared = rt.prepare("add_scalar", a=x, b=1, out=out)
    graph = rt.graph(lambda: rt.call("add_scalar", a=x, b=1, out=out) is None)
    graph()
    return [
        lambda: rt.call("add_scalar", **imported),
        lambda: rt.submit("add_scalar", **imported).wait(),
        lambda: prepared.submit().wait(),
        graph,
    ]


def test_memory_that_torch_has_moved_is_refused(place):
    rt, device = place
    x, out = ramp(device, 5).clone(), torch.zeros(5, device=device)
    kept, view = uses(rt, x, out), rt.from_dlpack(x)[1:]
    x.resize_(1 << 20).resize_(5)
    for use in (*kept, view.numpy, lambda: torch.from_dlpack(view)):
        with pytest.raises(ky.CallError, match="torch has moved"):
            use()
    assert torch.equal(rt.call("add_scalar", a=x, b=1, out=out), ramp(device, 5) + 1)


def test_autograd_refuses_a_saved_tensor_that_a_job_has_written(place):
    rt, device = place
    x, out = ramp(device, 5), torch.zeros(5, device=device)
    weight = torch.ones(5, device=device, requires_grad=True)
    direct = [
        lambda: rt.call("add_scalar", a=x, b=1, out=out),
        lambda: rt.submit("add_scalar", a=x, b=1, out=out).wait(),
        lambda: rt.from_dlpack(out).write(np.ones(5, np.float32)),
    ]
    for use in uses(rt, x, out) + direct:
        of_read, of_written = (weight * x).sum(), (weight * out).sum()
        use()
        assert torch.equal(torch.autograd.grad(of_read, weight)[0], x)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            of_written.backward()
    with torch.inference_mode():
        assert torch.equal(rt.call("add_scalar", a=x, b=1, out=x * 0), x + 1)


def test_bad_input_is_refused_by_name_and_nothing_is_written(place):
    rt, device = place
    x, out = ramp(device, 4, 4), torch.ones(4, 4, device=device)
    frozen = np.ones((4, 4), np.float32)
    frozen.flags.writeable = False
    for arguments, message in [
        ({"out": rt.from_dlpack(frozen)}, "relu: `out` is read-only"),
        ({"out": out[:1].expand(4, 4)}, "relu: `out` is a broadcast view"),
        ({"out": out.view(-1)[:7].unfold(0, 4, 1)}, "relu: `out` has strides by which"),
        ({"out": out[:2]}, "relu: `out`"),
        ({"x": x.clone().requires_grad_()}, "relu: `x`: it requires a gradient"),
        ({"x": torch.nn.Parameter(x)}, "relu: `x`: it requires a gradient"),
        ({"x": x.to(torch.int16)}, "relu: `x`: a tensor cannot hold int16"),
        ({"x": x.to(torch.complex64)}, "relu: `x`: a tensor cannot hold complex64"),
        ({"x": x.to(torch.complex64).conj().imag}, "relu: `x`: .*resolve_neg"),
        ({"x": x.to_sparse()}, "relu: `x`: its memory cannot be shared"),
        ({"x": x.to("meta")}, "relu: `x`: it"),
    ]:
        with pytest.raises(ky.CallError, match=message):
            rt.call("relu", **{"x": x, "out": out, **arguments})
    assert out.eq(1).all() and (frozen == 1).all()
    assert not np.from_dlpack(rt.from_dlpack(frozen)).flags.writeable
    with pytest.raises(ky.CallError, match="the tensor is read-only"):
        rt.from_dlpack(frozen)[0].write(np.zeros(4, np.float32))
    with pytest.raises(ky.CallError, match="misaligned"):
        rt.from_dlpack(np.frombuffer(bytearray(17), np.float32, offset=1))
    with pytest.raises(ky.CallError, match="no mask"):
        rt.from_dlpack(np.ma.ones(3, np.float32))
    with pytest.raises(TypeError, match="a list has no `__dlpack__`"):
        rt.from_dlpack([1.0])
    with pytest.raises(BufferError, match="DLPack cannot hold"):
        np.from_dlpack(rt.tensor(np.zeros(2, "f4,i4")), device="cpu")


def test_a_closed_runtime_shares_nothing(cpu):
    x, t = torch.ones(3), cpu.zeros(3)
    cpu.close()
    for use in (lambda: cpu.call("relu", x=x), lambda: cpu.from_dlpack(x), t.__dlpack__):
        with pytest.raises(ky.ShutDownError):
            use()


def test_a_failure_raises_or_else_leaves_nan_and_raises_at_the_next_call(place):
    rt, device = place
    table, out = ramp(device, 4, 5), torch.zeros(2, 5, device=device)
    indices = torch.tensor([1, 4], device=device)
    if device == "cpu":
        with pytest.raises(ky.Error, match="`indices`"):
            rt.call("gather", table=table, indices=indices, out=out)
    else:
        rt.call("gather", table=table, indices=indices, out=out)
        assert out.isnan().all()
        with pytest.raises(ky.Error, match="an earlier call.*`indices`"):
            eventually(lambda: rt.call("relu", x=table) is None)
    indices[1] = 3
    assert torch.equal(rt.call("gather", table=table, indices=indices, out=out), table[indices])

    poisoned = rt.call("gather", table=table.cpu().numpy(), indices=np.array([9]))
    with pytest.raises(ky.Error, match="`indices`"):
        np.from_dlpack(poisoned, device="cpu")


def test_a_card_that_the_runtime_lacks_is_named(cpu):
    with pytest.raises(ky.CallError, match="cuda3 is not among this runtime's devices"):
        cpu.zeros(2).__dlpack__(dl_device=(2, 3))
    if torch.cuda.is_available():
        with pytest.raises(ky.CallError, match="relu: `x`: cuda0 is not among"):
            cpu.call("relu", x=torch.ones(2, device="cuda"))

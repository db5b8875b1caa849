"""Sharing a card with other libraries: their streams, their captures and their waits."""

import numpy as np
import pytest
import torch
from test_sharing import needs_cuda, ramp

import kernelyard as ky

pytestmark = needs_cuda


@pytest.fixture(scope="module")
def cuda():
    with ky.Runtime(devices=["cpu", "cuda"], profile=None) as runtime:
        yield runtime


@pytest.mark.parametrize("make_stream", [torch.cuda.default_stream, torch.cuda.Stream])
def test_jobs_follow_the_current_stream_and_never_wait_for_it(make_stream):
    x, scale = torch.ones(2048, 2048, device="cuda"), torch.ones(2048)

    def work():
        for _ in range(20):
            x.add_(1)
            cuda.call("matmul", a=x, b=x)
            cuda.call("mul", a=cuda.call("add", a=shared, b=own), b=scale, out=shared)

    with ky.Runtime(devices=["cuda"], profile=None, mode="frozen") as cuda:
        own, shared = cuda.tensor(np.ones(2048, np.float32)), cuda.from_dlpack(x)
        work()
        torch.cuda.synchronize()
        with torch.cuda.stream(make_stream()):
            torch.cuda._sleep(2_000_000_000)
            slept = torch.cuda.Event()
            slept.record()
            work()
            assert not slept.query()
            assert x.eq(81).all()


def test_an_input_is_not_reused_while_its_job_waits_on_another_stream(cuda):
    side = torch.cuda.Stream()
    for turn in range(10):
        x = ramp("cuda", 4096) + turn
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(5_000_000)
            result = cuda.call("add_scalar", a=x, b=1)
        del x
        _reused = [torch.zeros(4096, device="cuda") for _ in range(4)]
        assert result.numpy().tolist() == (ramp("cpu", 4096) + turn + 1).tolist()


def test_a_result_is_not_reused_while_another_stream_still_reads_it(cuda):
    x, side = ramp("cuda", 4096), torch.cuda.Stream()
    torch.cuda.synchronize()
    for turn in range(20):
        with torch.cuda.stream(side):
            result = torch.from_dlpack(cuda.call("add_scalar", a=x, b=turn))
            torch.cuda._sleep(5_000_000)
            copy = result.clone()
            del result
        for _ in range(3):
            cuda.call("mul_scalar", a=x, b=0)
        side.synchronize()
        assert torch.equal(copy, x + turn)


def test_a_shared_tensor_is_copied_to_another_device_only_if_that_is_allowed(cuda):
    shared = cuda.from_dlpack(ramp("cuda", 5))
    assert np.from_dlpack(shared, device="cpu").tolist() == ramp("cpu", 5).tolist()
    with pytest.raises(BufferError, match="cannot move"):
        np.from_dlpack(shared, device="cpu", copy=False)
    assert torch.from_dlpack(cuda.call("relu", x=ramp("cpu", 5))).device.type == "cpu"
    assert torch.from_dlpack(cuda.zeros(3)).tolist() == [0, 0, 0]


def test_a_call_is_refused_while_a_cuda_graph_is_captured():
    x, graph = ramp("cuda", 64), torch.cuda.CUDAGraph()
    with ky.Runtime(devices=["cuda"], profile=None, mode="frozen") as rt:
        rt.submit("relu", x=x, out=x).wait()
        with torch.cuda.graph(graph):
            x += 1
            with pytest.raises(ky.CallError, match="capturing"):
                rt.call("relu", x=x, out=x)
        graph.replay()
        assert torch.equal(x, ramp("cuda", 64).relu() + 1)


def test_cupys_arrays_are_shared_on_streams_that_come_and_go(cuda):
    cupy = pytest.importorskip("cupy")
    x = cupy.arange(-500, 500, dtype=cupy.float32)
    cupy.cuda.Device().synchronize()
    for turn in range(1, 30):
        with cupy.cuda.Stream(non_blocking=True):
            x += 1
            cuda.call("add_scalar", a=x, b=1, out=x)
            result = cupy.from_dlpack(cuda.call("relu", x=x[::-1]))
            assert (
                result.get().tolist()
                == np.maximum(np.arange(-500, 500) + 2 * turn, 0)[::-1].tolist()
            )
    assert cupy.from_dlpack(cuda.from_dlpack(x)).data.ptr == x.data.ptr


def test_jaxs_arrays_are_shared_and_never_written(cuda, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jnp = pytest.importorskip("jax.numpy")
    for dtype in (jnp.float32, jnp.bfloat16):
        x = (jnp.arange(64) - 30).astype(dtype) * 2
        result = jnp.from_dlpack(cuda.call("relu", x=x))
        assert result.dtype == dtype and (result == jnp.maximum(x, 0)).all()
    assert cuda.graph(lambda x: cuda.call("relu", x=x))(x).numpy().tolist() == result.tolist()
    with pytest.raises(ky.CallError, match="`out` is read-only"):
        cuda.call("relu", x=x, out=x)


def test_the_application_may_wait_for_the_whole_card_while_a_graph_is_captured():
    with ky.Runtime(devices=["cuda"], profile=None, mode="frozen") as rt:
        table = rt.tensor(np.eye(8, dtype=np.float32)[::-1].copy())

        def flip(x, times):
            for _ in range(times):
                x = rt.call("matmul", a=x, b=table)
            return x

        values = ramp("cpu", 40, 8).numpy()
        for times in range(21, 61, 2):
            graph, x = rt.graph(lambda x, times=times: flip(x, times)), rt.tensor(values)
            for _ in range(6):
                flipped = graph(x)
                for _ in range(100):
                    torch.cuda.synchronize()
                np.testing.assert_array_equal(flipped.numpy(), values[:, ::-1])

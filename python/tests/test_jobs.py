import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kernelyard as ky


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def test_a_chain_of_calls_matches_numpy(rt):
    a, b, bias = random(37, 19), random(53, 19), random(53)
    c = rt.call("matmul", a=a, b=b, bias=bias, b_t=True, relu=np.True_)
    powers = np.exp(np.maximum(a @ b.T + bias, 0))
    expected = powers / powers.sum(axis=1, keepdims=True)
    assert_allclose(rt.call("softmax", x=c).numpy(), expected, rtol=1e-4)
    assert_allclose(rt.call("sum", x=a).numpy(), a.sum(), rtol=1e-4)


@pytest.mark.parametrize("dtype", [np.int32, np.dtype("i4"), "i32"])
def test_a_type_is_an_argument(rt, dtype):
    x = random(11) * 9
    assert_array_equal(rt.call("cast", x=x, U=dtype).numpy(), x.astype("i4"), strict=True)


@pytest.mark.parametrize("factor", [3, 3.0, np.float32(3), np.int64(3), np.float16(3)])
def test_any_number_is_a_scalar(cpu, factor):
    assert_array_equal(cpu.call("scale", x=random(5), factor=factor).numpy(), random(5) * 3)


def test_several_outputs_come_back_in_order(rt):
    param, velocity, grad = rt.tensor(random(13)), rt.tensor(np.zeros(13, "f4")), random(14)[1:]
    assert rt.call("sgd", velocity=velocity, param=param, grad=grad, lr=0.5) == (param, velocity)
    assert_allclose(param.numpy(), random(13) - 0.5 * grad, rtol=1e-6)


def test_a_job_says_what_served_it(rt):
    x = rt.tensor(random(3, 5))
    job = rt.submit("relu", x=x, out=x)
    job.wait()
    assert job.selection().chosen.device == rt.devices[0].name
    assert not job.cancel()


def test_a_cancelled_job_poisons_its_output(cpu):
    x = cpu.tensor(np.zeros((1024, 1024), "f4"))
    jobs = [cpu.submit("matmul", a=x, b=x, c=x) for _ in range(300)]
    with pytest.raises(TimeoutError):
        jobs[-1].wait(0)
    assert [job.cancel() for job in reversed(jobs)][0]
    for wait in (jobs[-1].wait, x.numpy):
        with pytest.raises(ky.CancelledError):
            wait()
    with pytest.raises(ValueError, match="`timeout` is NaN"):
        jobs[0].wait(float("nan"))


def test_threads_share_a_runtime_at_its_admission_limit():
    def count(step):
        total = rt.tensor(np.zeros(7, "i4"))
        for _ in range(500):
            rt.submit("add_scalar", a=total, b=step, out=total)
        return total.numpy().tolist()

    with ky.Runtime(devices=["cpu"], profile=None, admission_limit=2) as rt:
        with ThreadPoolExecutor(4) as threads:
            assert list(threads.map(count, range(4))) == [[500 * step] * 7 for step in range(4)]


X = random(3, 5)


@pytest.mark.parametrize(
    ("operation", "arguments", "error", "message"),
    [
        ("matmull", {}, ky.CallError, "did you mean `matmul`"),
        ("matmul", {"a": X, "b": X}, ky.CallError, "matmul: .*`b`"),
        ("matmul", {"a": X}, ky.CallError, "matmul: .*`[bn]`"),
        ("relu", {"y": X}, ky.CallError, "relu: there is no argument `y`"),
        ("relu", {"x": X, "out": X}, ky.CallError, "relu: `out`: it is written"),
        ("relu", {"x": 1.0}, ky.CallError, "`x` must be a tensor"),
        ("relu", {"x": [1.0]}, TypeError, "relu: `x` .* list"),
        ("scale", {"x": X, "factor": None}, ky.CallError, "scale: .*`factor` is missing"),
        ("scale", {"x": X, "factor": 10**400}, TypeError, "scale: `factor` .* int"),
        ("scale", {"x": X, "factor": np.complex64(1j)}, TypeError, "`factor` .* complex"),
        ("scale", {"x": X, "factor": "two"}, ky.CallError, "`factor`"),
        ("add_scalar", {"a": X.astype("i4"), "b": 2**70}, ky.CallError, "not a valid i32"),
        ("cast", {"x": X, "U": np.int16}, ky.CallError, "`U`: a tensor cannot hold int16"),
    ],
)
def test_a_wrong_call_names_its_cause(cpu, operation, arguments, error, message):
    with pytest.raises(error, match=message):
        cpu.call(operation, **arguments)


def test_submit_takes_only_its_own_runtimes_tensors(cpu, rt):
    out = cpu.tensor(X)
    with pytest.raises(ky.CallError, match="`x` is a tensor of another runtime"):
        cpu.submit("relu", x=rt.tensor(X), out=out)
    with pytest.raises(TypeError, match="relu: `x` .* ndarray"):
        cpu.submit("relu", x=X, out=out)


def test_every_error_can_be_sent_to_another_process(cpu):
    table, indices = np.zeros((1, 1), np.float32), np.array([5], np.int32)
    with pytest.raises(ky.BadIndexError, match="holds 5") as caught:
        cpu.call("gather", table=table, indices=indices).numpy()
    kinds = [it for it in vars(ky._native).values() if isinstance(it, type)]
    for error in [caught.value, *(it("why") for it in kinds if issubclass(it, ky.Error))]:
        copy = pickle.loads(pickle.dumps(error))
        assert (type(copy), str(copy)) == (type(error), str(error))

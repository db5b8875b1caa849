import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kernelyard as ky

ROWS = np.arange(12, dtype=np.float32).reshape(4, 3)


def test_a_prepared_job_runs_again_with_new_scalars_and_shapes(rt):
    total = rt.tensor(ROWS)
    add = rt.prepare("add_scalar", a=total, b=1, out=total)
    assert_array_equal(total.numpy(), ROWS)
    add.submit()
    add.submit()
    add.set(b=np.float32(10)).submit()
    add.set(a=total[:1]).set(out=total[:1]).submit().wait()
    assert_array_equal(total.numpy(), ROWS + [[22], [12], [12], [12]])


def test_submit_all_keeps_the_order_and_counts_once_at_the_admission_limit():
    with ky.Runtime(devices="cpu", profile=None, admission_limit=1) as rt:
        rows, total = rt.tensor(ROWS), rt.zeros((1, 3))
        double, add = (rt.prepare("add", a=total, b=total, out=total) for _ in range(2))
        for row in range(4):
            add.set(b=rows[row : row + 1])
            first, second = ky.submit_all([double, add])
            assert second.id == first.id + 1
        assert_array_equal(total.numpy(), [[8, 4, 2, 1]] @ ROWS)
        assert ky.submit_all([]) == []


def test_submit_all_submits_nothing_if_one_job_is_wrong(cpu, rt):
    x, other = cpu.tensor(ROWS), rt.tensor(ROWS)
    good, bad = (cpu.prepare("add", a=x, b=x, out=x) for _ in range(2))
    with pytest.raises(ky.CallError, match="job 1 of the sequence: add: `b`"):
        ky.submit_all([good, bad.set(b=x[:2])])
    with pytest.raises(ky.CallError, match="job 1 .* another runtime"):
        ky.submit_all([good, rt.prepare("relu", x=other, out=other)])
    with pytest.raises(TypeError, match="prepared jobs, not Tensor"):
        ky.submit_all([good, x])
    assert_array_equal(x.numpy(), ROWS)


def test_a_wrong_argument_is_named_and_leaves_the_job_as_it_was(cpu):
    x = cpu.tensor(ROWS)
    with pytest.raises(ky.CallError, match="relu: the argument `out` is missing"):
        cpu.prepare("relu", x=x)
    job = cpu.prepare("add_scalar", a=x, b=1, out=x)
    for wrong in (ROWS, None):
        with pytest.raises(TypeError, match="add_scalar: `a` cannot be"):
            job.set(b=50, a=wrong)
    job.submit()
    assert_array_equal(x.numpy(), ROWS + 1)


def test_threads_set_and_submit_one_job_at_the_admission_limit():
    def count(_):
        for _ in range(500):
            job.set(b=1).submit()

    with ky.Runtime(devices="cpu", profile=None, admission_limit=1) as rt:
        total = rt.zeros(1, np.int32)
        job = rt.prepare("add_scalar", a=total, b=0, out=total)
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(count, range(4)))
        assert total.numpy() == [2000]


def test_a_prepared_job_keeps_its_runtime_running():
    rt = ky.Runtime(devices="cpu", profile=None)
    job = rt.prepare("relu", x=rt.tensor(ROWS), out=rt.zeros(ROWS.shape))
    del rt
    gc.collect()
    assert job.submit().selection().chosen.device == "cpu"

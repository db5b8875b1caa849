import logging
import time
import warnings
from pathlib import Path

import numpy as np
import pytest

import kernelyard as ky

FOLDER = Path(__file__).parents[2] / "tests/first-release"


@pytest.fixture
def trusting():
    """A runtime in which `right` serves any shape, though it stops at 5,000 columns."""
    shader = (FOLDER / "squares.wgsl").read_text()
    text = (FOLDER / "kernels.toml").read_text() + "any_shape = true"
    text = text.replace('"right"\nsource = "squares.wgsl"', '"right"\nsource = "short.wgsl"')
    sources = {
        "squares.wgsl": shader,
        "short.wgsl": shader.replace("< sizes.cols", "< min(sizes.cols, 5000u)"),
    }
    with ky.Runtime(devices=["gpu"], profile=None, budget=1) as rt:
        rt.register(text=text, sources=sources)
        assert rt.tune("squares", rows=512, cols=64).chosen.kernel == "right"
        yield rt


def serve(rt, jobs, is_done):
    """Adds jobs that are too wide for `right`, each with its output."""
    x, started = rt.tensor(np.ones((8, 6000), np.float32)), time.monotonic()
    while not is_done():
        assert time.monotonic() - started < 120
        out = rt.zeros(8)
        jobs.append((rt.submit("squares", x=x, out=out), out))
        jobs[-1][0].wait()


def test_a_caller_is_warned_and_can_find_each_wrong_result(trusting, caplog):
    jobs = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        serve(trusting, jobs, lambda: caught)
    [warning], [quarantine] = caught, trusting.quarantines()
    assert warning.category is ky.QuarantineWarning and warning.filename == __file__
    assert quarantine.candidate.startswith("squares/right") and "`out`[0]" in quarantine.evidence

    wrong = [job.id for job, out in jobs if out.numpy()[0] != 6000]
    assert wrong and wrong == [job.id for job, _ in jobs if job.is_suspect()]
    assert wrong == [job.id for job, _ in jobs if any(job.id in ids for ids in quarantine.job_ids)]
    [record] = [record for record in caplog.records if record.levelno == logging.ERROR]
    assert record.name == "kernelyard" and f"served {quarantine.jobs} jobs" in record.message
    assert quarantine.jobs == sum(map(len, quarantine.job_ids))


def test_a_filter_makes_an_exception_of_the_warning(trusting):
    with warnings.catch_warnings(), pytest.raises(ky.QuarantineWarning, match="squares/right"):
        warnings.simplefilter("error", ky.QuarantineWarning)
        serve(trusting, [], lambda: False)


def test_a_warning_of_the_runtime_goes_through_logging(tmp_path, caplog):
    path = tmp_path / "100%s.json"
    path.write_text("{")
    with ky.Runtime(devices=["cpu"], profile=path):
        [record] = caplog.records
    assert record.levelno == logging.WARNING and str(path) in record.message

"""Priorities and constraints."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kernelyard as ky

SAXPY = Path(__file__).parents[2] / "tests/saxpy"
ROUGH = """
    [[kernel]]
    name = "rough"
    source = "plain.wgsl"
    workgroups = ["ceil_div(n, 64) + SPARE"]
    tune = { SPARE = [0, 1] }
    precision = "f16"
    tags = ["ours"]
    scratch = [{ name = "room", type = "u32", shape = [100] }]
"""
X = np.arange(100, dtype=np.float32)


def start(**settings):
    """A runtime where saxpy has the reference `plain`, which serves unless it is ruled out."""
    rt = ky.Runtime(devices="gpu", profile=None, mode="frozen", **settings)
    text, shader = (SAXPY / "kernels.toml").read_text(), (SAXPY / "plain.wgsl").read_text()
    rt.register(text=text + ROUGH, sources={"plain.wgsl": shader})
    return rt


@pytest.fixture(scope="module")
def gpu():
    with start() as rt:
        yield rt


def served_by(rt, submitter):
    x, y = rt.tensor(X), rt.tensor(X)
    jobs = [
        submitter.submit("saxpy", x=x, y=y, a=1),
        submitter.prepare("saxpy", x=x, y=y, a=1).set(a=2).submit(),
    ]
    assert_array_equal(y.numpy(), 4 * X)
    selections = [job.selection() for job in jobs] + [submitter.explain("saxpy", n=len(X))]
    [chosen] = {str(selection.chosen) for selection in selections}
    return chosen


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "plain"),
        ({"tags": "ours"}, "rough SPARE=0"),
        ({"kernels": ["rough"], "max_scratch_bytes": 400}, "rough SPARE=0"),
        ({"kernel": "rough", "params": {"SPARE": np.int64(1)}}, "rough SPARE=1"),
        ({"kernel": "rough", "operation": "saxpy", "shape": {"n": 100}}, "rough SPARE=0"),
        ({"kernel": "rough", "operation": "saxpy", "shape": {"n": 101}}, "plain"),
    ],
)
def test_constraints_decide_what_serves(gpu, fields, expected):
    assert served_by(gpu, gpu.with_options(constraints=ky.Constraints(**fields))) == expected
    assert served_by(gpu, gpu) == "plain"


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"devices": "cpu"}, "the devices allowed are `cpu`"),
        ({"tags": ["ours", "theirs"]}, "lacks the tag `theirs`"),
        ({"kernels": "rough", "precision": np.float32}, "at least f32 is required"),
        ({"kernels": "rough", "max_scratch_bytes": 399}, "399 are allowed"),
    ],
)
def test_a_job_that_nothing_may_serve_is_refused_with_the_reason(gpu, fields, reason):
    limited = gpu.with_options(constraints=ky.Constraints(**fields)).with_options(priority="low")
    with pytest.raises(ky.Error, match=reason):
        limited.call("saxpy", x=X, y=gpu.tensor(X), a=1)


def test_a_runtimes_constraints_apply_to_every_job():
    pin = ky.Constraints(operation="saxpy", kernel="rough", params={"SPARE": 1})
    with start(constraints=pickle.loads(pickle.dumps(pin))) as rt:
        assert served_by(rt, rt) == "rough SPARE=1"
    with start(constraints=[ky.Constraints(tags="ours"), ky.Constraints(precision="f32")]) as rt:
        with pytest.raises(ky.Error, match="at least f32 is required"):
            served_by(rt, rt.with_options(constraints=ky.Constraints()))


def test_tune_searches_within_the_constraints(cpu):
    limited = cpu.with_options(constraints=ky.Constraints(kernels="simd"))
    selection = limited.tune("softmax", rows=3, cols=50)
    timed = [each for each in (selection.chosen, *selection.alternatives) if each.samples]
    assert {each.kernel for each in timed} == {"simd"}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"devices": 0}, "`devices` cannot be 0"),
        ({"precision": "wide"}, "`precision` cannot be 'wide'"),
        ({"precision": np.int16}, "`precision`: .* int16"),
        ({"max_scratch_bytes": -1}, "`max_scratch_bytes` cannot be -1"),
        ({"kernel": "k", "params": {"A": []}}, "`params` .* `A`"),
        ({"params": {"A": 1}}, "`params` needs a `kernel`"),
        ({"shape": {"n": 1}}, "`shape` needs an `operation`"),
    ],
)
def test_a_wrong_constraint_is_named(fields, message):
    with pytest.raises(ky.ConfigError, match=message):
        ky.Constraints(**fields)


def test_a_wrong_option_is_named(cpu):
    with pytest.raises(ky.ConfigError, match="`priority` cannot be 'urgent': .*`critical`"):
        cpu.with_options(priority="urgent")
    with pytest.raises(ky.ConfigError, match="`constraints` cannot be"):
        cpu.with_options(constraints={"devices": "cpu"})


def test_an_operation_may_have_arguments_with_the_options_names(cpu):
    cpu.register(
        text="""
        [operation]
        name = "rank"
        args = [
          { name = "constraints", access = "read", type = "f32", shape = ["n"] },
          { name = "out", access = "write", type = "f32", shape = ["n"] },
          { name = "priority", type = "f32" },
        ]
        [elementwise]
        out = "constraints * priority"
        """
    )
    out = cpu.with_options(priority="high").call("rank", constraints=X, priority=3)
    assert_array_equal(out.numpy(), 3 * X)


@pytest.mark.parametrize(("lower", "higher"), [("low", None), (None, "high"), ("high", "critical")])
def test_a_job_of_higher_priority_passes_those_that_are_queued(lower, higher):
    with ky.Runtime(devices="cpu", threads=1, profile=None, mode="frozen") as rt:
        x = rt.tensor(np.ones((1024, 1024), np.float32))

        def prepare(priority):
            return rt.with_options(priority=priority).prepare(
                "matmul", a=x, b=x, c=rt.zeros(x.shape)
            )

        *queued, urgent = ky.submit_all([*(prepare(lower) for _ in range(50)), prepare(higher)])
        urgent.wait()
        # Only a job that has not reached its device can be cancelled.
        assert [job.cancel() for job in reversed(queued)][0]

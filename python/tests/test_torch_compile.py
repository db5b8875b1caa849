"""`torch.compile(model, backend="kernelyard")`. test_torch_mappings.py has each operation."""

import copy
import gc
import math
import re
import threading
import tomllib
import weakref
from pathlib import Path

import compiling
import pytest
import torch
import torch.nn.functional as F
from compiling import (
    PIN,
    Encoder,
    assert_ours,
    calls_served,
    compile,
    latest,
    on_the_cpu,
    rejection,
    serve_until,
    tokens,
    tuned,
)
from torch import nn
from torch.testing import assert_close

import kernelyard as ky
from kernelyard import _background
from kernelyard.torch import _layers, _mappings
from kernelyard.torch._part import Part

# The fixtures that the two files share.
device, rt = compiling.device, compiling.rt

aten = torch.ops.aten
ATTENTIONS = [it for it in _mappings.JOBS if "scaled_dot_product" in str(it)]


def test_torch_serves_first_and_kernelyard_takes_over_while_calls_flow(rt, device):
    model, batch = Encoder(), tokens(3, 11)
    compiled, expected = compile(model, rt), model(*batch)
    assert torch.equal(compiled(*batch), expected) and calls_served(rt) == 0
    serve_until(lambda: calls_served(rt), lambda: assert_close(compiled(*batch), expected))

    report = latest()
    assert (report.chosen, report.selection.chosen.standing) == ("kernelyard", "proven")
    assert report.parts == 1 and report.share > 0.99
    kept = assert_ours(rt, compiled, model, *batch)
    assert_ours(rt, compiled, model, *tokens(3, 11, padding=4))
    assert_close(kept, expected)

    if device == "cpu":
        with pytest.raises(IndexError):
            compiled(batch[0] + 53, batch[1])
    rt.close()
    assert torch.equal(compiled(*batch), expected)


def test_tuning_does_not_wait_for_another_trial_in_the_background(rt):
    held = threading.Event()
    _background.run(held.wait)
    try:
        compiled, x = compile(nn.Linear(5, 3), rt), torch.randn(2, 5)
        compiled(x)
        with ky.torch.tuning(8):
            compiled(x)
        assert latest().chosen == "kernelyard"
    finally:
        held.set()


def test_a_slower_graph_never_serves_unless_it_is_pinned(monkeypatch, device):
    run = Part.run
    monkeypatch.setattr(Part, "run", lambda *args: [run(*args) for _ in range(300)][-1])
    with ky.Runtime(devices=[device], profile=None) as rt:
        tuned(nn.Linear(5, 3), rt, torch.randn(2, 5))
        assert latest().selection.alternatives[0].samples > 0
        assert (latest().chosen, calls_served(rt)) == ("torch", 0)


@on_the_cpu
def test_on_the_cpu_no_call_runs_beside_a_trial():
    running, overlaps, trials = set(), [], []

    @torch.library.custom_op("kernelyard_tests::watched", mutates_args=())
    def watched(x: torch.Tensor) -> torch.Tensor:
        thread = threading.current_thread().name
        running.add(thread)
        result = sum(x.sin() for _ in range(300))
        overlaps.append(len(running) > 1)
        trials.append(thread == "kernelyard-trial")
        running.discard(thread)
        return result

    watched.register_fake(torch.empty_like)
    with ky.Runtime(devices=["cpu"], profile=None, constraints=PIN, budget=1.0, max_trial=60) as rt:
        compiled, x = compile(lambda x: watched(x.tanh()).exp(), rt), torch.randn(99) / 300
        serve_until(lambda: calls_served(rt), lambda: compiled(x))
    assert any(trials) and not any(overlaps)


def without_mask(out, q, k, v, *_, **__):
    return out.call("attention", q=q, k=k, v=v)


def without_bias(out, x, shape, weight, bias, eps):
    return _layers.norm("layer_norm")(out, x, shape, weight, None, eps)


def first_rows_only(out, table, rows, *_):
    return out.call("gather", table=table, indices=out.formula("i % 32", torch.int64, i=rows))


@pytest.mark.parametrize(
    ("operations", "mapping", "dtype", "dynamic"),
    [
        (ATTENTIONS, without_mask, torch.float32, False),
        (ATTENTIONS, without_mask, torch.bfloat16, True),
        ([aten.gelu], _layers.built_in("gelu"), torch.float32, False),
        ([aten.native_layer_norm], without_bias, torch.float32, False),
        ([aten.embedding], first_rows_only, torch.float32, False),
    ],
    ids=["no mask", "no mask in bf16", "tanh for erf", "no bias", "small ids only"],
)
def test_no_caller_sees_a_wrong_mapping_that_the_first_calls_would_hide(
    rt, monkeypatch, operations, mapping, dtype, dynamic
):
    for operation in operations:
        monkeypatch.setitem(_mappings.JOBS, operation, mapping)
    model, (ids, mask) = Encoder().to(dtype), tokens(3, 11)
    compiled = compile(model, rt, dynamic=dynamic)

    def check(*batch):
        assert torch.equal(compiled(*batch), model(*batch))

    serve_until(lambda: ky.torch.explain() and rejection(), lambda: check(ids % 32, mask))
    assert any(str(it) in rejection() for it in [*operations, "result0"])
    model.norm.bias.fill_(0.5)
    for _ in range(20):
        check(*tokens(3, 11, padding=5))
    assert calls_served(rt) == 0


def test_a_step_is_wrong_even_where_the_output_hides_it(rt, monkeypatch):
    monkeypatch.setitem(_mappings.JOBS, aten.sin, _layers.formula("sin(a) * 1.05"))
    x = torch.randn(9, 13).bfloat16()
    tuned(lambda x: x + x.sin() / 1000, rt, x)
    assert "`sin` (aten.sin.default), on the model's own operands" in rejection()


def test_steps_that_are_put_together_wrongly_fail_on_varied_masks(rt, monkeypatch):
    def unmasked(self, recordings, weights, sizes, inputs, *rest):
        inputs = [torch.ones_like(it) if it is padding(inputs) else it for it in inputs]
        return run(self, recordings, weights, sizes, inputs, *rest)

    def padding(inputs):
        return next(it for it in inputs if it.dim() == 2 and it.max() <= 1)

    run = Part.run
    monkeypatch.setattr(Part, "run", unmasked)
    tuned(Encoder(), rt, *tokens(3, 11))
    assert "`result0`" in rejection() and calls_served(rt) == 0


def test_an_audit_bars_a_step_that_goes_wrong_at_every_size(rt, monkeypatch):
    factor = ["1.0"]
    mapping = lambda out, a: out.formula(f"sin(a) * {factor[0]}", a=a)  # noqa: E731
    monkeypatch.setitem(_mappings.JOBS, aten.sin, mapping)
    compiled = tuned(lambda x: x.sin() + 1, rt, torch.randn(9, 13), dynamic=True)
    assert latest().chosen == "kernelyard"
    factor[0] = "1.5"
    with pytest.warns(ky.QuarantineWarning):
        lengths = iter(range(14, 1 << 30))
        serve_until(rt.quarantines, lambda: compiled(torch.randn(9, 14 + next(lengths) // 50)))
        serve_until(lambda: latest().selection, lambda: compiled(torch.randn(9, 13)))
        rt.close()
    assert "aten.sin" in rt.quarantines()[0].evidence


def test_one_proof_and_one_recording_serve_lengths_that_never_repeat(rt, monkeypatch, device):
    model, batch = Encoder(), tokens(3, 11)
    compiled = tuned(model, rt, *batch, dynamic=True)
    monkeypatch.delattr(Part, "_record")
    for length in range(12, 90):
        batch = tokens(2 + length % 5, length, padding=length % 7)
        # On a card, sizes of another kind have a first run of their own.
        if device == "cuda":
            compiled(*batch)
            assert _background.wait(60)
        assert_ours(rt, compiled, model, *batch, rtol=1e-4, atol=1e-4)


def test_weights_are_shared_and_may_change_or_be_replaced(rt):
    model, batch = Encoder(), tokens(2, 7, padding=1)
    compiled = tuned(model, rt, *batch)
    model.load_state_dict(Encoder().state_dict())
    model.up.weight.data.mul_(-2)
    assert_ours(rt, compiled, model, *batch)

    old = weakref.ref(model.up.weight.untyped_storage())
    for replace in (
        lambda: setattr(model.up.weight, "data", torch.randn(37, 24)),
        lambda: setattr(model.down, "bias", nn.Parameter(torch.randn(24))),
        model.share_memory,
    ):
        replace()
        before, expected = calls_served(rt), model(*batch)
        serve_until(
            lambda: calls_served(rt) > before,  # noqa: B023
            lambda: assert_close(compiled(*batch), expected, rtol=1e-4, atol=1e-4),  # noqa: B023
        )
    serve_until(lambda: old() is None, gc.collect)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.key = nn.Linear(6, 6)
        self.register_buffer("cache", torch.zeros(1, 1, 9, 6))
        self.register_buffer("length", torch.zeros(1, dtype=torch.int64))

    def forward(self, x, total):
        self.cache.index_copy_(2, self.length, self.key(x))
        is_seen = torch.arange(9, device=x.device)[None] <= self.length
        self.length += 1
        total[:, 1:] += F.scaled_dot_product_attention(x, self.cache, self.cache, is_seen)[0, 0]
        return total, total[0], self.cache[0, 0, 1:3], x * 2


def test_a_cache_is_updated_once_a_call_and_outputs_alias_what_they_do_in_eager(rt, device):
    model = Decoder()
    eager, compiled = copy.deepcopy(model), compile(model, rt)
    totals = torch.zeros(2, 7), torch.zeros(2, 7)
    for step in range(9):
        x, before = torch.randn(1, 1, 1, 6), calls_served(rt)
        with ky.torch.tuning(None if step == 2 else 0):
            got = compiled(x, totals[0])
        assert (calls_served(rt) > before) == (step >= 2), latest()
        assert_close(got, eager(x, totals[1]))
        assert_close(model.state_dict(), eager.state_dict())
        assert got[0] is totals[0] and got[1].data_ptr() == totals[0].data_ptr()
        assert got[2].data_ptr() == model.cache[0, 0, 1].data_ptr()
    if device == "cpu":
        with pytest.raises(IndexError):
            compiled(x, totals[0])
    assert model.length == 9


def test_a_written_input_that_overlaps_another_is_left_to_torch(rt):
    def shift(a, b):
        a.mul_(2)
        return a.sin() + b

    compiled = tuned(shift, rt, torch.randn(6), torch.randn(6))
    assert latest().chosen == "kernelyard", latest()
    ours, theirs = torch.arange(9.0), torch.arange(9.0)
    assert_close(compiled(ours[:6], ours[3:]), shift(theirs[:6], theirs[3:]))
    assert torch.equal(ours, theirs)


def test_results_are_new_memory_unless_they_are_views_in_eager(rt):
    def copies(x):
        y = x.exp()
        return x.clone(), y, y.clone(), y.t(), x.new_zeros(3), x.new_zeros(3)

    x = torch.randn(3, 4)
    got = assert_ours(rt, tuned(copies, rt, x), copies, x)
    assert len({it.data_ptr() for it in (x, *got)}) == 6
    assert got[3].data_ptr() == got[1].data_ptr()


def test_autocast_and_inference_mode_give_what_they_do_in_eager(rt, device):
    model, batch = Encoder(), tokens(3, 11, padding=2)
    with torch.inference_mode(), torch.autocast(device, torch.bfloat16):
        compiled = tuned(model, rt, *batch)
        assert_ours(rt, compiled, model, *batch, rtol=0.03, atol=0.03)
    assert torch.equal(compiled(*batch), model(*batch))


def test_channels_last_stays_so(rt):
    model = nn.Sequential(nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5), nn.ReLU()).eval()
    model[1].running_mean.normal_()
    x = torch.randn(2, 3, 7, 6).to(memory_format=torch.channels_last)
    assert assert_ours(rt, tuned(model, rt, x), model, x).stride() == model(x).stride()


@torch.library.custom_op("kernelyard_tests::mirror", mutates_args=())
def mirror(x: torch.Tensor) -> torch.Tensor:
    return x.flip(0)


mirror.register_fake(torch.empty_like)


def test_what_has_no_mapping_stays_in_torch_between_parts(rt):
    def mixed(x, w):
        ordered = (x @ w).sort(-1).values
        return mirror(ordered.tanh() @ w.t()).relu() + x.double().cos().float()

    x, w = torch.randn(5, 7), torch.randn(7, 9)
    assert_ours(rt, tuned(mixed, rt, x, w), mixed, x, w, rtol=1e-4, atol=1e-4)
    report = latest()
    left = {it.operation: it.why for it in report.left}
    assert (
        left["aten.sort.default"] == left["kernelyard_tests.mirror.default"] == "it has no mapping"
    )
    assert "aten.cos.default" in left and report.parts == 3
    assert "aten.sort.default" in repr(ky.torch.explain()) and 0.8 < report.share < 1


def test_gradients_and_random_numbers_are_left_to_torch_with_one_message_each(rt, caplog):
    ky.torch._backend._said.clear()
    model = nn.Linear(4, 3)
    with torch.enable_grad():
        for rows in (2, 5):
            compile(model, rt)(torch.ones(rows, 4)).sum().backward()
    assert_close(model.bias.grad, torch.full([3], 7.0))
    assert "gradients" in latest().why

    def noisy(x):
        return F.dropout(x.exp(), 0.5)

    results = []
    for function in (compile(noisy, rt), noisy):
        torch.manual_seed(1)
        with ky.torch.tuning():
            results.append([function(torch.ones(40)) for _ in range(3)])
    assert_close(*results)
    assert "random" in latest().why
    said = [it.message for it in caplog.records if it.name == "kernelyard"]
    assert [sum(word in it for it in said) for word in ("gradients", "random")] == [1, 1]


def test_a_mistaken_option_is_named():
    x = torch.randn(3)
    for options, words in [({"device": "cpu"}, "no option `device`"), ({"runtime": 3}, "not int")]:
        with pytest.raises(Exception, match=words):
            torch.compile(math_of, backend=ky.torch.backend, options=options)(x)


def math_of(x):
    return x.sin() * math.pi


PROGRAM = """
    import sys
    import kernelyard as ky
    assert "torch" not in sys.modules
    import torch

    pin = ky.Constraints(operation="torch_graph", kernel="kernelyard")
    rt = ky.Runtime(devices=["cpu"], profile="profile.db", constraints=pin, mode=MODE)
    model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.GELU()).requires_grad_(False)
    compiled = torch.compile(model, backend="kernelyard", options={"runtime": rt})
    x = torch.randn(3, 5)
    compiled(x)
"""


@pytest.fixture
def installed(python, tmp_path):
    """Runs programs that find the package's entry point, as they would after `pip install`."""
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    info = tmp_path / "kernelyard-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: kernelyard\nVersion: 0\n")
    [(group, points)] = project["entry-points"].items()
    (info / "entry_points.txt").write_text(f"[{group}]\nkernelyard = {points['kernelyard']}\n")
    return python


@on_the_cpu
def test_the_manuals_examples_run(installed):
    manual = (Path(__file__).parents[2] / "docs/torch.md").read_text()
    ended = installed(*re.findall(r"```python\n(.*?)```", manual, re.DOTALL))
    assert ended.returncode == 0, ended.stderr
    assert "kernelyard takes 100.0% of its arithmetic" in ended.stdout


@on_the_cpu
def test_the_entry_point_is_enough_and_the_next_process_needs_no_proof(installed):
    ended = installed("MODE = 'learn'", PROGRAM, "with ky.torch.tuning(): compiled(x)")
    assert ended.returncode == 0, ended.stderr
    # A frozen runtime makes no proof.
    wait = """
        while not any(it.candidate.endswith("/kernelyard") for it in rt.statistics().choices):
            torch.testing.assert_close(compiled(x), model(x))
    """
    ended = installed("MODE = 'frozen'", PROGRAM, wait)
    assert ended.returncode == 0, ended.stderr

"""A candidate that starts behind torch learns before it serves."""

import time

import compiling
import pytest
import torch
from compiling import calls_served, compile, latest, serve_until

import kernelyard as ky
from kernelyard._explanation import read_explanation
from kernelyard.torch import _backend, _practice
from kernelyard.torch._program import Program

device = compiling.device


def chain(x, y):
    return ((x * y).tanh() + y).sigmoid() * x


@pytest.fixture
def rounds(monkeypatch):
    """How long each run took that stood for other calls. No candidate is fast enough to stop."""
    monkeypatch.setattr(_practice, "PRACTICE_DEVICES", {"cpu", "cuda"})
    monkeypatch.setattr(_practice, "GOAL", 0)
    times, run = [], Program.run

    def noting(self, weights, args, calls, serves=False):
        started = time.monotonic()
        result = run(self, weights, args, calls, serves)
        times.extend([time.monotonic() - started] if calls and not serves else [])
        return result

    monkeypatch.setattr(Program, "run", noting)
    return times


def kernels_tried():
    [(weights, _)] = list(_backend._graphs.values())[-1]._weights.values()
    graphs = [it.graph for it in weights.recordings.values()]
    steps = [it for each in graphs for it in read_explanation(each.explain())]
    candidates = (
        it for step in steps for it in [step.selection.chosen, *step.selection.alternatives]
    )
    return sum(it.samples > 0 for it in candidates) - len(steps)


def test_its_kernels_are_tried_while_torch_still_serves(device, rounds, monkeypatch):
    monkeypatch.setattr(_practice, "MAX_ROUNDS", 10**9)
    x, y = torch.randn(2, 301, 257)
    with ky.Runtime(devices=[device], profile=None, budget=0.5) as rt:
        compiled = compile(chain, rt)
        serve_until(lambda: rounds and kernels_tried() > 0, lambda: compiled(x, y))
        assert calls_served(rt) == 0
        assert torch.equal(compiled(x, y), chain(x, y))


def test_it_takes_the_budgets_share_and_ends(device, rounds, monkeypatch):
    monkeypatch.setattr(_practice, "MAX_ROUNDS", 20)
    x, y = torch.randn(2, 31, 17)
    with ky.Runtime(devices=[device], profile=None, budget=0.1) as rt:
        compiled = compile(chain, rt)
        serve_until(lambda: rounds, lambda: compiled(x, y))
        started = time.monotonic()
        serve_until(lambda: len(rounds) == 19, lambda: compiled(x, y))
        assert sum(rounds[1:-1]) <= 0.1 * (time.monotonic() - started)

        def is_timed():
            selection = latest().selection
            both = [selection.chosen, *selection.alternatives]
            return any(it.kernel == "kernelyard" and it.samples for it in both)

        serve_until(is_timed, lambda: compiled(x, y))
        assert len(rounds) == 19

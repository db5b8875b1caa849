"""On CUDA, a call that keeps coming is one launch, and still behaves as in eager."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import compiling
import pytest
import torch
from compiling import serve_until, tuned
from torch import nn
from torch.testing import assert_close

import kernelyard as ky
from kernelyard._operation.problem import Problem
from kernelyard.torch import _backend, _replays

device, rt = compiling.device, compiling.rt

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="torch has no CUDA device"),
    pytest.mark.parametrize("device", ["cuda"], indirect=True),
]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.mix = nn.Embedding(53, 24), nn.Linear(24, 24)
        self.register_buffer("state", torch.zeros(5, 24))

    def forward(self, ids, x):
        hidden = self.mix(self.table(ids) + x).tanh()
        self.state.copy_(0.5 * self.state + hidden)
        return (self.mix(hidden) + self.state).t()


class Plain(Recurrent):
    def forward(self, ids, x):
        return self.mix(self.mix(self.table(ids) + x).tanh()).softmax(-1)


def arguments():
    return torch.randint(53, (5,)), torch.randn(5, 48)[:, ::2]


@pytest.fixture(autouse=True)
def often(monkeypatch):
    monkeypatch.setattr(_replays, "CAPTURE_SHARE", 1)


def all_replays():
    [(weights, _)] = list(_backend._graphs.values())[-1]._weights.values()
    return list(weights.recordings.values())


def captures():
    return [it for each in all_replays() for it in each._captured.values()]


def is_launched():
    return any(it.launches for it in captures())


def serve_and_compare(compiled, twin, calls):
    """The results are compared only at the end, so none may have been overwritten."""
    pairs, launched = [], 0
    for _ in range(calls):
        given = arguments()
        pairs.append((compiled(*given), twin(*given)))
        launched += is_launched()
    for got, expected in pairs:
        assert_close(got, expected, rtol=1e-4, atol=1e-4)
        assert got.stride() == expected.stride()
    assert launched > calls // 4


def test_inputs_state_and_weights_may_all_change_while_it_learns(rt):
    model = Recurrent()
    compiled = tuned(model, rt, *arguments())
    twin, trials = copy.deepcopy(model), rt.statistics().trials
    serve_and_compare(compiled, twin, 2000)
    assert rt.statistics().trials > trials
    for each in (model, twin):
        each.mix.weight.mul_(-0.7)
        each.state = torch.ones(5, 24)
    serve_and_compare(compiled, twin, 500)


def test_other_jobs_never_get_its_memory(rt):
    model = Plain()
    compiled, kept = tuned(model, rt, *arguments()), []
    for turn in range(600):
        given, filled = arguments(), torch.full((5, 24), float(turn))
        kept.append(torch.from_dlpack(rt.call("relu", x=filled)))
        assert_close(compiled(*given), model(*given), rtol=1e-4, atol=1e-5)
    assert captures() and all((it == turn).all() for turn, it in enumerate(kept))


def test_threads_and_streams_get_their_own_results(rt):
    model, start = Plain(), threading.Barrier(3)
    compiled = tuned(model, rt, *arguments())
    torch.cuda.synchronize()

    def serve(stream):
        with torch.no_grad(), torch.device("cuda"), torch.cuda.stream(stream):
            given = [arguments() for _ in range(500)]
            start.wait()
            results = [compiled(*it) for it in given]
            for each, got in zip(given, results, strict=True):
                assert_close(got, model(*each), rtol=1e-4, atol=1e-5)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(serve, [None, None, torch.cuda.Stream()]))
    assert captures()


def test_a_bad_index_gives_nan_and_raises_once_at_the_next_call(rt, monkeypatch):
    monkeypatch.setattr(_replays._Captured, "is_replay_due", lambda _: False)
    model, (ids, x) = Plain(), arguments()
    compiled = tuned(model, rt, ids, x)
    serve_until(is_launched, lambda: compiled(ids, x))
    monkeypatch.setattr(Problem, "_start_trial", lambda *_: None)
    assert compiled(torch.tensor([1, 2, 77, 3, 4]), x).isnan().all()
    with pytest.raises(ky.BadIndexError, match="77"):
        compiled(ids, x)
    assert_close(compiled(ids, x), model(ids, x), rtol=1e-4, atol=1e-5)


def test_it_is_dropped_once_another_kernel_serves_or_the_runtime_closes(rt):
    model, given = Plain(), arguments()
    compiled = tuned(model, rt, *given)
    serve_until(is_launched, lambda: compiled(*given))
    first = captures()[0].capture
    serve_until(lambda: not first.is_current(), lambda: compiled(*given))
    serve_until(is_launched, lambda: compiled(*given))
    compiled(*given)
    assert all(it.capture is not first for it in captures())
    latest = [it.capture for it in captures()]
    rt.close()
    assert not any(it.is_current() for it in latest)
    assert_close(compiled(*given), model(*given))


def test_an_input_that_is_updated_in_place_may_keep_its_address_and_change_its_strides(rt):
    def update(view, x):
        view.add_(x.tanh())
        return (view * x).softmax(-1)

    def call(function, memory, width):
        return function(memory.view(-1, width)[:5, :4], x)

    memory, twin, x = torch.zeros(200), torch.zeros(200), torch.randn(5, 4)
    compiled, launched = compiling.compile(update, rt), 0
    for width in (10, 20, 25, 40):
        with ky.torch.tuning():
            call(compiled, memory, width)
        twin.copy_(memory.zero_())
        for _ in range(40):
            assert_close(call(compiled, memory, width), call(update, twin, width))
            launched += is_launched()
        assert_close(memory, twin)
    assert launched


def test_a_call_that_cannot_be_captured_is_seldom_tried_again(rt, monkeypatch):
    model, given, tries = Plain(), arguments(), []
    compiled, capture = tuned(model, rt, *given), _replays.Replays._capture
    for replays in all_replays():
        replays._captured.clear()
    monkeypatch.setattr(torch.Tensor, "data_ptr", lambda _: 0)
    monkeypatch.setattr(Problem, "_start_trial", lambda *_: None)
    monkeypatch.setattr(_replays.Replays, "_capture", lambda *it: tries.append(1) or capture(*it))
    for _ in range(200):
        assert_close(compiled(*given), model(*given), rtol=1e-4, atol=1e-5)
    assert (len(tries), captures()) == (1, [])

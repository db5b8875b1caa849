"""What the tests of `torch.compile` share."""

import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import kernelyard as ky
import kernelyard.torch

PIN = ky.Constraints(operation="torch_graph", kernels=["kernelyard"])

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]

on_the_cpu = pytest.mark.parametrize("device", ["cpu"], indirect=True)


@pytest.fixture(autouse=True, params=DEVICES)
def device(request, monkeypatch):
    torch.manual_seed(5)
    torch.compiler.reset()
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with torch.no_grad(), torch.device(request.param):
        yield request.param


@pytest.fixture
def rt(device):
    """Pinned, so that no test depends on which is faster. Trials need not wait for a budget."""
    with ky.Runtime(devices=[device], profile=None, constraints=PIN, budget=1.0) as runtime:
        yield runtime


def compile(model, rt, **keywords):
    return torch.compile(model, backend=ky.torch.backend, options={"runtime": rt}, **keywords)


def tuned(model, rt, *args, **keywords):
    """Returns once the choice for these arguments is settled."""
    compiled = compile(model, rt, **keywords)
    with ky.torch.tuning():
        compiled(*args)
    return compiled


def latest():
    return ky.torch.explain()[-1]


def calls_served(rt):
    """How many results kernelyard's graphs have given."""
    # A GPU's call that was timed counts only once it has ended, and its graph has looked.
    if "cuda" in DEVICES:
        torch.cuda.synchronize()
        ky.torch.explain()
    counts = (it for it in rt.statistics().choices if it.candidate.startswith("torch_graph"))
    return sum(it.jobs for it in counts if it.candidate.endswith("/kernelyard"))


def assert_ours(rt, compiled, model, *args, **tolerances):
    before = calls_served(rt)
    result = compiled(*args)
    assert calls_served(rt) == before + 1, latest()
    assert_close(result, model(*args), **tolerances)
    return result


def serve_until(condition, call):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, latest()
        call()


def rejection():
    selection = latest().selection
    return (
        next((it.rejection for it in selection.alternatives if it.rejection), None)
        if selection
        else None
    )


class Encoder(nn.Module):
    """One layer of a transformer, with no size that is round."""

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(53, 24), nn.Embedding(90, 24)
        self.norm, self.qkv, self.up = nn.LayerNorm(24), nn.Linear(24, 72), nn.Linear(24, 37)
        self.down = nn.Linear(37, 24)

    def forward(self, ids, mask):
        batch, length = ids.shape
        x = self.words(ids) + self.places(torch.arange(length, device=ids.device))
        q, k, v = self.qkv(self.norm(x)).view(batch, length, 3, 3, 8).permute(2, 0, 3, 1, 4)
        seen = F.scaled_dot_product_attention(q, k, v, mask[:, None, None, :].bool())
        x = x + seen.transpose(1, 2).reshape(batch, length, 24)
        return x + self.down(F.gelu(self.up(x)))


def tokens(batch, length, padding=0):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[-1, length - padding :] = 0
    return torch.randint(53, (batch, length)), mask

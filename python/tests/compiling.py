"""What the tests of `torch.compile` share."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kernelyard as ky
import kernelyard.torch

PIN = ky.Constraints(operation="torch_graph", kernels=["kernelyard"])

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]

on_the_cpu = pytest.mark.parametrize("device", ["cpu"], indirect=True)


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

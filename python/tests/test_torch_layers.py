"""What `torch.compile` makes of a decoder's and an image model's layers, as for a card."""

import copy

import compiling
import pytest
import torch
import torch.nn.functional as F
from compiling import assert_ours, compile, latest, rejection, serve_until, tuned
from torch import nn
from torch.testing import assert_close

import kernelyard as ky
from kernelyard import _background
from kernelyard.torch import _idioms, _layers, _partition
from kernelyard.torch._lowering import Lowering
from kernelyard.torch._part import Part

# The fixtures that the two files share.
device, rt = compiling.device, compiling.rt


class RmsNorm(nn.Module):
    """As transformers spells it."""

    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(width))

    def forward(self, x):
        wide = x.float()
        wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-3)
        return self.weight * wide.to(x.dtype)


class Layer(nn.Module):
    """Six heads share two of keys and values, which are in a cache of seven rows."""

    def __init__(self):
        super().__init__()
        self.norm, self.q, self.kv = RmsNorm(48), nn.Linear(48, 48), nn.Linear(48, 32)
        for name in ("keys", "values"):
            self.register_buffer(name, torch.zeros(1, 2, 7, 8))
        self.register_buffer("length", torch.zeros((), dtype=torch.int64))

    def forward(self, x):
        normal, at = self.norm(x), torch.arange(1, device=x.device) + self.length
        self.length.add_(1)
        k, v = self.kv(normal).view(2, 1, 2, 1, 8)
        self.keys.index_copy_(2, at, torch.cat([-k[..., 4:], k[..., :4]], -1))
        self.values.index_copy_(2, at, v)
        caches = self.keys, self.values
        k, v = (it[:, :, None].expand(1, 2, 3, 7, 8).reshape(1, 6, 7, 8) for it in caches)
        is_seen = torch.arange(7, device=x.device)[None] <= at
        seen = F.scaled_dot_product_attention(self.q(normal).view(1, 6, 1, 8), k, v, is_seen)
        return x + seen.reshape(1, 48)


@pytest.fixture
def recorded(monkeypatch):
    """The operations of the jobs that are recorded. The CPU's graphs are made as a card's are."""
    monkeypatch.setattr(_partition, "IN_PLACE_DEVICES", {"cpu", "cuda"})
    monkeypatch.setattr(_layers, "NHWC_DEVICES", {"cpu", "cuda"})
    operations, call, record = [], Lowering.call, Part._record

    def noting(self, operation, /, **arguments):
        if self.runtime._handle.is_recording():
            operations.append(operation)
        return call(self, operation, **arguments)

    monkeypatch.setattr(Lowering, "call", noting)
    monkeypatch.setattr(Part, "_record", lambda *args: operations.clear() or record(*args))
    return operations


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_decoder_updates_its_caches_in_place_and_keeps_its_norms_whole(rt, recorded, dtype):
    model = nn.Sequential(Layer(), Layer()).to(dtype)
    eager, compiled = copy.deepcopy(model), compile(model, rt)
    tolerance = dict.fromkeys(["rtol", "atol"], 1e-4 if dtype == torch.float32 else 0.06)
    for step in range(7):
        x = torch.randn(1, 48).to(dtype)
        # Trials of the last step have no room for a second.
        with ky.torch.tuning(None if step in (1, 6) else 0):
            assert_close(compiled(x), eager(x), **tolerance)
        assert_close(model.state_dict(), eager.state_dict(), **tolerance)
    report = latest()
    assert (report.chosen, report.parts, report.left) == ("kernelyard", 1, ())
    assert [recorded.count(it) for it in ("rms_norm", "copy")] == [2, 0]
    assert _background.wait(60)
    with pytest.raises(ky.CallError, match="an index must be"):
        serve_until(lambda: not compiled(x).isnan().all(), lambda: None)
    assert not rt.quarantines()


def assert_updates_as_eager(rt, function, ours):
    theirs = copy.deepcopy(ours)
    compiled = tuned(function, rt, *copy.deepcopy(ours))
    for _ in range(3):
        assert_close([compiled(*ours), ours], [function(*theirs), theirs])
    assert (latest().chosen, latest().left) == ("kernelyard", ())


def test_updates_in_place_see_the_old_values_of_each_other(rt, recorded):
    def swap(a, b, rows, at):
        kept, old = a.clone(), rows.clone()
        a.copy_(b * 1)
        b.copy_(kept)
        rows.index_copy_(0, at, a[None].exp())
        return old.sin(), rows * 2

    ours = [torch.randn(5), torch.randn(5), torch.randn(3, 5), torch.ones(1, dtype=torch.int64)]
    assert_updates_as_eager(rt, swap, ours)


def test_a_counter_is_not_updated_in_place_while_its_old_value_is_needed(rt, recorded):
    def count(x, first, second):
        before, view = first * 3, second.clone()
        first.add_(2)
        second.sub_(1)
        return x * before + x * view * second

    ours = [torch.randn(3), torch.tensor([4, 5, 6]), torch.tensor([7, -8, 9])]
    assert_updates_as_eager(rt, count, ours)


def test_an_idiom_reads_an_input_before_that_is_updated_in_place(rt, recorded):
    def rotate(a, b):
        negative = -a
        product = negative * b
        a.add_(0.01)
        return product, torch.cat([negative, b], -1)

    b = torch.randn(2, 64).bfloat16()
    compiled = tuned(rotate, rt, torch.randn(2, 64).bfloat16(), b)
    assert not compiled(torch.zeros_like(b), b)[1][:, :64].any()
    assert latest().chosen == "kernelyard"


@pytest.mark.parametrize(
    "then",
    [lambda x: x.argmax(-1), lambda x: torch.where(x > 0, 1.0, 2.0), lambda x: x.kthvalue(1, 0)[0]],
)
def test_a_bad_index_that_no_nan_would_show_fails_its_own_call(rt, device, then):
    table, ids = nn.Embedding(11, 6), torch.tensor([3, 10, 0])
    compiled = tuned(lambda ids: then(table(ids).sin()), rt, ids)
    assert_ours(rt, compiled, lambda ids: then(table(ids).sin()), ids)
    assert _background.wait(60)
    with pytest.raises(IndexError if device == "cpu" else ky.BadIndexError):
        compiled(torch.tensor([3, 11, 0]))


def test_what_torch_would_make_alike_at_every_call_is_made_once_but_never_returned(rt):
    def pick(x):
        rows = torch.arange(3, device=x.device)[:, None] + 0
        columns = torch.arange(2, device=x.device) * 2
        return x.exp()[rows, columns].sin(), (columns + 1)[None]

    x = torch.randn(3, 4)
    compiled = tuned(pick, rt, x)
    for _ in range(3):
        assert_ours(rt, compiled, pick, torch.randn(3, 4))[1].zero_()


def test_as_strided_stays_in_torch_unless_it_moves_nothing(rt):
    def strided(x):
        y = x.exp()
        return y.as_strided((2, 1, 3), (3, 9, 1)) * 2, y.as_strided((2, 1, 3), (1, 9, 2)) * 2

    x = torch.randn(2, 1, 3)
    assert_ours(rt, tuned(strided, rt, x), strided, x)
    assert [(it.operation, it.count) for it in latest().left] == [("aten.as_strided.default", 1)]


@pytest.mark.parametrize("shape", [(7, 5), (2, 5, 3, 9)])
def test_a_batch_norm_in_bf16_is_as_near_to_f64_as_its_type_allows(rt, shape):
    norm = (nn.BatchNorm1d if len(shape) == 2 else nn.BatchNorm2d)(5).eval()
    for values in (norm.weight, norm.bias, norm.running_mean):
        values.normal_(3, 4)
    norm.running_var.uniform_(0.1, 2)
    norm, x = norm.bfloat16(), (3 + 4 * torch.randn(shape)).bfloat16()
    exact = copy.deepcopy(norm).double()
    compiled = tuned(norm, rt, x)
    assert_ours(rt, compiled, lambda x: exact(x.double()).bfloat16(), x, rtol=8e-3, atol=1e-4)


def test_an_idiom_is_held_to_the_nodes_that_spell_it(rt, monkeypatch):
    norm = _idioms._rms_norm
    monkeypatch.setattr(_idioms, "_rms_norm", lambda out, x, weight, _: norm(out, x, weight, 0.0))
    tuned(RmsNorm(13).bfloat16(), rt, torch.randn(3, 13).bfloat16() * 9)
    assert "on generated operands" in rejection()


def test_a_norm_whose_weight_is_a_number_is_no_idiom(rt):
    def norm(x):
        return torch.mul(2.0, x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))

    x = torch.randn(3, 13)
    assert_close(tuned(norm, rt, x)(x), norm(x))


def test_images_with_their_channels_last_are_never_transposed(rt, recorded):
    model = nn.Sequential(
        *(nn.Conv2d(3, 6, (3, 2), (1, 2), 1), nn.BatchNorm2d(6), nn.SiLU()),
        *(
            nn.MaxPool2d((3, 2), (2, 3), (1, 0), (1, 2), ceil_mode=True),
            nn.Conv2d(6, 4, 1, groups=2),
        ),
    )
    model[1].running_mean.normal_()
    layout = torch.channels_last
    model, x = model.eval().to(memory_format=layout), torch.randn(2, 3, 10, 17)
    x = x.to(memory_format=layout)
    got = assert_ours(rt, tuned(model, rt, x), model, x, rtol=1e-4, atol=1e-4)
    assert got.stride() == model(x).stride()
    assert recorded.count("conv2d_nhwc") == 2 and "copy" not in recorded

    def pool(x):
        return x.mean((-1, 2))

    assert_ours(rt, tuned(pool, rt, x), pool, x)
    assert recorded == ["avg_pool2d"]

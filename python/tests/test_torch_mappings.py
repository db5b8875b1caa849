"""Each line of the table of mappings, against eager torch."""

import pytest
import torch
import torch.nn.functional as F
from compiling import DEVICES, PIN, calls_served, latest, tuned

import kernelyard as ky


@pytest.fixture(params=DEVICES)
def rt(request, monkeypatch):
    torch.manual_seed(3)
    torch.compiler.reset()
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    runtime = ky.Runtime(devices=[request.param], profile=None, constraints=PIN)
    with runtime, torch.no_grad(), torch.device(request.param):
        yield runtime


def arithmetic(x, y, n):
    positive = x.abs() + 0.5
    return (
        *(x + y, torch.add(x, y, alpha=3), 2 - x, x - 1.5, x * y, x / positive, n / 4, n * 3 + x),
        *(x**2, x**3, positive**0.5, positive**-0.5, positive**y, 2**x, -x, 1 / positive),
        *(positive.sqrt(), positive.rsqrt(), x.exp(), x.expm1(), positive.log(), positive.log1p()),
        *(x.sin(), x.cos(), x.erf(), x.floor(), x.ceil(), x.maximum(y), x.minimum(y)),
        *(x.clamp(-0.3, 0.8), x.clamp(min=0.1), x.clamp_max(0.2), F.relu6(9 * x), x.relu()),
        *(x.sigmoid(), x.tanh(), F.silu(x), F.gelu(x), F.gelu(x, approximate="tanh")),
        *(F.leaky_relu(x, 0.2), F.elu(x), F.hardswish(x), F.softplus(x), x.addcmul(y, x)),
        *(x > y, x <= 0.1, (x < y) & (n != 2), ~(x >= y) | (n == 1), x.logical_or(n), x.isnan()),
        *(torch.where(x > 0, y, 2.0), x.masked_fill(n > 1, -7), (5 * x).int(), x.bool()),
        *(x.bfloat16() > 0.1, ~(4 * x).long()),
    )


def layouts(x, y, n):
    changed, rows = x.clone(), n[0, :2] + torch.arange(2, device=n.device) * 4
    changed[:, 1:3] = y[1:3]
    changed[..., -1] = 4
    return (
        *(x.transpose(0, 2).contiguous(), x.permute(1, 2, 0) * 2, x[:, -3:, 1::2] + 1, x[-1] + y),
        *(x[:, -99:2] * 2, y.t().reshape(-1) * 2, y[None].expand(2, -1, -1).clone(), changed),
        *(torch.cat([x, x[:, :2] * 2, y[None].expand(len(x), -1, -1)], 1), torch.stack([y, -y], 2)),
        *(
            torch.cat([-x[..., 4:], x[..., :3]], -1),
            torch.arange(1, 9.0, 1.25, device=x.device) * y[0],
        ),
        *(it + 1 for it in (*x.split([2, 5], -1), *x.split(3, 1), x.unbind(1)[3])),
        *(F.pad(x, (1, 2, 0, 3), value=-2), y.repeat(2, 1, 3), torch.ones_like(x) + x.new_zeros(7)),
        *(
            F.embedding(n, y),
            x.index_select(2, n[1]),
            x[:, n - 3],
            x.index_copy(2, rows, x[..., :2]),
        ),
        *(x.index_copy(1, rows[:1], x[:, 3:4]), y.t().index_put((rows - 7,), y[:, 0])),
    )


def layers(x, y, n):
    q, image = x[None] * 2, x[:, None].repeat(1, 4, 1, 1) + y[:4, :1, None]
    kernel, hidden = y.reshape(-1)[:24].reshape(6, 2, 2, 1), n[:, :5] > 0
    return (
        *(F.linear(x, y, y[:, 0]), x @ y.t(), torch.addmm(y[:, :5], y, y.t(), beta=2, alpha=-1)),
        *(x @ x.transpose(1, 2), torch.baddbmm(y[:, :5], x, x.transpose(1, 2), alpha=0.5)),
        F.scaled_dot_product_attention(q, q.sin(), q.cos(), is_causal=True, scale=0.3),
        F.scaled_dot_product_attention(q, q[:, :1], q[:, 1:2], hidden, enable_gqa=True),
        F.scaled_dot_product_attention(x, x, x[..., :3], hidden & hidden[:, :1]),
        *(
            F.layer_norm(x, [7], y[0], y[1]),
            F.layer_norm(x, [5, 7]),
            F.rms_norm(x, [7], y[2], 1e-3),
        ),
        F.group_norm(image, 2, y[0, :4], y[1, :4]),
        F.batch_norm(image, y[0, :4], y[1, :4].exp(), y[2, :4], None),
        *(x.softmax(1), x.log_softmax(-1), x.cumsum(0), x.sum((0, 2)), x.mean(1, True), x.sum()),
        *(x.amax(1), x.max(), F.normalize(x, dim=1), (x > 0).sum(-1)),
        F.conv2d(image, kernel, y[0, :6], (2, 1), (1, 0), (2, 1), 2),
        F.conv1d(x, y.reshape(1, 5, 7)[..., :3], padding=2, stride=2),
        *(F.max_pool2d(image, 3, 2, 1, ceil_mode=True), F.avg_pool2d(image, (2, 3), padding=1)),
        F.adaptive_avg_pool2d(image[..., :6], (1, 2)),
    )


def operands(batch):
    return torch.randn(batch, 5, 7), torch.randn(5, 7), torch.randint(4, (5, 7))


@pytest.mark.parametrize("function", [arithmetic, layouts, layers])
def test_mappings_give_eagers_results_and_layouts_at_any_batch_size(rt, function):
    first = operands(3)
    torch._dynamo.mark_dynamic(first[0], 0)
    compiled = tuned(function, rt, *first)
    report = latest()
    assert report.chosen == "kernelyard", report
    # For a card, torch keeps a number on the host, and spells out a causal mask at these sizes.
    allowed = ("no input of floats", "is on cpu", "tril")
    assert all(any(word in repr(it) for word in allowed) for it in report.left), report

    # On a card, sizes of another kind have a first run of their own.
    with ky.torch.tuning():
        compiled(*operands(11))
    before = calls_served(rt)
    for given in (operands(3), operands(11)):
        given[0][1, 2, 3] = torch.nan if function is arithmetic else 0
        pairs = zip(compiled(*given), function(*given), strict=True)
        for at, (got, expected) in enumerate(pairs):
            if function is arithmetic and not got.is_floating_point() and got.dtype != torch.bool:
                got[1, 2, 3] = expected[1, 2, 3]  # No integer stands for NaN.
            torch.testing.assert_close(
                got, expected, rtol=1e-4, atol=1e-4, equal_nan=True, msg=f"result {at} differs"
            )
            assert got.dim_order() == expected.dim_order() or 1 in got.shape, at
    assert calls_served(rt) == before + 2

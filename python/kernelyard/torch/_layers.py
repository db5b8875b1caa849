"""The mappings that compute, apart from plain formulas: products, attention, norms and pools."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from .._tensor import Tensor
from ._layouts import moved
from ._lowering import Lowering, Mapping, dtype_of, require

NHWC_DEVICES = {"cuda"}


def formula(text: str, names: str = "a b") -> Mapping:
    """`names` are for the operation's first arguments."""
    return lambda out, *args: out.formula(text, **dict(zip(names.split(), args, strict=False)))


def built_in(operation: str) -> Mapping:
    return lambda out, x: out.elementwise(operation, x=out.cast(x))


def scaled(sign: str) -> Mapping:
    """A sum or a difference, whose second term has a factor."""

    def mapping(out: Lowering, a: Any, b: Any, alpha: Any = 1) -> Tensor:
        if type(alpha) is int and alpha == 1:
            # As a cache's length is counted up.
            if a is out.disposable and not isinstance(b, Tensor):
                return out.formula(f"out {sign} b", out=a, b=b)
            return out.formula(f"a {sign} b", a=a, b=b)
        return out.formula(f"a {sign} alpha * b", a=a, b=b, alpha=alpha)

    return mapping


def comparison(sign: str) -> Mapping:
    def mapping(out: Lowering, a: Tensor, b: Any) -> Tensor:
        own, other = dtype_of(a), dtype_of(b)
        # torch rounds both sides to one type, where a formula would widen them.
        if own.itemsize == 2 and not isinstance(b, Tensor):
            b = out.constant(b, own)
        elif isinstance(b, Tensor):
            require(own == other or 2 not in (own.itemsize, other.itemsize), "its types differ")
        return out.formula(f"a {sign} b", a=a, b=b)

    return mapping


def power(out: Lowering, a: Tensor, b: Any) -> Tensor:
    exact = {1: "a", 2: "a * a", 3: "a * a * a", 0.5: "sqrt(a)", -0.5: "inverseSqrt(a)"}
    if type(b) in (int, float) and b in exact:
        return out.formula(exact[b], a=a)
    return out.formula("pow(a, b)", a=a, b=b)


def clamp(out: Lowering, x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    """Unlike a formula's own `clamp`, it keeps a NaN."""
    if low is not None:
        x = out.formula("select(x, low, x < low)", x=x, low=low)
    return x if high is None else out.formula("select(x, high, x > high)", x=x, high=high)


def product(out: Lowering, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    operation, stored = "matmul" if len(a.shape) == 2 else "batched_matmul", moved(b, -1, -2)
    # The runtime would see that a view is transposed, but too late to fuse the job.
    if stored.is_contiguous() and not b.is_contiguous():
        return out.call(operation, a=a, b=stored, bias=bias, b_t=True)
    return out.call(operation, a=a, b=b, bias=bias)


def add_product(
    out: Lowering, bias: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1
) -> Tensor:
    if beta == 1 and alpha == 1 and len(bias.shape) == 1 and _same(bias.shape[0], b.shape[-1]):
        return product(out, a, b, bias)
    require(alpha != 0, "torch leaves out its product, even if that is NaN")
    c = product(out, a, b)
    # As in torch, a NaN in the bias has no effect then.
    if beta == 0:
        return out.formula("alpha * c", c=c, alpha=alpha)
    return out.formula("beta * a + alpha * c", a=bias, c=c, alpha=alpha, beta=beta)


def convolution(
    out: Lowering,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    strides: Sequence[int],
    pads: Sequence[int],
    dilations: Sequence[int],
    is_transposed: bool,
    _: Sequence[int],
    groups: int,
) -> Tensor:
    require(not is_transposed, "it is transposed")
    require(len(x.shape) <= 4, "it has three dimensions")
    if len(x.shape) == 3:
        x, weight = (out.reshape(it, [*it.shape[:2], 1, it.shape[2]]) for it in (x, weight))
        strides, pads, dilations = [1, *strides], [0, *pads], [1, *dilations]
    window = _window(stride=strides, pad=pads, dilation=dilations)
    if not _stays_nhwc(out, x):
        return out.call("conv2d", x=x, weight=weight, bias=bias, groups=groups, **window)
    x, weight = moved(x, 1, 3), moved(weight, 1, 3)
    result = out.call("conv2d_nhwc", x=x, weight=weight, bias=bias, groups=groups, **window)
    return moved(result, 3, 1)


def attention(mask: int | None, dropout: int) -> Mapping:
    """torch's kernels take these arguments at different places after `q`, `k` and `v`."""

    def mapping(
        out: Lowering, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **keywords: Any
    ) -> Tensor:
        _require_first(out)
        return out.call(
            "attention",
            q=q,
            k=k,
            v=v,
            mask=keywords.get("attn_mask") if mask is None else rest[mask],
            causal=rest[dropout + 1],
            scale=keywords.get("scale"),
        )

    return mapping


def norm(operation: str) -> Mapping:
    def mapping(out: Lowering, x: Tensor, shape: Sequence[int], *rest: Any) -> Tensor:
        _require_first(out)
        *factors, eps = rest
        # Under autocast, the weights may be of a wider type than the input.
        dtype = next((dtype_of(it) for it in factors if it is not None), dtype_of(x))
        given = [None if it is None else out.flatten(it, 0) for it in factors]
        rows = out.flatten(out.cast(x, dtype), len(x.shape) - len(shape))
        require(eps is not None, "it has no `eps`")
        named = dict(zip(("weight", "bias"), given, strict=False))
        return out.cast(out.call(operation, x=rows, eps=eps, **named))

    return mapping


def group_norm(
    out: Lowering, x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any
) -> Tensor:
    _require_first(out)
    batch, channels, pixels, groups, eps = rest
    rows = out.reshape(out.cast(x, torch.float32), [batch, groups, channels // groups * pixels])
    normal = out.reshape(out.call("layer_norm", x=rows, eps=eps))
    weight, bias = _per_channel(out, weight, 1), _per_channel(out, bias, 0)
    return out.formula("x * weight + bias", x=normal, weight=weight, bias=bias)


def batch_norm(out: Lowering, x: Tensor, *rest: Any) -> Tensor:
    _require_first(out)
    weight, bias, mean, variance = map(_per_channel, [out] * 4, rest, (1, 0, 0, 1))
    text = "weight * inverseSqrt(variance + eps)"
    given = {"weight": weight, "variance": variance, "eps": rest[-1]}
    if dtype_of(x) == torch.float32:
        factor = out.formula(text, **given)
        return out.formula("(x - mean) * factor + bias", x=x, mean=mean, factor=factor, bias=bias)
    # One operand less to load. What cancels then is far below the rounding that `x` has had.
    row_index = out.reshape(out.arange(2), [2, *[1] * (len(out.shape) - 1)])
    text = f"select({text}, bias - mean * {text}, row_index == 1)"
    both = out.formula(text, torch.float32, mean=mean, bias=bias, row_index=row_index, **given)
    return out.formula("x * factor + shift", x=x, factor=both[:1], shift=both[1:])


def along(operation: str) -> Mapping:
    """An operation on rows, for one of torch's that takes any axis."""

    def mapping(out: Lowering, x: Tensor, axis: int, *_: Any, **__: Any) -> Tensor:
        return moved(out.call(operation, x=moved(out.cast(x), axis, -1)), -1, axis)

    return mapping


def safe_softmax(out: Lowering, x: Tensor, axis: int, *_: Any) -> Tensor:
    """It gives zeros where a whole row is masked."""
    rows = moved(out.cast(x), axis, -1)
    top = out.reshape(out.call("max_rows", x=rows), [*rows.shape[:-1], 1])
    shares = out.call("softmax", x=rows)
    kept = out.formula("select(x, 0.0, isinf(top) & (top < 0))", x=shares, top=top)
    return moved(kept, -1, axis)


def reduction(operation: str) -> Mapping:
    def mapping(
        out: Lowering, x: Tensor, axes: Sequence[int] | None = None, *_: Any, **__: Any
    ) -> Tensor:
        return out.call(operation, x=_rows(out, out.cast(x), axes))

    return mapping


def mean(out: Lowering, x: Tensor, axes: Sequence[int] | None = None, *_: Any, **__: Any) -> Tensor:
    x = out.cast(x)
    is_fixed = all(type(it) is int for it in x.shape[2:])
    if _stays_nhwc(out, x) and is_fixed and sorted(it % 4 for it in axes or ()) == [2, 3]:
        # A global pool. Its pixels need no copy as the rows of a plane, with a channel a column.
        batch, channels, height, width = x.shape
        planes = out.reshape(moved(x, 1, 3), [batch, height * width, channels])
        return out.call("avg_pool2d", x=planes, kernel_h=height * width, kernel_w=1)
    return out.call("mean_rows", x=_rows(out, x, axes))


def vector_norm(
    out: Lowering, x: Tensor, order: float, axes: Sequence[int] | None, *_: Any, **__: Any
) -> Tensor:
    require(order == 2, "it is not Euclidean")
    rows = _rows(out, out.cast(x, torch.float32), axes)
    return out.formula("sqrt(x)", x=out.call("dot_rows", x=rows, y=rows))


def max_pool(
    out: Lowering,
    x: Tensor,
    kernel: Sequence[int],
    strides: Sequence[int],
    pads: Sequence[int],
    dilations: Sequence[int],
    ceil_mode: bool,
) -> Tensor:
    _require_first(out)
    window = _window(kernel=kernel, stride=strides or kernel, pad=pads, dilation=dilations)
    if not _stays_nhwc(out, x):
        return out.call("max_pool2d", x=x, ceil_mode=ceil_mode, **window)

    def down(planes: Tensor, axis: str) -> Tensor:
        own = {f"{name[:-2]}_h": it for name, it in window.items() if name.endswith(axis)}
        return out.call("max_pool2d", x=planes, ceil_mode=ceil_mode, kernel_w=1, **own)

    # A maximum can be taken along one axis at a time, with all later axes as a plane's columns.
    batch, channels, height, _ = out.shape
    lines = down(out.flatten(moved(x, 1, 3), 2), "_h")
    return moved(down(out.reshape(lines, [batch, height, x.shape[3], channels]), "_w"), 3, 1)


def average_pool(
    out: Lowering,
    x: Tensor,
    kernel: Sequence[int],
    strides: Sequence[int],
    pads: Sequence[int],
    ceil_mode: bool,
    counts_pads: bool,
    divisor: int | None,
) -> Tensor:
    require(divisor is None, "it has a divisor of its own")
    window = _window(kernel=kernel, stride=strides or kernel, pad=pads)
    return out.call("avg_pool2d", x=x, ceil_mode=ceil_mode, count_include_pad=counts_pads, **window)


def adaptive_pool(out: Lowering, x: Tensor, counts: Sequence[int]) -> Tensor:
    pairs = list(zip(x.shape[-2:], counts, strict=True))
    is_even = all(type(size) is type(count) is int and size % count == 0 for size, count in pairs)
    require(is_even, "its windows differ in size")
    return out.call("avg_pool2d", x=x, **_window(kernel=[size // count for size, count in pairs]))


def _stays_nhwc(out: Lowering, x: Tensor) -> bool:
    """Whether images have their channels last, on a device whose kernels are faster so."""
    is_nhwc = len(x.shape) == 4 and moved(x, 1, 3).is_contiguous() and not x.is_contiguous()
    return is_nhwc and out.device.type in NHWC_DEVICES


def _require_first(out: Lowering) -> None:
    require(out.index == 0, "only the first of its results is computed")


def _same(first: Any, second: Any) -> bool:
    return type(first) is type(second) is int and first == second


def _window(**settings: Sequence[int] | int) -> dict[str, int]:
    """torch takes one number for both axes too."""
    named: dict[str, int] = {}
    for name, given in settings.items():
        both = given if isinstance(given, Sequence) else [given]
        named |= {f"{name}_h": both[0], f"{name}_w": both[-1]}
    return named


def _per_channel(out: Lowering, given: Tensor | None, default: float) -> Tensor:
    if given is None:
        return out.constant(default)
    return out.reshape(given, [given.shape[0], *[1] * (len(out.shape) - 2)])


def _rows(out: Lowering, x: Tensor, axes: Sequence[int] | None) -> Tensor:
    """With these axes as its last one. No axes stand for all."""
    shape = x.shape
    reduced = sorted(it % len(shape) for it in axes) if axes and shape else list(range(len(shape)))
    kept = [axis for axis in range(len(shape)) if axis not in reduced]
    if reduced == [len(shape) - 1]:
        return x
    lengths = [*(shape[axis] for axis in kept), math.prod(shape[axis] for axis in reduced)]
    return out.reshape(x.permute(kept + reduced), lengths)

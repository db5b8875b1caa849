"""How each of torch's operations is computed here. Any other stays in torch.

A mapping may return the right elements in any shape that can be reshaped to the result's. If it
raises, or the runtime refuses one of its jobs, that node stays in torch too.
"""

from typing import Any

import torch

from . import _layers as layers
from . import _layouts as layouts
from ._layers import along, built_in, comparison, formula, reduction, scaled
from ._lowering import Mapping

aten = torch.ops.aten

_GELUS = {"none": "gelu_erf", "tanh": "gelu"}
_NOTS = {torch.bool: "a == 0"}


def _each(mapping: Mapping, *operations: Any) -> dict[Any, Mapping]:
    return dict.fromkeys(operations, mapping)


def _filled(value: float) -> Mapping:
    return lambda out, *_, **__: out.constant(value).broadcast_to(out.shape)


def _full(out: Any, *args: Any, **_: Any) -> Any:
    return out.constant(args[-1]).broadcast_to(out.shape)


# They cost nothing, so each is made again wherever it is used, here or in torch.
VIEWS: dict[Any, Mapping] = {
    **_each(lambda out, x, *_: x, aten.alias, aten.detach),
    **_each(lambda out, x, *_: out.reshape(x), aten.view.default, aten._unsafe_view),
    **_each(lambda out, x, *_: out.reshape(x), aten.squeeze, aten.unsqueeze),
    **_each(layouts.transpose, aten.t, aten.transpose.int),
    aten.permute: lambda out, x, axes: x.permute(axes),
    aten.expand: lambda out, x, *_, **__: x.broadcast_to(out.shape),
    aten.as_strided.default: layouts.as_strided,
    aten.slice.Tensor: layouts.slice_of,
    aten.select.int: layouts.select,
    aten.unbind.int: lambda out, x, axis: layouts.select(out, x, axis, out.index),
    **_each(layouts.split, aten.split.Tensor, aten.split_with_sizes),
    **_each(_filled(0), aten.zeros, aten.zeros_like, aten.new_zeros),
    **_each(_filled(1), aten.ones, aten.ones_like, aten.new_ones),
    **_each(_full, aten.full, aten.full_like, aten.new_full, aten.scalar_tensor),
    aten.arange: lambda out, *bounds, **_: out.arange(*bounds, dtype=out.dtype),
}

JOBS: dict[Any, Mapping] = {
    # Products.
    **_each(layers.product, aten.mm.default, aten.bmm.default),
    **_each(layers.add_product, aten.addmm.default, aten.baddbmm.default),
    aten.convolution: layers.convolution,
    aten._scaled_dot_product_flash_attention_for_cpu: layers.attention(mask=None, dropout=0),
    aten._scaled_dot_product_flash_attention.default: layers.attention(mask=None, dropout=0),
    aten._scaled_dot_product_efficient_attention: layers.attention(mask=0, dropout=2),
    aten._scaled_dot_product_cudnn_attention: layers.attention(mask=0, dropout=2),
    # Norms, rows and pools.
    aten.native_layer_norm: layers.norm("layer_norm"),
    aten._fused_rms_norm: layers.norm("rms_norm"),
    aten.native_group_norm: layers.group_norm,
    aten._native_batch_norm_legit_no_training: layers.batch_norm,
    aten._softmax: along("softmax"),
    aten._safe_softmax: layers.safe_softmax,
    aten._log_softmax: along("log_softmax"),
    aten.cumsum: along("cumsum"),
    aten.sum: reduction("sum_rows"),
    aten.mean: layers.mean,
    **_each(reduction("max_rows"), aten.amax, aten.max.default),
    aten.linalg_vector_norm: layers.vector_norm,
    aten.max_pool2d_with_indices: layers.max_pool,
    aten.avg_pool2d: layers.average_pool,
    aten._adaptive_avg_pool2d: layers.adaptive_pool,
    # Moving elements.
    **_each(lambda out, x, **_: out.contiguous(x), aten.clone, aten.lift_fresh_copy),
    aten._to_copy: lambda out, x, **_: out.cast(x),
    torch.ops.prims.convert_element_type: lambda out, x, _: out.cast(x),
    aten.copy.default: lambda out, _, x, __: out.cast(x).broadcast_to(out.shape),
    aten.cat: layouts.cat,
    aten.constant_pad_nd: layouts.pad,
    aten.repeat: layouts.repeat,
    aten.slice_scatter: layouts.slice_scatter,
    aten.select_scatter: layouts.select_scatter,
    aten.embedding: lambda out, table, rows, *_: out.call("gather", table=table, indices=rows),
    aten.index_select: layouts.index_select,
    aten.index.Tensor: layouts.index,
    aten.index_copy: layouts.index_copy,
    aten.index_put: layouts.index_put,
    # Arithmetic.
    aten.add: scaled("+"),
    aten.sub: scaled("-"),
    aten.rsub: lambda out, a, b, alpha=1: scaled("-")(out, b, a, alpha),
    aten.mul: formula("a * b"),
    **_each(formula("a / b"), aten.div.Tensor, aten.div.Scalar),
    aten.pow: layers.power,
    aten.neg: formula("-a"),
    aten.abs: formula("abs(a)"),
    aten.reciprocal: formula("1 / a"),
    aten.sqrt: formula("sqrt(a)"),
    aten.rsqrt: formula("inverseSqrt(a)"),
    aten.exp: formula("exp(a)"),
    aten.expm1: formula("expm1(a)"),
    aten.log: formula("log(a)"),
    aten.log1p: formula("log1p(a)"),
    aten.sin: formula("sin(a)"),
    aten.cos: formula("cos(a)"),
    aten.erf: formula("erf(a)"),
    aten.floor: formula("floor(a)"),
    aten.ceil: formula("ceil(a)"),
    aten.maximum: formula("select(b, a, (a > b) | (a != a))"),
    aten.minimum: formula("select(b, a, (a < b) | (a != a))"),
    **_each(layers.clamp, aten.clamp.default, aten.clamp_min.default, aten.hardtanh),
    aten.clamp_max.default: lambda out, x, high: layers.clamp(out, x, None, high),
    # Activations.
    aten.relu: lambda out, x: layers.clamp(out, x, 0),
    aten.sigmoid: built_in("sigmoid"),
    aten.tanh: built_in("tanh"),
    aten.silu: built_in("silu"),
    aten.gelu: lambda out, x, approximate="none": out.elementwise(_GELUS[approximate], x=x),
    # Conditions.
    aten.eq: comparison("=="),
    aten.ne: comparison("!="),
    aten.lt: comparison("<"),
    aten.le: comparison("<="),
    aten.gt: comparison(">"),
    aten.ge: comparison(">="),
    aten.isnan: formula("a != a"),
    aten.logical_not: formula("a == 0"),
    aten.logical_and: formula("(a != 0) & (b != 0)"),
    aten.logical_or: formula("(a != 0) | (b != 0)"),
    aten.bitwise_and: formula("a & b"),
    aten.bitwise_or: formula("a | b"),
    aten.bitwise_not: lambda out, a: out.formula(_NOTS.get(out.dtype, "~a"), a=a),
    aten.where.self: formula("select(b, a, condition)", "condition a b"),
    aten.masked_fill: formula("select(a, b, condition)", "a condition b"),
}

# torch's own decompositions bring these down to the operations above.
DECOMPOSED = [
    *(aten.addcdiv, aten.addcmul, aten.lerp, aten.stack, aten.fill, aten.roll, aten.mv),
    *(aten.celu, aten.elu, aten.glu, aten.hardsigmoid, aten.hardswish, aten.leaky_relu),
    *(aten.mish, aten.softplus, aten._prelu_kernel, aten.pixel_shuffle, aten.pixel_unshuffle),
]


def mapping_of(operation: Any) -> tuple[Mapping, bool] | None:
    """Also says whether it is a view. A line is for one overload, or for all of an operation's."""
    for key in (operation, getattr(operation, "overloadpacket", None)):
        for table in (VIEWS, JOBS):
            if key in table:
                return table[key], table is VIEWS
    return None

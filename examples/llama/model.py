"""Llama's forward pass."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from weights import Linear, Quantized, Weights

import kernelyard as ky
from config import Config


class Cache:
    """A layer's keys and values, with a row for each position."""

    def __init__(self, rt: ky.Runtime, config: Config, dtype: np.dtype[Any], length: int) -> None:
        self.both = rt.zeros((length, 2, config.kv_heads, config.head_dim), dtype)
        # Views of `both`, in the shapes that `rope` and the product write.
        self.keys, self.values = self.both[:, 0], self.both[:, 1].reshape((length, -1))


class Llama:
    """A model for texts of up to `length` tokens."""

    def __init__(self, rt: ky.Runtime, config: Config, weights: Weights, length: int) -> None:
        self.rt, self.config, self.weights = rt, config, weights
        self.frequencies = rt.tensor(config.frequencies)
        self.caches = [Cache(rt, config, weights.dtype, length) for _ in weights.layers]

    def forward(self, tokens: ky.Tensor, past: int) -> ky.Tensor:
        """Takes in the tokens that follow the first `past`, and gives the next one's logits.

        It only submits jobs, and waits for none.
        """
        rt, weights, count = self.rt, self.weights, tokens.shape[0]
        by_head = (count, -1, self.config.head_dim)
        rope = partial(rt.call, "rope", frequencies=self.frequencies, past=past)
        norm = partial(rt.call, "rms_norm", eps=self.config.eps)

        x = rt.call("gather", table=weights.embedding, indices=tokens)
        if x.dtype != weights.dtype:
            x = rt.call("cast", x=x, U=weights.dtype)
        for layer, cache in zip(weights.layers, self.caches, strict=True):
            normed = norm(x=x, weight=layer.attention_norm)
            query = self.linear(normed, layer.query)
            key = self.linear(normed, layer.key)
            self.linear(normed, layer.value, into=cache.values[past : past + count])
            query = rope(x=query.reshape(by_head))
            rope(x=key.reshape(by_head), out=cache.keys[past : past + count])
            attended = rt.call("causal_attention", q=query, kv=cache.both, past=past)
            x = self.linear(attended.reshape((count, -1)), layer.output, residual=x)

            normed = norm(x=x, weight=layer.mlp_norm)
            gate = self.linear(normed, layer.gate)
            up = self.linear(normed, layer.up)
            gated = rt.call("mul", a=rt.call("silu", x=gate), b=up)
            x = self.linear(gated, layer.down, residual=x)
        return self.linear(norm(x=x[count - 1 :], weight=weights.last_norm), weights.head)

    def linear(
        self,
        x: ky.Tensor,
        layer: Linear,
        residual: ky.Tensor | None = None,
        into: ky.Tensor | None = None,
    ) -> ky.Tensor:
        """`x × matrixᵀ + bias + residual`, in `into` or else in a new tensor."""
        matrix, bias = layer.matrix, layer.bias
        call: Callable[..., ky.Tensor] = self.rt.call
        if not isinstance(matrix, Quantized):
            return call("matmul", a=x, b=matrix, b_t=True, bias=bias, residual=residual, c=into)
        # This product adds nothing itself. The last job is the one that writes `into`.
        terms = [term for term in (bias, residual) if term is not None]
        result = call(
            "matmul_quantized",
            a=x,
            weights=matrix.levels,
            scales=matrix.scales,
            group=matrix.group,
            c=None if terms else into,
        )
        for term in terms:
            result = call("add", a=result, b=term, out=into if term is terms[-1] else None)
        return result

"""A Llama model's parameters as tensors."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import seeded
from ml_dtypes import bfloat16
from numpy.typing import NDArray

import kernelyard as ky
from config import Config
from files import Checkpoint, Files, InputError

# The most weights that share a scale.
MAX_GROUP = 32

Read = Callable[[str, tuple[int, ...]], NDArray[Any]]
"""Gives the values of a name, which must have this shape."""


@dataclass
class Precision:
    f32: bool
    q4: bool


@dataclass
class Quantized:
    levels: ky.Tensor
    """Two weights in each byte. A weight is `(level − 8) × scale`."""
    scales: ky.Tensor
    group: int


@dataclass
class Linear:
    matrix: ky.Tensor | Quantized
    """Has a row for each output."""
    bias: ky.Tensor | None = None


@dataclass
class Layer:
    attention_norm: ky.Tensor
    query: Linear
    key: Linear
    value: Linear
    output: Linear
    mlp_norm: ky.Tensor
    gate: Linear
    up: Linear
    down: Linear


@dataclass
class Weights:
    dtype: np.dtype[Any]
    """What the model computes in."""
    embedding: ky.Tensor
    layers: list[Layer]
    last_norm: ky.Tensor
    head: Linear


def load_weights(rt: ky.Runtime, config: Config, precision: Precision, files: Files) -> Weights:
    checkpoint = Checkpoint(files)
    # As in transformers, a head that is stored is used, whatever config.json says.
    is_tied = config.is_tied and "lm_head.weight" not in checkpoint.entries
    return Loader(rt, precision, checkpoint.read).weights(config, is_tied)


def random_weights(rt: ky.Runtime, config: Config, precision: Precision, seed: int) -> Weights:
    def read(name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        return seeded.values(seed, name, shape).astype(bfloat16)

    return Loader(rt, precision, read).weights(config, config.is_tied)


class Loader:
    def __init__(self, rt: ky.Runtime, precision: Precision, read: Read) -> None:
        self.rt, self.is_quantized, self.read = rt, precision.q4, read
        self.dtype: np.dtype[Any] = np.dtype(np.float32 if precision.f32 else bfloat16)

    def weights(self, config: Config, is_tied: bool) -> Weights:
        table = self.read("model.embed_tokens.weight", (config.vocab, config.width))
        embedding = self.dense(table)
        if is_tied:
            head = Linear(self.quantized(table) if self.is_quantized else embedding)
        else:
            head = self.linear("lm_head", table.shape, has_bias=False)
        layers = [self.layer(config, f"model.layers.{index}") for index in range(config.layers)]
        last_norm = self.vector("model.norm.weight", config.width)
        return Weights(self.dtype, embedding, layers, last_norm, head)

    def layer(self, config: Config, name: str) -> Layer:
        width, mlp_width = config.width, config.mlp_width
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        attention = partial(self.linear, has_bias=config.has_attention_bias)
        mlp = partial(self.linear, has_bias=config.has_mlp_bias)
        return Layer(
            attention_norm=self.vector(f"{name}.input_layernorm.weight", width),
            query=attention(f"{name}.self_attn.q_proj", (queries, width)),
            key=attention(f"{name}.self_attn.k_proj", (keys, width)),
            value=attention(f"{name}.self_attn.v_proj", (keys, width)),
            output=attention(f"{name}.self_attn.o_proj", (width, queries)),
            mlp_norm=self.vector(f"{name}.post_attention_layernorm.weight", width),
            gate=mlp(f"{name}.mlp.gate_proj", (mlp_width, width)),
            up=mlp(f"{name}.mlp.up_proj", (mlp_width, width)),
            down=mlp(f"{name}.mlp.down_proj", (width, mlp_width)),
        )

    def linear(self, name: str, shape: tuple[int, ...], has_bias: bool) -> Linear:
        values = self.read(f"{name}.weight", shape)
        matrix = self.quantized(values) if self.is_quantized else self.dense(values)
        return Linear(matrix, self.vector(f"{name}.bias", shape[0]) if has_bias else None)

    def vector(self, name: str, length: int) -> ky.Tensor:
        return self.rt.tensor(self.read(name, (length,)).astype(self.dtype))

    def dense(self, values: NDArray[Any]) -> ky.Tensor:
        """A product in f32 takes bf16 weights as they are, which halves their memory."""
        return self.rt.tensor(values if values.dtype == bfloat16 else values.astype(self.dtype))

    def quantized(self, values: NDArray[Any]) -> Quantized:
        """A group's largest weight gets level 0, the furthest from zero, so scales have signs."""
        rows, columns = values.shape
        if columns % 2:
            raise InputError(f"--q4 needs rows of an even length, and not {columns}")
        group = math.gcd(columns, MAX_GROUP)
        groups = values.astype(np.float32).reshape(rows, -1, group)
        low, high = groups.min(axis=2), groups.max(axis=2)
        scales = (np.where(high > -low, high, low) / -8).astype(bfloat16).astype(np.float32)
        groups /= np.where(scales == 0, 1, scales)[..., None]
        levels = (groups + 8.5).clip(0, 15).astype(np.uint8).reshape(rows, columns)
        packed = levels[:, ::2] | levels[:, 1::2] << 4
        return Quantized(self.rt.tensor(packed), self.rt.tensor(scales.astype(self.dtype)), group)

"""Random weights that depend only on a seed and a tensor's name. seeded.rs gives the same ones."""

import math

import numpy as np
from numpy.typing import NDArray

# SplitMix64's increment.
GAMMA = np.uint64(0x9E37_79B9_7F4A_7C15)


def values(seed: int, name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
    """Each value comes from one random byte, and is exact in bf16 and f16."""
    byte = np.arange(256, dtype=np.uint8).view(np.int8)
    if len(shape) == 2:
        # About 1 / √inputs, so that a product keeps the size of its input.
        table = (byte | 1) / (64 << (shape[1].bit_length() - 1) // 2)
    elif name.endswith("bias"):
        table = (byte | 1) / 512
    else:
        table = 1 + (byte >> 1) / 128

    key, size = np.array([seed], np.uint64), math.prod(shape)
    for letter in name.encode():
        key = mix((key + GAMMA) ^ np.uint64(letter))
    random = mix(key + GAMMA * np.arange(-(-size // 8), dtype=np.uint64)).view(np.uint8)
    return table.astype(np.float32)[random[:size]].reshape(shape)


def mix(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58_476D_1CE4_E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D0_49BB_1331_11EB)
    return bits ^ (bits >> np.uint64(31))

"""Measures how far a candidate's outputs are from the reference's, on the device that has them.

The runtime says whether that is near enough. If it is not, or cannot be measured, the runtime gets
the outputs themselves. So a distance may be too large, but never too small.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .device import Array, Device

# The elements that are compared at once. It bounds the memory for temporaries.
CHUNK = 1 << 24

# The elements from which a typical magnitude is guessed.
SAMPLED = 1024

# The guess must not exceed the median of all elements, so it is this far up the sample's.
TYPICAL_QUANTILE = 0.35

# A device may flush tiny differences to zero. Beside this magnitude, they are below MIN_DISTANCE.
MIN_TYPICAL = 2.0**-60
MIN_DISTANCE = 1e-15

_FLOATS = ("f16", "bf16", "f32", "f64")
_POISON_BYTES = (0x7F, 0xFD)


def distance(device: Device, dtype: Any, expected: Array, runs: Sequence[Array]) -> float:
    """Takes buffers. It is 0 for equal bytes, and infinite if only the runtime can judge them."""
    if not len(expected):
        return math.inf
    wanted, *others = (
        device.view(it, dtype, [len(it) // dtype.itemsize], [1], 0) for it in (expected, *runs)
    )
    sample = wanted[:: len(wanted) // SAMPLED | 1]
    differs = _numbers(device, [(expected != it).any() for it in runs])
    differing = [it for it, is_different in zip(others, differs, strict=True) if is_different]

    # Agreement on nothing but zeros and poison would show nothing.
    if device.describe(wanted)[0] not in _FLOATS:
        is_blank = np.isin(device.download(device.packed(sample)), (0, *_POISON_BYTES)).all()
        return math.inf if differing or is_blank else 0.0
    typical = _typical(device, device.widened(sample))
    if typical < MIN_TYPICAL:
        return math.inf
    return _relative_error(device, wanted, differing, typical) if differing else 0.0


def _typical(device: Device, sample: Array) -> float:
    magnitudes = abs(device.download(device.packed(sample)).view(f"f{sample.itemsize}"))
    ordinary = np.sort(magnitudes[np.isfinite(magnitudes) & (magnitudes > 0)])
    return float(ordinary[int(TYPICAL_QUANTILE * len(ordinary))]) if len(ordinary) else 0.0


def _relative_error(device: Device, wanted: Array, runs: list[Array], typical: float) -> float:
    """Any infinity or NaN makes it infinite."""
    errors, large, non_zero = [], [], []
    for start in range(0, len(wanted), CHUNK):
        part = slice(start, start + CHUNK)
        values = device.widened(wanted[part])
        magnitudes = abs(values)
        large.append((magnitudes >= typical).sum())
        non_zero.append(device.count_non_zero(values))
        scale = magnitudes.clip(typical, None)
        errors += [(abs(device.widened(it[part]) - values) / scale).max() for it in runs]
    measured = _numbers(device, errors)
    is_below_median = 2 * sum(_numbers(device, large)) >= sum(_numbers(device, non_zero))
    if is_below_median and all(map(math.isfinite, measured)):
        return max(measured) + MIN_DISTANCE
    return math.inf


def _numbers(device: Device, scalars: list[Array]) -> list[float]:
    # A copy to the host would wait too, but might hold up other threads' launches meanwhile.
    device.wait(device.mark())
    return [float(it) for it in scalars]

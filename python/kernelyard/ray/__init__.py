"""Runtimes on a Ray cluster, which share what they learn."""

from importlib.util import find_spec

if find_spec("ray") is None:
    raise ModuleNotFoundError("kernelyard.ray needs the extra kernelyard[ray]", name="ray")

from ._pool import Pool

__all__ = ["Pool"]

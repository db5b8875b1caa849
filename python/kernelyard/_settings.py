"""The keywords that start a runtime."""

from collections.abc import Sequence
from os import PathLike
from typing import Literal, TypedDict

StrPath = str | PathLike[str]


class Settings(TypedDict, total=False):
    """Each overrides its key in the config file."""

    devices: str | Sequence[str]
    threads: int
    memory_limit: int | None
    kernels: StrPath | Sequence[StrPath]
    watch: bool
    mode: Literal["learn", "frozen"]
    budget: float
    max_trial: float
    seed: int
    verify: Literal["normal", "strict"]
    profile: StrPath | None
    read_only_profile: bool
    admission_limit: int
    metrics: int | str | None

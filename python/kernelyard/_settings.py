"""The keywords that start a runtime."""

from collections.abc import Sequence
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import Literal, TypedDict

from ._constraints import Constraints, native_constraints

StrPath = str | PathLike[str]


class Settings(TypedDict, total=False):
    """Each overrides its key in the config file, but `kernels` and `constraints` add to theirs."""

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
    constraints: Constraints | Sequence[Constraints] | None
    profile: StrPath | None
    read_only_profile: bool
    admission_limit: int
    metrics: int | str | None


def native_settings(settings: Settings) -> dict[str, object]:
    given = settings.get("constraints")
    if given is None:
        given = []
    listed = given if isinstance(given, Sequence) else [given]
    return {
        **settings,
        "constraints": [native_constraints(each) for each in listed],
        "library_paths": nvidia_site_packages(),
    }


def nvidia_site_packages() -> list[Path]:
    """The folders in which pip has installed NVIDIA's libraries. Nothing is imported."""
    try:
        spec = find_spec("nvidia")
    except ValueError:
        # Some other module has taken that name.
        return []
    if spec is None:
        return []
    return [Path(folder).absolute().parent for folder in spec.submodule_search_locations or []]

"""Refuses the branches on a symbol that the symbol cannot refuse itself."""

import dis
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from ._nesting import flatten
from ._symbol import Symbol, refusals, refuse
from ._tensor import Tensor

# Their uses of `type` are right for a symbol.
_TRUSTED = {"kernelyard", "numpy", *sys.stdlib_module_names}


@contextmanager
def guard_symbols() -> Iterator[None]:
    """Raises a symbol's refusal even if the code inside caught it, and so took another branch.

    No object can see that it is given to `type`, so this also watches the lines that name `type`,
    unless a debugger is watching already.
    """
    is_watching = sys.gettrace() is None
    refused: list[TypeError] = []
    token = refusals.set(refused)
    try:
        if is_watching:
            sys.settrace(_on_call)
        yield
    finally:
        if is_watching and sys.gettrace() is _on_call:
            sys.settrace(None)
        refusals.reset(token)
    if refused:
        raise refused[0]


def _on_call(frame: FrameType, _event: str, _arg: object) -> Any:
    if "type" not in frame.f_code.co_names:
        return None
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return None if package in _TRUSTED else _on_line


def _on_line(frame: FrameType, event: str, _arg: object) -> Any:
    names = _lines_with_type(frame.f_code).get(frame.f_lineno) if event == "line" else None
    if names:
        leaves: list[Any] = []
        flatten([frame.f_locals.get(name) for name in names], leaves)
        if "shape" in names:
            leaves += [size for each in leaves if type(each) is Tensor for size in each.shape]
        if any(type(leaf) is Symbol for leaf in leaves):
            refuse("given to `type`, which would not see a number; use `isinstance`")
    return _on_line


@lru_cache(256)
def _lines_with_type(code: CodeType) -> dict[int | None, list[Any]]:
    """Each line that names the built-in `type`, and the names in what that may be given."""
    instructions = [
        (each, each.positions or dis.Positions()) for each in dis.get_instructions(code)
    ]
    lines: dict[int | None, list[Any]] = {}
    for at, (first, start) in enumerate(instructions):
        if first.opname != "LOAD_GLOBAL" or first.argval != "type":
            continue
        # Up to its own call, or to one around it, as in `map(type, numbers)`.
        for each, place in instructions[at + 1 :]:
            if each.opname == "CALL" and _beginning(place) <= _beginning(start):
                break
            if "LOAD" in each.opname and each.opcode not in dis.hasconst:
                flatten(each.argval, lines.setdefault(start.lineno, []))
    return lines


def _beginning(place: dis.Positions) -> tuple[int, int]:
    return place.lineno or 0, place.col_offset or 0

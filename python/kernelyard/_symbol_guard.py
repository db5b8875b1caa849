"""Refuses the branches on a symbol that the symbol cannot refuse itself."""

import dis
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from ._nesting import flatten
from ._symbol import Symbol, refusals, refuse

# Their uses of `type` are right for a symbol.
_TRUSTED = {"kernelyard", "numpy", *sys.stdlib_module_names}

# Through these, any object would reach the whole program.
_CODE = (type, ModuleType, FunctionType, FrameType)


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


class _Use(NamedTuple):
    """A use of the built-in `type`, and the code that computes what it may be given."""

    line: int | None
    offsets: range
    names: list[Any]


def _on_call(frame: FrameType, _event: str, _arg: object) -> Any:
    return _on_step if _uses(frame) or _is_given_to_type(frame) else None


def _on_step(frame: FrameType, event: str, result: object) -> Any:
    given: list[object] = []
    if event == "return" and _is_given_to_type(frame):
        given = [result]
    elif event == "line":
        names = [name for use in _uses(frame) if use.line == frame.f_lineno for name in use.names]
        given = [frame.f_locals.get(name, frame.f_globals.get(name)) for name in names]
    if _holds_a_symbol(given):
        refuse("given to `type`, which would not see a number; use `isinstance`")
    return _on_step


def _holds_a_symbol(values: list[object]) -> bool:
    """In any container or attribute. What code holds is not followed, but seen once it returns."""
    seen: dict[int, object] = {}
    while values and Symbol not in map(type, values):
        new = {id(it): it for it in values if id(it) not in seen and not isinstance(it, _CODE)}
        seen |= new
        values = gc.get_referents(*new.values())
    return bool(values)


def _is_given_to_type(callee: FrameType) -> bool:
    caller = callee.f_back
    return caller is not None and any(caller.f_lasti in use.offsets for use in _uses(caller))


def _uses(frame: FrameType) -> list[_Use]:
    if "type" not in frame.f_code.co_names:
        return []
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return [] if package in _TRUSTED else _uses_in(frame.f_code)


@lru_cache(256)
def _uses_in(code: CodeType) -> list[_Use]:
    steps = [(each, each.positions or dis.Positions()) for each in dis.get_instructions(code)]
    uses = []
    for at, (first, start) in enumerate(steps):
        if first.opname != "LOAD_GLOBAL" or first.argval != "type":
            continue
        names: list[Any] = []
        # Up to its own call, or to one around it, as in `map(type, numbers)`.
        for each, place in steps[at + 1 :]:
            if each.opname == "CALL" and _beginning(place) <= _beginning(start):
                uses.append(_Use(start.lineno, range(first.offset, each.offset), names))
                break
            if "LOAD" in each.opname and each.opcode not in dis.hasconst:
                flatten(each.argval, names)
    return uses


def _beginning(place: dis.Positions) -> tuple[int, int]:
    return place.lineno or 0, place.col_offset or 0

"""What a function's bytecode tells of the names that it reads, changes and imports."""

import dis
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")

_ITEM_STORES = ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE")
_CHANGING_METHODS = {
    *("append", "appendleft", "extend", "insert", "add", "update", "setdefault", "move_to_end"),
    *("pop", "popleft", "popitem", "remove", "discard", "clear"),
}


class Import(NamedTuple):
    level: int
    names: tuple[str, ...] | None
    module: str


class Bytecode:
    """It includes the functions that are defined inside the code."""

    def __init__(self, code: CodeType) -> None:
        self._instructions = list(_instructions(code))

    def names(self, *operations: str) -> set[str]:
        return {it.argval for it in self._instructions if it.opname in operations}

    def changed_names(self) -> set[str]:
        """Attributes that it assigns, and containers that it changes: the `b` of `a.b[0] = 1`."""
        changed = self.names("STORE_ATTR", "DELETE_ATTR")
        # The parts of `a.b[0]` all start at one place in the source, and the last name is `b`.
        last_name: dict[object, str] = {}
        for it in self._instructions:
            start = it.positions and (it.positions.lineno, it.positions.col_offset)
            is_method = it.opname in ATTRIBUTE_LOADS and it.argval in _CHANGING_METHODS
            if (is_method or it.opname in _ITEM_STORES) and start in last_name:
                changed.add(last_name[start])
            elif it.opname.startswith("LOAD_") and it.opname != "LOAD_CONST":
                last_name[start] = it.argval
        return changed

    def imports(self) -> Iterator[Import]:
        for level, names, it in self._triples():
            if it.opname == "IMPORT_NAME":
                yield Import(level.argval, names.argval, it.argval)

    def torch_operators(self) -> Iterator[str]:
        """`ns::name` for each `ops.ns.name`."""
        for ops, space, name in self._triples():
            if ops.argval == "ops" and {space.opname, name.opname} <= {*ATTRIBUTE_LOADS}:
                yield f"{space.argval}::{name.argval}"

    def _triples(self) -> Iterator[tuple[dis.Instruction, ...]]:
        each = self._instructions
        return zip(each, each[1:], each[2:], strict=False)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from (it for it in dis.get_instructions(code) if it.opname != "EXTENDED_ARG")
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)

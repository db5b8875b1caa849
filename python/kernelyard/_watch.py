"""Tells, at each call, whether the dicts, lists and objects that code reaches are unchanged."""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from itertools import chain
from operator import is_
from types import FunctionType, MappingProxyType
from typing import Any

from ._bytecode import ATTRIBUTE_LOADS, Bytecode

Binding = tuple[Callable[[], object], object]
"""A way to look up something that code refers to, and what that gave."""

MAPPINGS = (dict, MappingProxyType)

# Methods that run though no code names them.
_IMPLIED_METHODS = {"__call__", "__getitem__", "__missing__", "__enter__", "__exit__", "forward"}


class Watch:
    """What the functions themselves change, such as a cache, is their state and is left out."""

    def __init__(self) -> None:
        self._containers: list[tuple[Any, tuple[object, ...]]] = []
        self._slots: list[tuple[str, Binding]] = []
        self._named: list[tuple[object, object]] = []
        self._changed: list[tuple[str | None, set[str]]] = []
        self._attributes = set(_IMPLIED_METHODS)

    def add_container(self, container: Collection[Any], owners: tuple[object, ...]) -> None:
        """`owners` has each value on the way to it."""
        self._containers.append((container, (*owners, container)))
        if isinstance(container, MAPPINGS):
            self.add_names(list(container.items()))

    def add_slot(self, name: str, look_up: Callable[[], object]) -> None:
        self._slots.append((name, (look_up, look_up())))
        self.add_names([(name, look_up())])

    def add_names(self, named: Iterable[tuple[object, object]]) -> None:
        self._named += named

    def add_function(self, function: FunctionType, code: Bytecode) -> None:
        is_method = "." in function.__qualname__.rpartition("<locals>.")[2]
        self._changed.append((function.__name__ if is_method else None, code.changed_names()))
        self._attributes |= code.names(*ATTRIBUTE_LOADS) - {"__init__"}

    def bindings(self) -> Iterator[Binding]:
        # A method that the code never calls, such as a setter, is the program's way to edit.
        called = (it for name, it in self._changed if name is None or name in self._attributes)
        state = set[object](chain.from_iterable(called))
        ignored = {id(value) for name, value in self._named if name in state}
        yield from (binding for name, binding in self._slots if name not in state)
        views: list[Collection[Any]] = []
        # A module of torch's has a dozen of these, which take far less time to check.
        empty: list[Collection[Any]] = []
        for container, path in self._containers:
            if not ignored.isdisjoint(map(id, path)):
                continue
            if not container:
                empty.append(container)
            elif not isinstance(container, MAPPINGS):
                views.append(container)
            elif state.isdisjoint(container):
                views += container.keys(), container.values()
            else:
                kept = [(key, it) for key, it in list(container.items()) if key not in state]
                yield from ((partial(container.get, key), it) for key, it in kept)
        if empty:
            yield partial(any, empty), False
        if views:
            items = list(chain.from_iterable(views))
            yield partial(_hold, views, list(map(len, views)), items), True


def _hold(views: list[Collection[Any]], lengths: list[int], items: list[object]) -> bool:
    same = map(is_, chain.from_iterable(views), items)
    return list(map(len, views)) == lengths and all(same)

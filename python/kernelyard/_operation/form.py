"""A call apart from its sizes and its data, and the same for a result."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import _native
from .._nesting import Nesting, flatten, rebuild
from .device import Array, Device, Unsupported
from .keys import DEVICES, KEYS
from .layout import Layout, Sizes, layout_of

Call = tuple[tuple[Any, ...], dict[str, Any]]


class Constant(NamedTuple):
    """A plain argument. Each of its values is learned by itself."""

    kind: type
    value: Any


class Variable(NamedTuple):
    """A number that has a range, and so may change from call to call."""

    kind: type


class Form(NamedTuple):
    """A leaf is an argument, or an item of one that is a tuple, list or dict."""

    device: Device
    mode: tuple[Hashable, str]
    keywords: tuple[str, ...]
    nestings: tuple[Nesting, ...]
    owners: tuple[str, ...]
    """The name of the argument that each leaf belongs to."""
    leaves: tuple[Layout | Constant | Variable, ...]

    def tensors(self) -> list[tuple[int, Layout]]:
        return [(index, it) for index, it in enumerate(self.leaves) if isinstance(it, Layout)]

    def call(self, leaves: Sequence[Any]) -> Call:
        """The arguments of a call with these leaves."""
        remaining = iter(leaves)
        values = [rebuild(nesting, remaining) for nesting in self.nestings]
        count = len(values) - len(self.keywords)
        return tuple(values[:count]), dict(zip(self.keywords, values[count:], strict=True))


def leaves_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    leaves: list[Any] = []
    for value in (*args, *kwargs.values()):
        flatten(value, leaves)
    return leaves


def form_of(
    named: Sequence[tuple[str, Any]], keywords: tuple[str, ...], ranged: Mapping[str, object]
) -> tuple[Form, Sizes, list[Any]]:
    """A call's form, sizes and leaves. The last of the `named` arguments are its `keywords`."""
    sizes, device = Sizes(), None
    leaves: list[Any] = []
    owners: list[str] = []
    nestings = []
    for name, value in named:
        nestings.append(flatten(value, leaves))
        owners += [name] * (len(leaves) - len(owners))
    kinds: list[Layout | Constant | Variable] = []
    for name, leaf in zip(owners, leaves, strict=True):
        kind = type(leaf)
        if _is_array(leaf) and kind in DEVICES:
            own = DEVICES[kind](leaf)
            if device is not None and own is not device:
                raise Unsupported("its arrays are of several libraries or devices")
            device = own
            kinds.append(layout_of(leaf, device, sizes))
        elif name in ranged and kind in (int, float):
            kinds.append(Variable(kind))
        else:
            kinds.append(Constant(kind, leaf))
    if device is None:
        raise Unsupported("it has no array")
    parts = keywords, tuple(nestings), tuple(owners), tuple(kinds)
    return Form(device, device.mode(), *parts), sizes, leaves


class Output(NamedTuple):
    """An array that a function has made."""

    kind: type
    dtype: Any
    shape: tuple[int, ...]
    place: Any

    def __repr__(self) -> str:
        return f"{self.kind.__name__} of {self.dtype} {list(self.shape)} on {self.place}"


class Returned(NamedTuple):
    """An argument that a function has returned."""

    leaf: int

    def __repr__(self) -> str:
        return f"its argument {self.leaf}"


class Result(NamedTuple):
    """What a candidate's result must have in common with the reference's, besides its values."""

    nesting: Nesting
    leaves: tuple[Output | Returned | str | None, ...]
    """Anything that is not an array is given as its type's name."""

    def __repr__(self) -> str:
        return repr(rebuild(self.nesting, iter(self.leaves)))


def result_of(value: Any, arguments: Sequence[Any]) -> tuple[Result, list[Array]]:
    """Describes what a call with these leaves returned, and lists the arrays that it made."""
    leaves: list[Any] = []
    # Some of torch's functions return tuples of their own, which a candidate need not.
    is_struct = isinstance(value, tuple) and hasattr(value, "n_fields")
    nesting = flatten(tuple(value) if is_struct else value, leaves)
    kinds: list[Output | Returned | str | None] = []
    outputs = []
    for leaf in leaves:
        if not _is_array(leaf):
            kinds.append(None if leaf is None else f"a {type(leaf).__name__}")
        elif same := [index for index, argument in enumerate(arguments) if argument is leaf]:
            kinds.append(Returned(same[0]))
        else:
            kinds.append(
                Output(
                    type(leaf), leaf.dtype, tuple(leaf.shape), str(getattr(leaf, "device", "cpu"))
                )
            )
            outputs.append(np.asarray(leaf) if isinstance(leaf, np.generic) else leaf)
    return Result(nesting, tuple(kinds)), outputs


def overlap(first: range, second: range) -> bool:
    return max(first.start, second.start) < min(first.stop, second.stop)


def check_writable(form: Form, leaves: Sequence[Any], writes: Sequence[str]) -> None:
    for index, layout in form.tensors():
        name = form.owners[index]
        if name in writes and (layout.is_broadcast() or form.device.is_read_only(leaves[index])):
            why = "a broadcast view" if layout.is_broadcast() else "read-only"
            raise _native.CallError(f"`{name}` is {why}, so it cannot be written")


def _is_array(value: Any) -> bool:
    try:
        KEYS[type(value)]
    except TypeError:
        return False
    return type(value) in DEVICES or isinstance(value, np.generic)

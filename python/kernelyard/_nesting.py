"""Taking nested tuples, lists and dicts apart, and putting them together with other contents."""

from collections.abc import Iterator
from typing import Any

Nesting = tuple[Any, tuple[Any, ...] | None, tuple["Nesting", ...]] | None
"""A container's type, its keys if it is a dict, and what it holds. A leaf is `None`."""


def flatten(value: Any, leaves: list[Any]) -> Nesting:
    """Adds each leaf to `leaves`. A leaf is anything but a tuple, named tuple, list or dict."""
    kind = type(value)
    if kind is dict:
        return kind, tuple(value), tuple([flatten(each, leaves) for each in value.values()])
    if kind is tuple or kind is list or (isinstance(value, tuple) and hasattr(kind, "_make")):
        return kind, None, tuple([flatten(each, leaves) for each in value])
    leaves.append(value)
    return None


def rebuild(nesting: Nesting, leaves: Iterator[Any]) -> Any:
    """Undoes `flatten`."""
    if nesting is None:
        return next(leaves)
    kind, keys, inner = nesting
    items = [rebuild(each, leaves) for each in inner]
    if keys is not None:
        return dict(zip(keys, items, strict=True))
    return kind._make(items) if hasattr(kind, "_make") else kind(items)


def leaf_names(value: Any, name: str) -> list[str]:
    """A name for each leaf, such as `caches[0]['keys']`."""
    return list(_names(flatten(value, []), name))


def _names(nesting: Nesting, name: str) -> Iterator[str]:
    if nesting is None:
        yield name
        return
    _, keys, inner = nesting
    for key, each in zip(keys or range(len(inner)), inner, strict=True):
        yield from _names(each, f"{name}[{key!r}]")

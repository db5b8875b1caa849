"""The base of the reports that are plain data."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any


class Record(dict[str, Any]):
    """Named fields, read as attributes. It is a dict, so `json` and pandas take it as it is.

    A subclass only declares the fields and their types.
    """

    __slots__ = ()

    # Hidden from type checkers, so that they report a field that is not declared.
    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name not in self:
                raise AttributeError(f"{type(self).__name__} has no field {name!r}")
            return self[name]

    def __dir__(self) -> Iterable[str]:
        return [*super().__dir__(), *self]

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self.items())
        return f"{type(self).__name__}({fields})"

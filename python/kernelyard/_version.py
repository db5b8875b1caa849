"""The version of a Python callable: a hash of its code, and of all that the code refers to."""

import dis
import enum
import hashlib
import numbers
import re
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import partial
from pathlib import PurePath
from types import CodeType, FunctionType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

Binding = tuple[Callable[[], object], object]
"""A way to look up something that code refers to, and what that gave."""

_Variable = tuple[Hashable, Callable[[], object]]
"""What tells a variable from any other, and a way to read it."""

# Where libraries' wrappers and kernels keep their code: Python's, Triton's, Numba's and CuPy's.
_CODE_ATTRIBUTES = (
    *("__wrapped__", "__func__", "__self__", "func", "args", "keywords"),
    *("src", "fn", "value", "values", "configs", "kwargs", "py_func"),
    *("code", "options", "operation", "preamble", "map_expr", "reduce_expr", "post_map_expr"),
)
# The same for properties, `np.vectorize`, `singledispatch` and torch's custom operators.
_RARE_CODE_ATTRIBUTES = ("fget", "pyfunc", "registry", "_init_fn", "_backend_fns")
_PRINTED_TYPES = (range, slice, numbers.Number, PurePath, re.Pattern)
_LIBRARIES = {"cupy", "kernelyard", "numba", "numpy", "torch", "triton", *sys.stdlib_module_names}

# They bound the work, whatever a program keeps in its globals.
_MAX_DEPTH = 64
_MAX_ITEMS = 4096


class Version:
    """It does not depend on where the code is in its file, or on any other code there."""

    def __init__(self, function: Callable[..., Any], *helpers: Callable[..., Any]) -> None:
        """`helpers` are those that it is called with."""
        self.bindings: list[Binding] = []
        self.has_tensors = False
        """Whether it reaches a tensor of torch's that is no argument."""
        self._variables: dict[Hashable, Binding] = {}
        self._assigned: set[Hashable] = set()
        self._hash = hashlib.sha256()
        self._seen: dict[int, object] = {}
        self._library_objects = 0
        self._package = _package_of(function)
        for each in (function, *helpers):
            self._add(each, 0)
        # What one of its functions assigns is their state.
        self.bindings += (it for key, it in self._variables.items() if key not in self._assigned)
        self.text = self._hash.hexdigest()[:16]
        self._seen.clear()

    def is_current(self) -> bool:
        """False if a name that it uses stands for something else now, as in a notebook."""
        return all(look_up() is seen for look_up, seen in self.bindings)

    def _write(self, *words: object) -> None:
        self._hash.update(repr(words).encode())

    def _add(self, value: Any, depth: int) -> None:
        if value is None or isinstance(value, int | float | complex | str | bytes | enum.Enum):
            return self._write(value)
        if depth > _MAX_DEPTH or id(value) in self._seen:
            return self._write("again")
        # Whether equal tuples are one object is up to the compiler.
        if not isinstance(value, tuple | frozenset):
            self._seen[id(value)] = value
        for part in self._parts(value):
            self._add(part, depth + 1)
        self._write("end")

    def _parts(self, value: Any) -> Iterator[object]:
        kind = type(value)
        yield kind.__name__
        self._watch_flags(value)
        if isinstance(value, tuple | list):
            yield from value[:_MAX_ITEMS]
        elif isinstance(value, dict):
            yield from list(value.items())[:_MAX_ITEMS]
        elif isinstance(value, set | frozenset):
            yield from sorted(map(repr, list(value)[:_MAX_ITEMS]))
        elif kind is CodeType:
            yield from (value.co_code, value.co_names, value.co_varnames, value.co_consts)
        elif isinstance(value, ModuleType):
            yield from (value.__name__, _release(value.__name__))
        elif kind is FunctionType and not self._is_library(value.__globals__.get("__name__")):
            # IPython's autoreload replaces the code in place.
            self._watch(value, "__code__")
            yield from (value.__code__, value.__defaults__, value.__kwdefaults__)
            yield from self._references(value)
        elif isinstance(value, type) and not self._is_library(value.__module__):
            yield value.__bases__
            yield from (it for name, it in vars(value).items() if name != "__firstlineno__")
        elif not self._is_library(kind.__module__):
            yield from (kind, getattr(value, "__dict__", None), *_slots(value))
        elif self._library_objects < _MAX_ITEMS:
            self._library_objects += 1
            yield from _library_parts(value)
            yield from self._wrapped_functions(value)

    def _watch(self, owner: object, attribute: str) -> None:
        self.bindings.append((partial(getattr, owner, attribute), getattr(owner, attribute)))

    def _watch_flags(self, value: object) -> None:
        """Those that a training loop sets in place, and that change what a result must be."""
        if _is_torchs(value, "Tensor"):
            self.has_tensors = True
            self._watch(value, "requires_grad")
        elif _is_torchs(value, "Module"):
            self._watch(value, "training")

    def _wrapped_functions(self, value: object) -> Iterator[object]:
        """The program's functions that a library's has in its closure."""
        for cell in (value.__closure__ or ()) if type(value) is FunctionType else ():
            inner = _contents(cell)
            is_new = type(inner) is FunctionType and id(inner) not in self._seen
            if is_new and not self._is_library(inner.__module__):
                yield inner

    def _references(self, function: FunctionType) -> Iterator[object]:
        """What it takes from its closure, its globals and the program's other modules."""
        instructions = list(_instructions(function.__code__))

        def names(*operations: str) -> set[str]:
            return {it.argval for it in instructions if it.opname in operations}

        # A variable that it assigns is its state, and no part of its code.
        assigned = names("STORE_GLOBAL", "STORE_DEREF")
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        variables: dict[str, _Variable] = {
            name: (id(cell), partial(_contents, cell)) for name, cell in cells
        }
        look_ups = [it for name, it in variables.items() if name not in assigned]
        self._assigned.update(key for name, (key, _) in variables.items() if name in assigned)
        self._assigned.update((id(function.__globals__), name) for name in names("STORE_GLOBAL"))
        look_ups += _look_ups(function.__globals__, names("LOAD_GLOBAL", "LOAD_NAME") - assigned)
        modules = set()
        for key, look_up in look_ups:
            value = look_up()
            if isinstance(value, ModuleType):
                if value not in modules and not self._is_library(value.__name__):
                    modules.add(value)
                    look_ups += _look_ups(vars(value), names("LOAD_ATTR", "LOAD_METHOD"))
            elif callable(value) or _package_of(type(value)) == "triton":
                self.bindings.append((look_up, value))
            else:
                self._variables[key] = look_up, value
            yield value

    def _is_library(self, module: str | None) -> bool:
        """Whether a module's code is known by its package's release, and is not read."""
        package = (module or "").partition(".")[0]
        file = getattr(sys.modules.get(package), "__file__", None) or ""
        return package in _LIBRARIES or (package != self._package and "-packages" in file)


def _library_parts(value: Any) -> Iterator[object]:
    yield from (getattr(value, "__qualname__", None), getattr(value, "__name__", None))
    yield _release(_package_of(value))
    if type(value).__name__.lower().endswith("dtype"):
        yield str(value)
    elif not isinstance(value, type) and hasattr(value, "shape") and hasattr(value, "dtype"):
        yield from (str(value.shape), str(value.dtype))
        if "cpu" in str(getattr(value, "device", "")) and 0 < value.nbytes <= _MAX_ITEMS:
            yield repr(value.tolist())
    elif not isinstance(value, type):
        yield from (_attribute(value, name) for name in _CODE_ATTRIBUTES)
        for found in (_attribute(value, name) for name in _RARE_CODE_ATTRIBUTES):
            if isinstance(found, FunctionType | Mapping):
                yield dict(found) if isinstance(found, Mapping) else found
        if isinstance(value, _PRINTED_TYPES):
            yield repr(value)
        elif isinstance(value, deque):
            yield list(value)
        elif isinstance(value, SimpleNamespace | Namespace) or _is_torchs(value, "Module"):
            yield vars(value)


def _attribute(value: object, name: str) -> object:
    try:
        return getattr(value, name, None)
    except Exception:  # A property may raise anything.
        return None


def _slots(value: object) -> Iterator[object]:
    for kind in type(value).__mro__:
        if "__slots__" in vars(kind):
            slots = (name for name, it in vars(kind).items() if type(it) is MemberDescriptorType)
            yield from (_attribute(value, name) for name in slots)


def _is_torchs(value: object, name: str) -> bool:
    """Whether it is of torch's class of that name, or of a subclass."""
    kinds = (it for it in type(value).__mro__ if it.__name__ == name)
    return any(kind.__module__.partition(".")[0] == "torch" for kind in kinds)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """With those of the functions inside it."""
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


def _look_ups(namespace: dict[str, Any], names: set[str]) -> list[_Variable]:
    known = sorted(name for name in names if name in namespace and not name.startswith("__"))
    return [((id(namespace), name), partial(namespace.get, name)) for name in known]


def _contents(cell: Any) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return None


def _package_of(value: object) -> str:
    module = getattr(value, "__module__", None) or type(value).__module__
    return str(module).partition(".")[0]


def _release(module: str) -> str:
    package = sys.modules.get(module.partition(".")[0])
    return str(vars(package).get("__version__", "")) if package else ""

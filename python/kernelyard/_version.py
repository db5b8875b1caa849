"""The version of a Python callable: a hash of its code, and of all that the code refers to."""

import enum
import hashlib
import numbers
import re
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import find_spec
from itertools import islice
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

from ._bytecode import ATTRIBUTE_LOADS, Bytecode
from ._watch import MAPPINGS, Binding, Watch

_Variable = tuple[tuple[int, str], Callable[[], object]]
"""What tells a variable from any other, and a way to read it."""

# Where libraries' wrappers and kernels keep their code: Python's, Triton's, Numba's and CuPy's.
_CODE_ATTRIBUTES = (
    *("__wrapped__", "__func__", "__self__", "func", "args", "keywords"),
    *("src", "fn", "value", "values", "configs", "kwargs", "py_func"),
    *("code", "options", "operation", "preamble", "map_expr", "reduce_expr", "post_map_expr"),
)
# The same for properties, `np.vectorize`, `singledispatch` and torch's custom operators.
_RARE_CODE_ATTRIBUTES = ("fget", "pyfunc", "registry", "_init_fn", "_backend_fns")
# A class's place in its file, and what `copy` leaves in it.
_NO_CODE = {"__firstlineno__", "__slotnames__"}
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
        self._contents = Watch()
        self._hash = hashlib.sha256()
        self._seen: dict[int, object] = {}
        self._library_objects = 0
        self._package = _package_of(function)
        for each in (function, *helpers):
            self._add(each, ())
        # What one of its functions assigns is their state.
        self.bindings += (it for key, it in self._variables.items() if key not in self._assigned)
        self.bindings += self._contents.bindings()
        self.text = self._hash.hexdigest()[:16]
        del self._seen, self._contents

    def is_current(self) -> bool:
        """False if something that it refers to has been replaced or changed, as in a notebook."""
        return all(look_up() is seen for look_up, seen in self.bindings)

    def _write(self, *words: object) -> None:
        self._hash.update(repr(words).encode())

    def _add(self, value: Any, owners: tuple[object, ...]) -> None:
        if value is None or isinstance(value, int | float | complex | str | bytes | enum.Enum):
            return self._write(value)
        if len(owners) > _MAX_DEPTH or id(value) in self._seen:
            return self._write("again")
        # Whether equal tuples are one object is up to the compiler.
        if not isinstance(value, tuple | frozenset):
            self._seen[id(value)] = value
        if isinstance(value, (*MAPPINGS, list, set, deque)) and len(value) <= _MAX_ITEMS:
            self._contents.add_container(value, owners)
        for part in self._parts(value):
            self._add(part, (*owners, value))
        self._write("end")

    def _parts(self, value: Any) -> Iterator[object]:
        kind = type(value)
        yield kind.__name__
        if _is_torchs(value, "Tensor"):
            self.has_tensors = True
            self._watch(value, "requires_grad")
        if isinstance(value, tuple | list | deque):
            yield from list(islice(value, _MAX_ITEMS))
        elif isinstance(value, MAPPINGS):
            items = list(islice(value.items(), _MAX_ITEMS))
            yield from (it for it in items if it[0] not in _NO_CODE)
        elif isinstance(value, set | frozenset):
            yield from sorted(map(repr, list(value)[:_MAX_ITEMS]))
        elif kind is CodeType:
            yield from (value.co_code, value.co_names, value.co_varnames, value.co_consts)
        elif isinstance(value, ModuleType):
            yield from (value.__name__, _release(value.__name__), self._extension(value))
        elif kind is FunctionType and not self._is_library(value.__globals__.get("__name__")):
            # IPython's autoreload replaces the code in place.
            self._watch(value, "__code__")
            yield from (value.__code__, value.__defaults__, value.__kwdefaults__)
            yield from self._references(value)
        elif isinstance(value, type) and not self._is_library(value.__module__):
            yield from (value.__bases__, vars(value))
        elif not self._is_library(kind.__module__):
            yield from (kind, getattr(value, "__dict__", None))
            for name in _slots(kind):
                self._contents.add_slot(name, partial(_attribute, value, name))
                yield _attribute(value, name)
        elif self._library_objects < _MAX_ITEMS:
            self._library_objects += 1
            yield from _library_parts(value)
            yield self._extension(sys.modules.get(str(_attribute(value, "__module__"))))
            if _is_torchs(value, "OpOverloadPacket") or _is_torchs(value, "OpOverload"):
                yield from _operator_parts("::".join(str(value).split(".")[:2]))
            yield from self._wrapped_functions(value)

    def _watch(self, owner: object, attribute: str) -> None:
        self.bindings.append((partial(getattr, owner, attribute), getattr(owner, attribute)))

    def _extension(self, module: object) -> str | None:
        """The hash of a compiled module of the program's own."""
        file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        if not str(file).endswith((*EXTENSION_SUFFIXES,)) or self._is_library(
            vars(module)["__name__"]
        ):
            return None
        return _file_hash(str(file))

    def _wrapped_functions(self, value: object) -> Iterator[object]:
        """The program's functions that a library's has in its closure."""
        for cell in (value.__closure__ or ()) if type(value) is FunctionType else ():
            inner = _contents(cell)
            is_new = type(inner) is FunctionType and id(inner) not in self._seen
            if is_new and not self._is_library(inner.__module__):
                yield inner

    def _references(self, function: FunctionType) -> Iterator[object]:
        """What it takes from its closure, its globals and the program's other modules."""
        code = Bytecode(function.__code__)
        names = code.names
        self._contents.add_function(function, code)
        positional = function.__code__.co_varnames[: function.__code__.co_argcount]
        defaults = zip(positional[::-1], (function.__defaults__ or ())[::-1], strict=False)
        self._contents.add_names(defaults)
        for operator in code.torch_operators():
            yield from _operator_parts(operator)

        # A variable that it assigns is its state, and no part of its code.
        assigned = names("STORE_GLOBAL", "STORE_DEREF")
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        variables: dict[str, _Variable] = {
            name: ((id(cell), name), partial(_contents, cell)) for name, cell in cells
        }
        look_ups = [it for name, it in variables.items() if name not in assigned]
        self._assigned.update(key for name, (key, _) in variables.items() if name in assigned)
        self._assigned.update((id(function.__globals__), name) for name in names("STORE_GLOBAL"))
        look_ups += _look_ups(function.__globals__, names("LOAD_GLOBAL", "LOAD_NAME") - assigned)
        look_ups += self._imported(function, code)
        modules = set()
        for key, look_up in look_ups:
            value = look_up()
            self._contents.add_names([(key[1], value)])
            if isinstance(value, ModuleType):
                if value not in modules and not self._is_library(value.__name__):
                    modules.add(value)
                    look_ups += _look_ups(vars(value), names(*ATTRIBUTE_LOADS, "IMPORT_FROM"))
            elif callable(value) or _package_of(type(value)) == "triton":
                self.bindings.append((look_up, value))
            else:
                self._variables[key] = look_up, value
            yield value

    def _imported(self, function: FunctionType, code: Bytecode) -> Iterator[_Variable]:
        """The program's modules that it imports in its body. They are loaded, to be read."""
        for level, names, name in code.imports():
            # The function may never get as far as an import that fails.
            with suppress(Exception):
                spec = None if level else find_spec(name.partition(".")[0])
                if level or (spec and not self._is_library(name, spec.origin)):
                    module = __import__(name, function.__globals__, None, names or (), level)
                    yield (id(sys.modules), name), partial(sys.modules.get, module.__name__)

    def _is_library(self, module: str | None, file: str | None = None) -> bool:
        """Whether a module's code is known by its package's release, and is not read."""
        package = (module or "").partition(".")[0]
        file = file or getattr(sys.modules.get(package), "__file__", None) or ""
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
        elif isinstance(value, SimpleNamespace | Namespace) or _is_torchs(value, "Module"):
            yield vars(value)


def _operator_parts(name: str) -> Iterator[object]:
    """The code of an operator that the program has given to torch."""
    torch = sys.modules.get("torch")
    if torch is None or name.startswith(("aten::", "prims::")):
        return
    if definition := torch._library.custom_ops.OPDEFS.get(name):
        yield definition
    else:
        # torch knows no more of it than where it was registered.
        files = re.findall(r"registered at (.+?):\d+", torch._C._dispatch_dump(name))
        yield sorted(map(_file_hash, {*files, *torch.ops.loaded_libraries}))


def _file_hash(path: str) -> str:
    with suppress(OSError), Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
    return ""


def _attribute(value: object, name: str) -> object:
    try:
        return getattr(value, name, None)
    except Exception:  # A property may raise anything.
        return None


def _slots(kind: type) -> Iterator[str]:
    for base in (it for it in kind.__mro__ if "__slots__" in vars(it)):
        yield from (name for name, it in vars(base).items() if type(it) is MemberDescriptorType)


def _is_torchs(value: object, name: str) -> bool:
    """Whether it is of torch's class of that name, or of a subclass."""
    kinds = (it for it in type(value).__mro__ if it.__name__ == name)
    return any(kind.__module__.partition(".")[0] == "torch" for kind in kinds)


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

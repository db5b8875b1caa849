"""Registers the calls of one form as an operation, whose kernels are all `external`."""

import re
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

from .. import _native
from .._function import call_by_name, describe_failure
from .definition import Definition
from .device import Array, Unsupported
from .form import Constant, Form, Result, Variable, leaves_of, overlap, result_of
from .formula import TensorTerms, Term, expression
from .kernel import Kernel
from .keys import DEVICES
from .layout import Layout, Sizes
from .registration import MAX_ARGUMENTS, Registration, Variant

_RESERVED = re.compile(r"(d|gap|result)\d*|[fiu]\d+|bf16|bool|true|false|(max|supports|pass)_.*")


class Signature(Registration):
    def __init__(
        self,
        runtime: _native.Runtime,
        definition: Definition,
        form: Form,
        sizes: Sizes,
        leaves: Sequence[Any],
        value: Any,
    ) -> None:
        """`value` is what the reference returned for these leaves."""
        super().__init__(runtime, form.device, form.mode[0])
        self.definition = definition
        self.form = form
        self.written = [it for it, _ in form.tensors() if form.owners[it] in definition.writes]
        self.has_writes, self.is_repeatable = bool(self.written), not self.written
        self.names = _leaf_names(form)
        self.gaps = {index for _, layout in form.tensors() for _, index in layout.gaps}
        count = len(sizes.values)
        self.size_names = [f"gap{it}" if it in self.gaps else f"d{it}" for it in range(count)]
        self.first_runs: dict[Hashable, Any] = {}
        """What `trials` knows of each variant that it has run, by the kind of its sizes."""

        self._versions = {kernel.name: kernel.version() for kernel in definition.kernels}
        self._bindings = [it for version in self._versions.values() for it in version.bindings]
        # If one array is both read and written here, it is returned as the one that is written.
        ids = {id(leaves[index]) for index in self.written}
        own = [
            None if id(it) in ids and at not in self.written else it for at, it in enumerate(leaves)
        ]
        self.result, outputs = result_of(value, own)
        self._check(self.result, outputs, leaves)
        self.output_dtypes = [it.dtype for it in (*[leaves[at] for at in self.written], *outputs)]
        self.name = self._describe()
        self._operation = {
            "args": self._declare_arguments(sizes, leaves, outputs),
            "require": [f"{it} > {int(it.startswith('d'))}" for it in self.size_names],
        }
        self._kernels = [self._declare_kernel(kernel, leaves) for kernel in definition.kernels]
        reference = definition.kernels[0]
        self.reference = Variant(reference.function, reference.version().bindings, True, True)

    def compile_key(self, variant: Variant, sizes: Sequence[int]) -> Hashable:
        """Kernels are commonly specialised for a size's next power of two, and for its factors."""
        if not variant.any_shape:
            return variant, *sizes
        return variant, *[((size - 1).bit_length(), min(size & -size, 16)) for size in sizes]

    def serving(self, variant: Variant, sizes: Sequence[int]) -> Callable[..., Any]:
        form, device = self.form, self.device
        call = device.serving(variant.call)
        if not self.written:
            return call

        lengths = {index: it.byte_length(sizes) for index, it in form.tensors()}
        is_flat = not any(form.nestings) and not form.keywords

        def write(*args: Any, **kwargs: Any) -> Any:
            leaves, spans = args if is_flat else leaves_of(args, kwargs), {}
            for index, length in lengths.items():
                start = device.address(leaves[index])
                spans[index] = range(start, start + length)
            # No proof has had a written tensor that overlaps another.
            for written in self.written:
                for index, span in spans.items():
                    if index != written and overlap(span, spans[written]):
                        return self.reference.call(*args, **kwargs)
            for written in self.written:
                device.mark_written(leaves[written])
            return call(*args, **kwargs)

        return write

    def is_current(self) -> bool:
        return all([look_up() is seen for look_up, seen in self._bindings])

    def _bind(self, name: str, version: str, labels: dict[str, Any]) -> Variant | None:
        for kernel in self.definition.kernels:
            if kernel.name == name and self._versions[name].text == version:
                if kernel is self.definition.kernels[0]:
                    return self.reference
                if call := kernel.bind(labels):
                    return Variant(call, self._versions[name].bindings, kernel.any_shape, False)
        return None

    def _check(self, result: Result, outputs: list[Array], leaves: Sequence[Any]) -> None:
        device = self.form.device
        if any(isinstance(leaf, str) for leaf in result.leaves):
            raise Unsupported(f"it returns {result}, and only arrays can be compared")
        if any(DEVICES[type(output)](output) is not device for output in outputs):
            raise Unsupported("a result is of another library or device than the arguments")
        if not outputs and not self.written:
            raise Unsupported("it makes no array, and `writes` names none")
        spans = [device.span(leaves[index]) for index, _ in self.form.tensors()]
        if any(overlap(device.span(output), span) for output in outputs for span in spans):
            raise Unsupported("it returns a view of an argument")

    def _describe(self) -> str:
        """The operation's name. All that a proof depends on must be in it, or in its arguments."""
        form, parts = self.form, []
        for name, leaf in zip(self.names, form.leaves, strict=True):
            if isinstance(leaf, Layout):
                parts.append(f"{name}: {leaf.describe(self.size_names)}")
            elif isinstance(leaf, Constant):
                parts.append(f"{name}={leaf.value!r}")
            else:
                parts.append(f"{name}: {leaf.kind.__name__}")
        if any(form.nestings):
            parts.append(f"as {form.call(self.names)}".replace("'", ""))
        name, kind = self.definition.kernels[0].name, form.device.name.rstrip("0123456789")
        place = f"{form.device.library} on {kind}{form.mode[1]}"
        return f"{name}({', '.join(parts)}) in {place} #{self._versions[name].text[:8]}"

    def _declare_arguments(
        self, sizes: Sizes, leaves: Sequence[Any], outputs: list[Array]
    ) -> list[dict[str, Any]]:
        """The runtime takes the written arguments first, and then the results."""
        arguments: list[dict[str, Any]] = []
        tolerance = self.definition.tolerance
        compare = {} if tolerance is None else {"compare": {"tolerance": tolerance}}
        for index, leaf in enumerate(self.form.leaves):
            entry: dict[str, Any] = {"name": self.names[index]}
            if isinstance(leaf, Constant):
                continue
            if self.form.owners[index] in self.definition.ranges:
                entry["range"] = self._range(self.form.owners[index], leaves)
            if isinstance(leaf, Variable):
                entry |= {"type": "f64" if leaf.kind is float else "i64", "role": "value"}
            else:
                entry |= {"type": leaf.type_name, "shape": leaf.stored_shape(self.size_names)}
                entry |= (
                    {"access": "read_write", **compare}
                    if index in self.written
                    else {"access": "read"}
                )
                if leaf.type_name[0] in "iu" and "range" not in entry:
                    entry["data"] = "real"
            arguments.append(entry)
        for number, output in enumerate(outputs):
            # A result's shape only prices a trial, so a length that no input has is left out.
            found = (sizes.find(length) for length in output.shape)
            arguments.append(
                {
                    "name": f"result{number}" if len(outputs) > 1 else "result",
                    "access": "write",
                    "type": self.form.device.describe(output)[0],
                    "shape": [self.size_names[index] for index in found if index is not None],
                    **compare,
                }
            )
        arguments += [{"name": name, "type": "i64", "role": "size"} for name in self.size_names]
        if len(arguments) > MAX_ARGUMENTS:
            raise Unsupported(f"it has over {MAX_ARGUMENTS} arrays and sizes")
        return arguments

    def _declare_kernel(self, kernel: Kernel, leaves: Sequence[Any]) -> dict[str, Any]:
        table: dict[str, Any] = {
            "name": kernel.name,
            "external": self._versions[kernel.name].text,
            "reference": kernel is self.definition.kernels[0],
            "any_shape": kernel.any_shape,
            "tune": {name: list(values) for name, values in kernel.parameters.items()},
        }
        if kernel.only is not None:
            table["only"] = kernel.only
        if kernel.when is not None:
            holds = partial(self._evaluate, kernel.when, leaves, kernel.parameters)
            table["when"] = [f"{_traced(f'the `when` of {kernel.name}', holds)} != 0"]
        return table

    def _range(self, name: str, leaves: Sequence[Any]) -> list[Any]:
        given = self.definition.ranges[name]
        if not callable(given):
            return list(given)

        def bound(side: int, term: Callable[[str], Term]) -> Any:
            return self._evaluate(given, leaves, (), term)[side]

        return [_traced(f"the range of `{name}`", partial(bound, side)) for side in (0, 1)]

    def _evaluate(
        self,
        function: Callable[..., Any],
        leaves: Sequence[Any],
        parameters: Any,
        term: Callable[[str], Term],
    ) -> Any:
        """Calls a function of the arguments and the parameters, with terms for all that varies."""
        sizes = [term(name) for name in self.size_names]
        seen: list[Any] = []
        for name, leaf, example in zip(self.names, self.form.leaves, leaves, strict=True):
            if isinstance(leaf, Layout):
                seen.append(TensorTerms(leaf, sizes, example))
            else:
                seen.append(leaf.value if isinstance(leaf, Constant) else term(name))
        args, kwargs = self.form.call(seen)
        values = self.definition.parameters.bind(*args, **kwargs).arguments
        return call_by_name(function, {**values, **{name: term(name) for name in parameters}})


def _traced(subject: str, compute: Callable[[Callable[[str], Term]], Any]) -> str:
    try:
        return expression(compute)
    except Exception as error:
        raise _native.ConfigError(
            f"{subject} may only compare sizes and parameters, and combine them with +, -, *, // "
            f"and %: {describe_failure(error)}"
        ) from None


def _leaf_names(form: Form) -> list[str]:
    """For each leaf, a name that a kernel file takes."""
    names: list[str] = []
    for index, owner in enumerate(form.owners):
        name = re.sub(r"\W", "_", owner, flags=re.ASCII)
        if form.owners.count(owner) > 1:
            name += f"_{form.owners[:index].count(owner)}"
        if _RESERVED.fullmatch(name):
            name = f"_{name}"
        while name in names:
            name += "_"
        names.append(name)
    return names

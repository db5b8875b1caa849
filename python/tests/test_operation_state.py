"""What `@operation` learns holds only while all that its functions depend on stays the same."""

import itertools
import runpy
import sys
import time

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import kernelyard as ky
from kernelyard._operation import kernel
from kernelyard._version import Version

X = np.arange(1, 13, dtype=np.float32).reshape(3, 4)


def slowly(result):
    """Makes a reference lose to any candidate."""
    time.sleep(0.001)
    return result


def raw_double(x):
    """It reads memory as a kernel does, unseen by torch."""
    return torch.as_tensor(np.from_dlpack(RawMemory(x)) * 2)


class RawMemory:
    def __init__(self, tensor):
        self.capsule = torch.utils.dlpack.to_dlpack(tensor.detach())

    def __dlpack__(self, **_):
        return self.capsule


def tuned(rt, reference, candidate, *args, **settings):
    operation = ky.operation(reference, runtime=rt, **settings)
    operation.candidate(candidate, name="fast")
    assert operation.tune(*args).chosen.kernel == "fast"
    return operation


def test_a_constant_that_is_bound_again_voids_the_proof_at_the_next_call(cpu, monkeypatch):
    factor = 2.0
    scale = tuned(cpu, lambda x: slowly(x * factor), lambda x: x + x, X)
    factor = 3.0
    assert (scale(X) == 3 * X).all()

    monkeypatch.setattr(kernel, "MAX_EDITS", 4)
    for factor in range(4, 12):
        assert (scale(X) == factor * X).all()
    assert "pass that as an argument" in scale.explain(X).why


def test_a_variable_that_the_functions_assign_is_no_edit(cpu):
    calls = 0

    def count():
        nonlocal calls
        calls += 1

    def counted(x):
        count()
        return x + x if calls else x

    tuned(cpu, lambda x: slowly(x * 2), counted, X)


@pytest.mark.parametrize(
    "source, read, change",
    [
        ("a = {'k': 2}", "a['k']", "a['k'] = 3"),
        ("a = {}", "a.get('k', 2)", "a['k'] = 3"),
        ("a = {'b': [1, 1]}", "sum(a['b'])", "a['b'].append(1)"),
        ("a = {2}", "max(a)", "a.add(3)"),
        ("a = types.SimpleNamespace(k=2)", "a.k", "a.k = 3"),
        ("a = torch.nn.LeakyReLU(2)", "a.negative_slope", "a.negative_slope = 3"),
        ("class a: k = 2", "a.k", "a.k = 3"),
        ("class A: __slots__ = ('k',)\na = A()\na.k = 2", "a.k", "a.k = 3"),
        ("class A:\n def set(self, k): self.k = k\na = A()\na.set(2)", "a.k", "a.set(3)"),
        ("import functools\na = [2]\nb = functools.partial(max, a)", "b()", "a[0] = 3"),
    ],
)
def test_a_change_inside_an_object_voids_the_proof_at_the_next_call(cpu, source, read, change):
    scope = {"__name__": "program", "np": np, "torch": torch, "slowly": slowly}
    exec(f"import types\n{source}\ndef f(x): return slowly(x * {read})", scope)
    scale = tuned(cpu, scope["f"], lambda x: x + x, X)
    exec(change, scope)
    assert (scale(X) == 3 * X).all()


def test_what_the_functions_keep_in_objects_is_no_edit(cpu):
    cache, log = {}, {"shapes": []}

    class Counted:
        def __init__(self):
            self.calls, self.factor = 0, 2

        def __call__(self, x, seen=set()):  # noqa: B006
            self.calls += 1
            cache[x.shape] = x.size
            log["shapes"].append(x.shape)
            seen.add(self.calls)
            return x * self.factor

    counted = Counted()
    double = tuned(cpu, lambda x: slowly(x * 2), counted, X)
    assert counted.calls > 10 and double.explain(X).chosen.kernel == "fast"
    counted.factor = 3
    assert (double(X) == 2 * X).all()


@pytest.mark.parametrize(
    "body", ["import edited; return edited.k()", "from edited import k; return k()"]
)
def test_an_edit_to_a_module_that_is_imported_in_the_body_is_seen(tmp_path, monkeypatch, body):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def version(number):
        (tmp_path / "edited.py").write_text(f"def k(): return {number}")
        scope = {"__name__": "program"}
        exec(f"def f():\n if not f: import missing\n {body}", scope)
        text = Version(scope["f"]).text
        del sys.modules["edited"]
        return text

    assert version(2) == version(2) != version(3)


def test_an_edit_to_the_file_that_registers_an_operator_is_seen(tmp_path):
    def version(number):
        file = tmp_path / "registers.py"
        file.write_text(
            "import torch\nlibrary = torch.library.Library('registered', 'DEF')\n"
            "library.define('op(Tensor x) -> Tensor')\n"
            f"library.impl('op', lambda x: x + {number}, 'CPU')"
        )
        library = runpy.run_path(file)["library"]
        text = Version(lambda x: torch.ops.registered.op(x)).text
        library._destroy()
        return text

    assert version(2) == version(2) != version(3)


def test_code_that_is_replaced_in_place_voids_the_proof(cpu):
    def helper(x):
        return x + x

    double = tuned(cpu, lambda x: slowly(x * 2), lambda x: helper(x), X)
    helper.__code__ = (lambda x: x * 3).__code__
    assert (double(X) == 2 * X).all()


def test_an_edit_to_a_function_that_is_a_tuned_value_voids_the_stored_proof(tmp_path):
    for factor, winner in [(2, "applies"), (3, "<lambda>")]:
        with ky.Runtime(devices=["cpu"], profile=tmp_path / "profile.db") as rt:
            double = ky.operation(lambda x: slowly(x * 2), runtime=rt)
            values = {"F": [eval(f"lambda x: x * {factor}")]}
            double.candidate(lambda x, F: F(x), name="applies", tune=values)
            assert double.explain(X).chosen.kernel == "<lambda>"
            assert double.tune(X).chosen.kernel == winner


CUSTOM = "@torch.library.{}('edits::{}', mutates_args=())\ndef a(x: Tensor) -> Tensor: return x + K"


@pytest.mark.parametrize(
    "source",
    [
        "class A:\n @property\n def k(self): return K\na = A()",
        "class A:\n __slots__ = ('k',)\na = A()\na.k = K",
        "class A(torch.nn.Module):\n def forward(self): return K\na = torch.nn.Sequential(A())",
        "a = torch.nn.LeakyReLU(K)",
        "a = np.vectorize(lambda x: x + K)",
        "a = functools.singledispatch(abs)\na.register(int, lambda x: K)",
        CUSTOM.format("custom_op", "custom"),
        CUSTOM.format("triton_op", "triton"),
        CUSTOM.format("custom_op", "named") + "\nb = a\ndef a(x): return torch.ops.edits.named(x)",
        "a = types.SimpleNamespace(k=K)",
        "a = fractions.Fraction(1, K)",
        "a = slice(K)",
        "a = collections.deque([K])",
    ],
)
def test_an_edit_is_seen_through_the_objects_that_hold_it(source):
    def version(number):
        scope = {"__name__": "program", "np": np, "torch": torch, "Tensor": torch.Tensor}
        exec("import collections, fractions, functools, types", scope)
        exec(source.replace("K", str(number)) + "\ndef f(): return a", scope)
        return Version(scope["f"]).text

    assert version(2) == version(2) != version(3)


def test_a_weight_that_is_unfrozen_gets_its_gradient(cpu):
    weight, x = torch.nn.Parameter(torch.full((4,), 2.0), requires_grad=False), torch.tensor(X)
    scale = tuned(cpu, lambda x: slowly(x * weight), raw_double, x)
    weight.requires_grad_()
    scale(x).sum().backward()
    assert torch.equal(weight.grad, x.sum(0))


def test_a_module_that_starts_training_voids_the_proof(cpu):
    dropout, x = torch.nn.Dropout(1.0).eval(), torch.tensor(X)
    double = tuned(cpu, lambda x: slowly(dropout(x) * 2), raw_double, x)
    dropout.train()
    assert not double(x).any()


@pytest.mark.parametrize("view", [lambda it: it[0], lambda it: it[:, None]])
def test_a_negative_view_is_not_taken_for_its_memory(cpu, view):
    numbers = torch.tensor([1 + 2j, 3 + 4j])
    double = tuned(cpu, lambda x: slowly(x * 2), raw_double, view(numbers.imag))
    assert torch.equal(double(view(numbers.conj().imag)), view(numbers.imag) * -2)


@pytest.mark.filterwarnings("ignore")
def test_a_trace_records_the_reference(cpu):
    x = torch.tensor(X)
    double = tuned(cpu, lambda x: slowly(x * 2), raw_double, x)
    for traced in (torch.jit.trace(lambda x: double(x), x), make_fx(lambda x: double(x))(x)):
        assert torch.equal(traced(x + 1), 2 * (x + 1))
    assert double.explain(x).chosen.kernel == "fast"


def test_torch_compile_takes_a_dict_as_a_result_and_a_reference_with_its_own_weight(cpu):
    weight, x = torch.nn.Parameter(torch.ones(4)), torch.tensor(X)
    parts = ky.operation(lambda x: {"twice": x * 2, "rest": [x + 1, None]}, runtime=cpu)
    scale = ky.operation(lambda x: x * weight, runtime=cpu)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def model(x):
        result = parts(x)
        return scale(result["twice"] - result["rest"][0])

    model(x).sum().backward()
    assert torch.equal(weight.grad, (x - 1).sum(0))


def test_results_must_be_new_memory_each(cpu):
    pair = ky.operation(lambda x: slowly((x * 2, x * 2)), runtime=cpu)
    buffers, turns = {}, itertools.count()

    @pair.candidate
    def one_for_both(x):
        return (x + x,) * 2

    @pair.candidate
    def by_turns(x):
        return np.add(x, x, out=buffers.setdefault((x.shape, next(turns) % 7), x * 0)), x + x

    rejections = {it.kernel: it.rejection for it in pair.tune(X).alternatives}
    assert "the same memory" in rejections["one_for_both"]
    assert "an earlier result" in rejections["by_turns"]


def test_a_first_call_that_writes_its_own_input_bars_no_candidate(cpu):
    def reference(x, out):
        return slowly(np.multiply(x, 2, out=out))

    double, x = ky.operation(reference, runtime=cpu, writes="out"), X.copy()
    double.candidate(lambda x, out: np.add(x, x, out=out), name="fast")
    assert double(x, x) is x
    assert double.tune(X, x).chosen.kernel == "fast"

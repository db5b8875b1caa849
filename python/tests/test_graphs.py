import copy
import gc
import itertools
import math
import operator
import sys
import weakref
from collections import deque, namedtuple
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace as State

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kernelyard as ky

GRID = np.arange(35, dtype=np.float32).reshape(5, 7) - 11
Pair = namedtuple("Pair", ["left", "right"])


@pytest.fixture(scope="module")
def cpu():
    """Shared, since these tests change no setting."""
    with ky.Runtime(devices=["cpu"], profile=None) as runtime:
        yield runtime


def scale(rt, x, by):
    return rt.call("mul_scalar", a=x, b=by)


def test_a_step_is_recorded_once_while_its_cache_grows(rt):
    numbers, runs = np.random.default_rng(1), []
    weights, inputs = (numbers.standard_normal(shape, np.float32) for shape in [(7, 5), (6, 3, 7)])
    b, cache = rt.tensor(weights), rt.zeros((3, 6, 5))

    @rt.graph
    def step(x, past):
        runs.append(past)
        rt.call("relu", x=rt.call("matmul", a=x, b=b), out=cache[:, past])
        total = rt.call("sum_rows", x=cache[:, : past + 1].permute(0, 2, 1))
        return scale(rt, total, 1 / (past + 1))

    # Each is read only after the last call.
    means = [step(rt.tensor(x), past) for past, x in enumerate(inputs)]
    rows = np.maximum(inputs @ weights, 0)
    for past, mean in enumerate(means):
        assert_allclose(mean.numpy(), rows[: past + 1].mean(axis=0), atol=1e-5)
    assert len(runs) == 1 and isinstance(runs[0], ky.Symbol)


def test_only_a_new_kind_of_argument_records_again(cpu):
    runs = []

    @cpu.graph
    def apply(x, by, operation="mul_scalar"):
        runs.append(operation)
        return cpu.call(operation, a=x, b=by)

    for args, expected, count in [
        ((GRID, 2), GRID * 2, 1),
        ((GRID + 1, np.int32(3)), (GRID + 1) * 3, 1),
        ((GRID, 0.5), GRID / 2, 2),
        ((GRID[:2], 2), GRID[:2] * 2, 3),
        ((GRID.astype(np.float16), 2), GRID.astype(np.float16) * 2, 4),
        ((GRID, 2, "add_scalar"), GRID + 2, 5),
        ((GRID, 2, "mul_scalar"), GRID * 2, 6),
        ((GRID, -4), GRID * -4, 6),
    ]:
        assert_array_equal(apply(*args).numpy(), expected, strict=True)
        assert len(runs) == count


def test_the_recording_that_was_used_longest_ago_is_dropped(cpu):
    lengths, x = [], cpu.zeros(40)
    relu = cpu.graph(lambda x: (lengths.append(x.shape[0]), cpu.call("relu", x=x)))
    for length in [*range(1, 33), 1, 33, 1, 3, 2]:
        relu(x[:length])
    assert lengths == [*range(1, 34), 2]


def test_arguments_and_results_may_be_nested(cpu):
    @cpu.graph
    def mix(pair, *, options):
        total = cpu.call("add", a=pair.left, b=pair.right[0])
        return {"both": Pair(total, [scale(cpu, total[1], options["by"])]), "name": options["name"]}

    for by, name in [(2, "first"), (-3, "first"), (4, None)]:
        result = mix(Pair(cpu.tensor(GRID * by), [GRID]), options={"name": name, "by": by})
        assert result["name"] == name and type(result["both"].right) is list
        assert_array_equal(result["both"].left.numpy(), GRID * (by + 1))
        assert_array_equal(result["both"].right[0].numpy(), GRID[1] * (by + 1) * by)


def test_a_function_may_only_write_its_arguments_which_may_be_the_same_tensor(cpu):
    @cpu.graph
    def update(x, y):
        cpu.prepare("mul_scalar", a=x, b=2, out=x).submit()
        cpu.submit("add", a=x, b=y, out=x)

    x = cpu.tensor(GRID)
    assert update(x, cpu.tensor(GRID)) is None
    update(x, x)
    assert_array_equal(x.numpy(), GRID * 12)


def test_every_tensor_that_the_function_makes_is_new_at_each_call(cpu):
    @cpu.graph
    def make(x, row):
        zeros, ones = cpu.zeros((5, 7)), cpu.tensor(np.ones(7, np.float32))
        zeros[row].write(GRID[0])
        cpu.call("add", a=zeros, b=x, out=zeros)
        cpu.call("add", a=ones, b=GRID[1], out=ones)
        return zeros, ones, x.permute(1, 0).contiguous()

    results = [make(GRID * row, row) for row in range(3)]
    for row, (zeros, ones, transposed) in enumerate(results):
        expected = GRID * row
        assert_array_equal(transposed.numpy(), expected.T)
        expected[row] += GRID[0]
        assert_array_equal(zeros.numpy(), expected)
        assert_array_equal(ones.numpy(), GRID[1] + 1)


def test_contiguous_copies_whatever_may_be_strided_at_a_later_call(cpu):
    flat = cpu.graph(lambda x, n: scale(cpu, x[:, :n].contiguous().reshape(-1), 1))
    for n in (7, 3):
        assert_array_equal(flat(GRID, n).numpy(), GRID[:, :n].ravel())
    whole = cpu.graph(lambda x: scale(cpu, x.contiguous().reshape(-1), 1))
    for x in (cpu.tensor(GRID.T), cpu.tensor(GRID).permute(1, 0)):
        assert_array_equal(whole(x).numpy(), GRID.T.ravel())


def test_a_function_may_branch_on_a_flag(cpu):
    graph = cpu.graph(lambda flag: scale(cpu, GRID, 2 if flag is True else 3))
    for flag in (True, False, np.True_):
        assert_array_equal(graph(flag).numpy(), GRID * (2 if flag else 3))


def test_isinstance_sees_the_number_that_a_symbol_stands_for(cpu):
    def results(n):
        numbers = (n, n + 1, n / 2, 1.5 * n, n // 2)
        return [each if isinstance(each, float) else -each for each in numbers]

    graph = cpu.graph(lambda n: [scale(cpu, GRID, each) for each in results(n)])
    for n in (3, 5.0):
        assert_allclose([it.numpy() for it in graph(n)], [GRID * it for it in results(n)])


def test_a_branch_that_a_symbol_would_take_wrongly_fails_the_recording(cpu):
    def by_kind(numbers):
        kind = type(numbers[0] + 1)
        return 2 if kind is int else 3

    def converted(n):
        try:
            return float(n)
        except TypeError:
            return 0.0

    def by_attribute(state):
        return 2 if type(state.inner.n) is int else 3

    class Slotted:
        __slots__ = ("n",)

        def __init__(self, n):
            self.n = n

    def by_queue(queue):
        return 2 if type(queue[0]) is int else 3

    def by_length(x):
        return 2 if type(x.shape[0]) in (int, float) else 3

    x = cpu.tensor(GRID)
    for factor, message in [
        (lambda n: 2 if type(n) is int else 3, "given to `type`"),
        (lambda n: 2 if int in map(type, [abs(-1), n]) else 3, "given to `type`"),
        (lambda n: by_attribute(State(inner=State(n=n))), "given to `type`"),
        (lambda n: (lambda get: 2 if type(get()) is int else 3)(lambda: n), "given to `type`"),
        (lambda n: by_attribute(State(inner=Slotted(n))), "given to `type`"),
        (lambda n: by_queue(deque([n])), "given to `type`"),
        (lambda n: by_kind([n]), "given to `type`"),
        (lambda n: by_length(x[:n]), "given to `type`"),
        (converted, "converted to a number"),
    ]:
        with pytest.raises(TypeError, match=message):
            cpu.graph(lambda n, factor=factor: scale(cpu, x, factor(n)))(2)
        assert sys.gettrace() is None

    @cpu.graph
    def harmless(n):
        factor = np.float32(-1) * n if type(x) is ky.Tensor and by_length(x) == 2 else n
        return scale(cpu, x, factor if np.isscalar(n) else 0)

    assert_array_equal(harmless(4).numpy(), GRID * -4)


def test_a_flag_may_change_and_a_struct_keeps_its_fields(cpu):
    records = np.array([(1, 0.5), (2, 1.5)], [("key", "u4"), ("value", "f4")])
    square = GRID[:, :5]

    @cpu.graph
    def product(x, flag, records):
        return cpu.call("matmul", a=x, b=x, b_t=flag), records[1:]

    for flag in (True, False):
        c, last = product(square, flag, records)
        assert_array_equal(c.numpy(), square @ (square.T if flag else square))
        assert_array_equal(last.numpy(), records[1:], strict=True)


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow"])
def test_arithmetic_on_symbols_is_pythons(cpu, name):
    apply, one = getattr(operator, name), cpu.tensor(np.ones(1, np.float32))

    def results(a, b):
        return [apply(a, b), apply(-a, 3), apply(np.float64(2.5), +b), *divmod(7, b)]

    graph = cpu.graph(lambda a, b: [scale(cpu, one, each) for each in results(a, b)])
    for a, b in [(7, 2), (-7, 2), (7, -2), (-7.5, 2), (1.0, 0.1), (3, -0.75), (True, 3)]:
        assert_allclose([each.numpy()[0] for each in graph(a, b)], results(a, b), rtol=1e-6)


@pytest.mark.parametrize(
    "view",
    [
        lambda x, a, b: x[a],
        lambda x, a, b: x[None, a, ..., b],
        lambda x, a, b: x[a:b],
        lambda x, a, b: x[a:, :b:2],
        lambda x, a, b: x[a:99, -3:b],
        lambda x, a, b: x[a : a + 2, None, ::-3],
        lambda x, a, b: x[:a, :b][-1, 1:-1],
        lambda x, a, b: x[:a, :b][::-2, -2:],
        lambda x, a, b: x[:a, :b][1:3, 2],
        lambda x, a, b: x[:, a:][:, b - 1 : b],
    ],
)
def test_a_symbolic_index_gives_numpys_view_or_is_refused(cpu, view):
    grid, one = cpu.tensor(GRID), cpu.zeros(1)
    graph = cpu.graph(lambda a, b: (view(grid, a, b), cpu.call("relu", x=one)))
    graph(3, 4)  # Every view takes these.
    for a, b in itertools.product(range(-2, 9), repeat=2):
        try:
            actual, _ = graph(a, b)
        except ky.CallError as error:
            assert "whole number from 0" in str(error) or "are not among" in str(error)
            assert (a, b) != (3, 4)
        else:
            assert_array_equal(actual.numpy(), view(GRID, a, b), strict=True)


def test_a_length_that_varies_is_a_symbol_and_one_that_cancels_is_an_int(cpu):
    @cpu.graph
    def mean(x, n):
        rows = cpu.call("relu", x=x[:n])
        assert isinstance(rows.shape[0], ky.Symbol) and x[n : n + 1].shape == (1, 7)
        assert repr(rows) == "Tensor(float32, (<Symbol>, 7))"
        columns = rows.reshape((n, -1, 1)).reshape((-1, 7)).permute(1, 0)
        return scale(cpu, cpu.call("sum_rows", x=columns), 1 / rows.shape[0])

    for n in (1, 4, 3):
        assert_allclose(mean(GRID, n).numpy(), np.maximum(GRID[:n], 0).mean(axis=0), rtol=1e-6)


@pytest.mark.parametrize(
    "use",
    [
        *(bool, int, float, str, format, range, round, hash, abs, math.sqrt, math.floor, np.sqrt),
        lambda n: np.zeros((n, 2)),
        lambda n: n == 2,
        lambda n: 2 < n,
        lambda n: max(n, 0),
        lambda n: [0, 1, 2][n],
        lambda n: np.array([n]),
    ],
)
def test_a_symbols_value_cannot_be_read(cpu, use):
    with pytest.raises(TypeError, match="may change at each call"):
        cpu.graph(lambda n: use(n))(2)


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda rt, x, n: x.numpy(), ky.CallError, "cannot be read while a graph is recorded"),
        (lambda rt, x, n: rt.submit("relu", x=x, out=x).wait(), ky.CallError, "cannot be waited"),
        (lambda rt, x, n: x[n::-1], IndexError, "slice it forwards"),
        (lambda rt, x, n: x[::n], TypeError, "may change at each call"),
        (lambda rt, x, n: x[n / 2], ky.CallError, "whole number"),
        (lambda rt, x, n: scale(rt, x, 1 / (n - 2)), ky.CallError, "divides by zero"),
        (lambda rt, x, n: (x, n + 1), TypeError, r"`result\[1\]`: a scalar that may change"),
        (lambda rt, x, n: GRID, TypeError, "ndarray cannot be returned"),
        (lambda rt, x, n: x, ky.CallError, "no job was recorded"),
        (lambda rt, x, n: 1 / 0, ZeroDivisionError, "by zero"),
    ],
)
def test_a_mistake_in_the_function_says_why_and_ends_the_recording(cpu, misuse, error, message):
    x = cpu.tensor(GRID)
    with pytest.raises(error, match=message) as raised:
        cpu.graph(lambda x, n: misuse(cpu, x, n))(x, 2)
    # Even while its traceback is alive.
    assert_array_equal(scale(cpu, x, 2).numpy(), GRID * 2)
    assert raised.traceback


def test_what_a_replay_would_get_wrong_is_refused(cpu):
    x, kept = cpu.tensor(GRID), []
    with pytest.raises(TypeError, match=r"`state\['a'\]\[1\]`: it cannot be a set"):
        cpu.graph(lambda state: None)({"a": [x, {1}]})
    with pytest.raises(TypeError, match="changed a list or a dict"):
        cpu.graph(lambda state: state.update(x=scale(cpu, state["x"], 2)))({"x": x})
    for write in (lambda x: cpu.call("relu", x=GRID[0], out=x[0]), lambda x: x.write(GRID)):
        with pytest.raises(ky.CallError, match="must be a tensor, not an array"):
            cpu.graph(write)(GRID)
    with pytest.raises(TypeError, match="integers, slices"):
        cpu.graph(lambda flag: x[flag])(True)
    with pytest.raises(ky.ConfigError, match="no constraints of its own"):
        cpu.with_options(constraints=ky.Constraints(devices="cpu")).graph(print)

    keep = cpu.graph(lambda x, n: kept.extend([scale(cpu, x, n), n]))
    with pytest.raises(ky.CallError, match="kept a tensor"):
        keep(x, 2)
    for use in (kept[0].numpy, lambda: keep(kept[0], 2), lambda: keep(x, kept[1])):
        with pytest.raises(ky.CallError, match="recording"):
            use()


def test_state_must_be_made_outside_and_written_in_place(cpu):
    one, state = cpu.tensor(np.ones(1, np.float32)), {}

    def made_at_first():
        total = state.setdefault("made", cpu.zeros(1))
        return cpu.call("add", a=total, b=one, out=total)

    def replaced():
        state["total"] = cpu.call("add", a=state["total"], b=one)
        return state["total"]

    def in_place():
        garbage = [cpu.call("add", a=state["total"], b=one)]
        garbage.append(garbage)
        cpu.call("copy", x=garbage[0], out=state["total"])

    for wrong in (made_at_first, replaced):
        state["total"] = cpu.zeros(1)
        with pytest.raises(ky.CallError, match=f"`{wrong.__name__}` kept a tensor"):
            cpu.graph(wrong)()
    state["total"], count = cpu.zeros(1), cpu.graph(in_place)
    for calls in (1, 2, 3):
        count()
        assert state["total"].numpy() == [calls]


def test_a_tensor_of_another_runtime_is_refused(cpu):
    with ky.Runtime(devices=["cpu"], profile=None) as other:
        foreign, relu = other.tensor(GRID), cpu.graph(lambda x: cpu.call("relu", x=x))
        relu(cpu.tensor(GRID))
        for use in (
            lambda: relu(foreign),
            lambda: relu(foreign[1:]),
            cpu.graph(lambda: relu(foreign)),
        ):
            with pytest.raises(ky.CallError, match="`x`: it is a tensor of another runtime"):
                use()


def test_a_job_that_fails_poisons_that_calls_result(cpu):
    pick = cpu.graph(lambda rows: scale(cpu, cpu.call("gather", table=GRID, indices=rows), 2))
    bad, good = (pick(np.array([row], np.uint32)) for row in (9, 3))
    with pytest.raises(ky.Error, match="gather"):
        bad.numpy()
    assert_array_equal(good.numpy(), GRID[3:4] * 2)


def test_a_graph_that_is_called_in_another_is_inlined_and_explained(cpu):
    inner = cpu.with_options(priority="high").graph(lambda x, by: scale(cpu, x[:4], by))
    assert_array_equal(inner(GRID, 3).numpy(), GRID[:4] * 3)

    @cpu.graph
    def outer(x, n):
        return cpu.call("sum_rows", x=cpu.call("add", a=inner(x, n + 1), b=inner(GRID, 2)))

    steps = outer.explain(GRID, 1)
    by_job = {job: name for it in steps for job, name in zip(it.jobs, it.operations, strict=True)}
    assert by_job == {1: "mul_scalar", 2: "mul_scalar", 3: "add", 4: "sum_rows"}
    assert any(len(step.jobs) > 1 for step in steps)
    assert all(step.selection.chosen.device == "cpu" for step in steps)
    assert repr(steps).split()[:6] == ["jobs", "operations", "kernel", "device", "time", "saved"]
    for n in (1, 5):
        assert_array_equal(outer(GRID, n).numpy(), (GRID[:4] * (n + 3)).sum(axis=1))


def test_a_method_has_recordings_for_each_instance_and_keeps_none_alive(cpu):
    class Layer:
        runs = 0

        @cpu.graph
        def add(self, x):
            """Adds the bias."""
            Layer.runs += 1
            return cpu.call("add", a=x, b=self.bias)

    first = Layer()
    first.bias = cpu.tensor(GRID[0])
    first.add(GRID)
    second = copy.copy(first)
    second.bias = cpu.tensor(GRID[1])
    for layer, bias in [(first, GRID[0]), (second, GRID[1])] * 2:
        assert_array_equal(layer.add(GRID).numpy(), GRID + bias)
    assert (Layer.runs, first.add.__doc__) == (2, "Adds the bias.")
    reference = weakref.ref(first)
    del first
    gc.collect()
    assert reference() is None


def test_other_threads_run_jobs_during_a_recording_and_share_the_graph(cpu):
    with ThreadPoolExecutor(3) as pool:

        @cpu.graph
        def twice(x, by):
            assert_array_equal(pool.submit(lambda: scale(cpu, GRID, 2).numpy()).result(), GRID * 2)
            return scale(cpu, scale(cpu, x, by), by)

        twice(GRID, 0)
        for by, result in enumerate(pool.map(lambda by: twice(GRID, by).numpy(), range(60))):
            assert_array_equal(result, GRID * by * by)

"""`@operation` on NumPy's arrays. test_operation_torch.py has what is particular to torch."""

import threading
import time
from collections import Counter

import numpy as np
import pytest

import kernelyard as ky

RANDOM = np.random.default_rng(7)


def array(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def slow_row_sums(x):
    """Far slower than any candidate here, on any machine."""
    total = np.zeros(x.shape[0], np.float64)
    for _ in range(40):
        total = x.sum(1, dtype=np.float64)
    return total.astype(np.float32)


def row_sums(x):
    return x.sum(1, dtype=np.float64).astype(np.float32)


def wrong_shape(x):
    return row_sums(x)[:, None]


def raises(x):
    raise ZeroDivisionError("no luck")


def serve_until(condition, call):
    """Makes calls until something has been learned. It fails only if that never happens."""
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        for _ in range(20):
            call()


def rejections(selection):
    return {it.kernel: it.rejection for it in selection.alternatives if it.rejection}


def test_a_candidate_takes_over_while_calls_flow_and_first_runs_on_another_thread():
    with ky.Runtime(devices=["cpu"], profile=None, budget=0.5) as rt:
        sums, x, threads = ky.operation(slow_row_sums, runtime=rt), array(37, 301), {}

        @sums.candidate(tune={"PARTS": [1, 3]})
        def split(x, *, PARTS):
            threads.setdefault(PARTS, threading.current_thread())
            threads["latest"] = threading.current_thread()
            parts = np.array_split(x, PARTS, 1)
            return sum(it.sum(1, dtype=np.float64) for it in parts).astype(np.float32)

        def check():
            np.testing.assert_allclose(sums(x), row_sums(x), rtol=1e-4, atol=1e-4)

        serve_until(lambda: any("split" in it.candidate for it in rt.statistics().choices), check)
        chosen = sums.explain(x).chosen
        assert (chosen.kernel, chosen.standing, chosen.device) == ("split", "proven", "cpu")
        assert threads[chosen.parameters["PARTS"]] is not threading.current_thread()
        assert rt.statistics().learning_seconds > 0


def test_learning_stays_within_the_budget_and_stops_with_none():
    calls = Counter()
    with ky.Runtime(devices=["cpu"], profile=None, budget=0) as rt:
        sums, x = ky.operation(slow_row_sums, runtime=rt), array(37, 301)
        sums.candidate(lambda x: calls.update("x") or row_sums(x))
        for _ in range(300):
            sums(x)
        assert (rt.statistics().trials, calls) == (0, {})


def test_a_list_of_configurations_is_searched_and_no_other_combination(cpu):
    sums, seen = ky.operation(slow_row_sums, runtime=cpu), set()
    listed = [{"A": 1, "B": np.float32}, {"A": 2, "B": None}, {"A": 3}]

    @sums.candidate(tune=listed)
    def configured(x, *, A, B="own"):
        seen.add((A, B))
        return row_sums(x)

    assert sums.tune(array(37, 301)).chosen.parameters["A"] in (1, 2, 3)
    assert seen == {(1, np.float32), (2, None), (3, "own")}


def test_written_arguments_are_updated_once_a_call_whatever_is_tried():
    with ky.Runtime(devices=["cpu"], profile=None, budget=0.5) as rt:

        @ky.operation(runtime=rt, writes="total", ranges={"rate": (0, 2)})
        def accumulate(total, x, rate=1.0):
            for _ in range(40):
                step = rate * x
            total += step
            return total

        served = []

        @accumulate.candidate(any_shape=True)
        def direct(total, x, rate):
            served.append(total)
            total += rate * x
            return total

        total, x, rates = np.zeros((33, 65)), np.ones((33, 65)), []

        def call():
            rates.append(len(rates) % 8 / 4)
            assert accumulate(total, x, rate=rates[-1]) is total

        serve_until(lambda: any(it is total for it in served), call)
        accumulate.tune(total, x)
        assert (total == sum(rates)).all()
        assert rt.statistics().problems == 1

        served.clear()
        accumulate(total, total, 1.0)
        assert (total == 2 * sum(rates)).all() and not any(it is total for it in served)


def test_integers_come_from_real_calls_unless_they_have_a_range(cpu):
    def look_up(table, rows):
        return [table[rows] for _ in range(40)][0]

    table, rows = array(50, 33), RANDOM.integers(0, 50, 211)
    for ranges, elsewhere in [
        ({}, "reference"),
        ({"rows": lambda table: (0, table.shape[0] - 1)}, "proven"),
    ]:
        operation, seen = ky.operation(look_up, runtime=cpu, ranges=ranges), set()

        @operation.candidate(any_shape=True)
        def take(table, rows, seen=seen):
            seen.add(rows.tobytes())
            return table.take(rows, 0)

        assert operation.tune(table, rows).chosen.kernel == "take"
        assert (seen == {rows.tobytes()}) == (not ranges)
        assert operation.explain(table, rows[:99]).chosen.standing == elsewhere


def test_plain_arguments_nested_ones_and_results_of_any_shape_are_part_of_the_problem(cpu):
    @ky.operation(runtime=cpu)
    def halves(pair, *, scale=2.0):
        for _ in range(60):
            joined = np.concatenate(pair, 1) * scale
        return {"left": joined[:, ::2].copy(), "peak": joined.max(), "none": None}

    @halves.candidate(any_shape=True)
    def doubled(pair, *, scale):
        joined = np.concatenate(pair, 1) * 2
        return {"left": joined[:, ::2].copy(), "peak": joined.max(), "none": None}

    pair = [array(9, 33), array(9, 70)]
    assert halves.tune(pair).chosen.kernel == "doubled"
    assert halves.explain([array(12, 35), array(12, 71)], scale=2.0).chosen.kernel == "doubled"
    assert "doubled" in rejections(halves.tune(pair, scale=3.0))
    assert halves(pair, scale=3.0)["peak"] == 3 * max(it.max() for it in pair)


def test_lengths_that_never_repeat_share_plans(cpu):
    sums, served = ky.operation(slow_row_sums, runtime=cpu), []
    sums.candidate(lambda x: served.append(len(x)) or row_sums(x), any_shape=True)
    sums.tune(array(1000, 17))
    x = array(1400, 17)
    for rows in range(1001, 1401):
        np.testing.assert_allclose(sums(x[:rows]), row_sums(x[:rows]))
    assert cpu.statistics().problems < 10
    assert sums.explain(x).chosen.standing == "proven"


@pytest.mark.parametrize("error", [AssertionError, ky.BadIndexError])
def test_a_winner_that_raises_is_rejected_and_the_reference_takes_the_call(cpu, error):
    sums, x = ky.operation(slow_row_sums, runtime=cpu), array(37, 301)

    @sums.candidate
    def unlucky(x):
        if x[0, 0] == 13:
            raise error("thirteen")
        return row_sums(x)

    assert sums.tune(x).chosen.kernel == "unlucky"
    x[0, 0] = 13
    with pytest.warns(ky.QuarantineWarning):
        np.testing.assert_allclose(sums(x), row_sums(x))
        assert "thirteen" in rejections(sums.explain(x))["unlucky"]
        cpu.close()


def test_a_pinned_candidate_serves_once_it_is_proven_though_it_is_slower(caplog):
    pin = ky.Constraints(operation="row_sums", kernel="slow_row_sums")
    with ky.Runtime(devices=["cpu"], profile=None, constraints=pin) as rt:
        sums, x = ky.operation(row_sums, runtime=rt), array(37, 301)
        sums.candidate(slow_row_sums, any_shape=True)
        assert sums.explain(x).chosen.kernel == "row_sums"
        selection = sums.tune(x)
        assert (selection.chosen.kernel, selection.reason) == ("slow_row_sums", "pinned")
        assert sums.explain(array(41, 302)).chosen.kernel == "slow_row_sums"
    assert "had no effect" not in caplog.text


PROGRAM = """
    import numpy as np
    import kernelyard as ky

    def helper(x):
        return x.sum(1) * {factor}

    @ky.operation(runtime=ky.Runtime(devices=["cpu"], profile="profile.json"))
    def sums(x):
        return [x.sum(1) for _ in range(40)][0]

    @sums.candidate
    def helped(x):
        return helper(x)

    x = np.linspace(1, 2, 37 * 301).reshape(37, 301)
    print(sums.explain(x).chosen.kernel, sums.tune(x).chosen.kernel)
"""


def test_what_is_learned_survives_a_restart_but_not_an_edit_to_what_a_candidate_calls(python):
    def run(factor, before=""):
        ended = python(before, PROGRAM.format(factor=factor))
        assert ended.returncode == 0 and not ended.stderr, ended.stderr
        return ended.stdout.split()

    assert run(1) == ["sums", "helped"]
    assert run(1, before="def unrelated(): pass\n\n") == ["helped", "helped"]
    assert run(2) == ["sums", "sums"]


def test_defining_a_helper_again_voids_the_proof_at_the_next_call(cpu):
    sums, x = ky.operation(slow_row_sums, runtime=cpu), array(37, 301)
    helper = row_sums
    sums.candidate(lambda x: helper(x), name="helped")
    assert sums.tune(x).chosen.kernel == "helped"
    sums(x)
    helper = lambda x: -row_sums(x)  # noqa: E731
    np.testing.assert_allclose(sums(x), row_sums(x))
    assert "helped" in rejections(sums.tune(x))


def test_a_bare_operation_imports_no_library_and_exits_during_a_proof(python):
    ended = python("""
        import sys, threading
        import numpy as np
        import kernelyard as ky

        @ky.operation
        def double(x):
            return [x + x for _ in range(40)][0]

        proving = threading.Event()

        @double.candidate
        def scaled(x):
            if x.shape != (999,):
                proving.set()
            return 2 * x

        while not proving.is_set():
            assert double(np.ones(999)).sum() == 1998
        assert not {"torch", "triton", "cupy"} & set(sys.modules)
    """)
    assert ended.returncode == 0 and "Traceback" not in ended.stderr, ended.stderr


def test_tuning_ends_even_if_no_trial_can_run(cpu, monkeypatch):
    @ky.operation(runtime=cpu)
    def fussy(x):
        assert threading.current_thread() is threading.main_thread()
        return row_sums(x)

    fussy.candidate(row_sums)
    monkeypatch.setattr("kernelyard._operation.tuning.MAX_IDLE_CHECKS", 10)
    assert fussy.tune(array(5, 7)).chosen.kernel == "fussy"


def test_threads_share_an_operation(cpu):
    sums, wrong = ky.operation(slow_row_sums, runtime=cpu), []
    sums.candidate(row_sums, any_shape=True)
    sums.candidate(wrong_shape)

    def work(x):
        sums.tune(x)
        wrong.extend(x for _ in range(200) if not np.allclose(sums(x), row_sums(x)))
        finished.append(x)

    finished = []
    threads = [threading.Thread(target=work, args=[array(20 + it % 2, 99)]) for it in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (len(finished), wrong) == (3, [])


@pytest.mark.parametrize(
    ("x", "why"),
    [
        (array(0, 3), "empty"),
        (array(5, 3)[::-1], "reversed"),
        (array(5, 3).astype(np.int16), "int16"),
        (np.ma.masked_array(array(5, 3)), "MaskedArray"),
    ],
)
def test_the_reference_serves_what_cannot_be_proven_and_explain_says_why(cpu, x, why):
    sums = ky.operation(slow_row_sums, runtime=cpu)
    sums.candidate(raises)
    np.testing.assert_allclose(sums(x), row_sums(x))
    assert why in sums.tune(x).why


def test_bad_input_gets_an_error_that_names_its_cause(cpu):
    @ky.operation(runtime=cpu, writes=["out"])
    def copy(x, out):
        out[...] = x

    x, frozen = array(3, 5), array(3, 5)
    frozen.flags.writeable = False
    with pytest.raises(ky.CallError, match="copy: `out` is read-only"):
        copy(x, frozen)
    with pytest.raises(TypeError, match="missing the argument `out`"):
        copy(x)
    with pytest.raises(TypeError, match="cannot be a set"):
        copy({1}, x)
    with pytest.raises(ValueError, match="could not broadcast"):
        copy(x, array(2, 2))
    with pytest.raises(ky.ConfigError, match="`writes` names `y`"):
        ky.operation(row_sums, writes="y")
    with pytest.raises(ky.ConfigError, match="the range of `x`"):
        ky.operation(row_sums, ranges={"x": (2, 1)})
    with pytest.raises(ky.ConfigError, match="`BLOCK` must list some values"):
        copy.candidate(raises, tune={"BLOCK": 4})
    copy.candidate(raises, when=lambda x: x.shape[0] / 2 > 1)
    with pytest.raises(ky.ConfigError, match="the `when` of raises"):
        copy(x, x.copy())

    with ky.Runtime(devices=["gpu"], profile=None) as other:
        with pytest.raises(ky.CallError, match="on cpu, and its runtime has only"):
            ky.operation(row_sums, runtime=other)(x)
    sums = ky.operation(row_sums, runtime=cpu)
    sums(x)
    cpu.close()
    with pytest.raises(ky.ShutDownError):
        sums(x)


def test_a_reference_that_writes_more_than_it_declares_is_told_so(cpu):
    @ky.operation(runtime=cpu)
    def sneaky(x):
        x += 1
        return x * 2

    sneaky.candidate(lambda x: x * 2 + 2, name="pure")
    assert "the reference changes `x`" in rejections(sneaky.tune(array(5, 7)))["pure"]

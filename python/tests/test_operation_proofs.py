"""What the proofs and audits of `@operation` catch, and what they cover."""

import numpy as np
import pytest
from test_operation import (
    array,
    raises,
    rejections,
    row_sums,
    serve_until,
    slow_row_sums,
    wrong_shape,
)

import kernelyard as ky


def wrong_on_large_values(x):
    return row_sums(np.clip(x, -1000, 1000))


def wrong_type(x):
    return x.sum(1, dtype=np.float64)


def changes_its_input(x):
    result = row_sums(x)
    x[0, 0] += 1
    return result


def recycles_memory(x):
    return np.empty(x.shape[0], np.float32)


def remembers_by_shape(x, results={}):  # noqa: B006
    return results.setdefault(x.shape, row_sums(x)).copy()


def remembers_by_identity(x, results={}):  # noqa: B006
    return results.setdefault(id(x), (x, row_sums(x)))[1].copy()


def reuses_its_result(x, results={}):  # noqa: B006
    result = results.setdefault(x.shape, row_sums(x))
    result[...] = row_sums(x)
    return result


@pytest.mark.parametrize(
    ("cheat", "evidence"),
    [
        (wrong_on_large_values, "with large"),
        (wrong_shape, "float32 [37, 1]"),
        (wrong_type, "float64 [37]"),
        (raises, 'raise ZeroDivisionError("no luck")'),
        (changes_its_input, "it changes `x`"),
        (recycles_memory, "where the reference's is"),
        (remembers_by_shape, "where the reference's is"),
        (remembers_by_identity, "where the reference's is"),
        (reuses_its_result, "shares memory with an earlier result"),
    ],
)
def test_a_wrong_candidate_never_serves_and_leaves_the_callers_data_alone(cpu, cheat, evidence):
    sums, x = ky.operation(slow_row_sums, runtime=cpu), array(37, 301)
    sums.candidate(cheat, any_shape=True)
    before, selection = x.copy(), sums.tune(x)
    assert selection.chosen.standing == "reference"
    assert evidence in rejections(selection)[cheat.__name__]
    assert all(cheat.__name__ not in it.candidate for it in cpu.statistics().choices)
    assert np.array_equal(x, before)


def test_a_range_keeps_hard_data_within_it(cpu):
    sums = ky.operation(slow_row_sums, runtime=cpu, ranges={"x": (-100, 100)})
    sums.candidate(wrong_on_large_values)
    assert sums.tune(array(37, 301)).chosen.kernel == "wrong_on_large_values"


def test_a_proof_covers_other_shapes_only_with_any_shape_and_never_other_strides(cpu):
    for any_shape in (False, True):
        sums = ky.operation(slow_row_sums, runtime=cpu)
        sums.candidate(row_sums, any_shape=any_shape, name=f"sums_{any_shape}")
        assert sums.tune(array(37, 301)).chosen.standing == "proven"
        expected = "proven" if any_shape else "reference"
        assert sums.explain(array(41 + any_shape, 333)).chosen.standing == expected
        for other in (array(301, 37).T, array(37, 320)[:, :301], array(37, 301).astype(np.float64)):
            assert sums.explain(other).chosen.standing == "reference"


@pytest.mark.parametrize(
    "view",
    [
        lambda: array(301, 37).T,
        lambda: array(37, 320)[:, 3:304],
        lambda: array(37, 602)[:, ::2],
        lambda: np.broadcast_to(array(1, 301), (37, 301)),
    ],
)
def test_a_view_is_proven_with_its_own_strides(cpu, view):
    sums, x = ky.operation(slow_row_sums, runtime=cpu), view()
    sums.candidate(row_sums, any_shape=True)

    @sums.candidate(any_shape=True)
    def ignores_strides(x):
        flat = np.lib.stride_tricks.as_strided(x, x.shape[1:], (4,))
        return np.full(x.shape[0], flat.sum(), np.float32) + np.arange(x.shape[0], dtype="f")

    selection = sums.tune(x)
    assert selection.chosen.kernel == "row_sums"
    np.testing.assert_allclose(sums(x), row_sums(x))


def test_when_limits_the_variants_and_the_shapes_of_a_proof(cpu):
    sums, seen = ky.operation(slow_row_sums, runtime=cpu), set()

    @sums.candidate(
        tune={"WIDTH": [5, 4, 8, 7], "ORDER": ["rows", "columns"]},
        when=lambda x, WIDTH, ORDER: x.shape[1] % WIDTH == 0 and (ORDER == "rows" or WIDTH > 4),
        any_shape=True,
    )
    def folded(x, *, WIDTH, ORDER):
        seen.add((WIDTH, ORDER))
        return x.reshape(x.shape[0], -1, WIDTH).sum((1, 2), dtype=np.float64).astype(np.float32)

    selection = sums.tune(array(37, 304))
    assert (selection.chosen.kernel, selection.chosen.standing) == ("folded", "proven")
    assert seen == {(4, "rows"), (8, "rows"), (8, "columns")}
    assert sums.explain(array(37, 303)).chosen.standing == "reference"


def test_an_audit_catches_a_winner_that_is_wrong_on_real_data(cpu):
    sums, x = ky.operation(slow_row_sums, runtime=cpu), array(37, 301)
    sums.candidate(lambda x: row_sums(x) + (x[0, 0] == 13), any_shape=True)
    assert sums.tune(x).chosen.standing == "proven"
    other = array(40, 300)
    other[0, 0] = 13
    with pytest.warns(ky.QuarantineWarning):
        serve_until(lambda: sums.explain(other).chosen.standing == "reference", lambda: sums(other))
        assert "a job's data" in cpu.quarantines()[0].evidence
        cpu.close()


def planted(dtype, change):
    """A reference and a candidate, which differ as told, and only at the length of the job."""
    expected = (array(40_003) * 50).astype(dtype)
    expected[3::5] = 0
    expected[7] = 100
    got = expected.copy()
    change(expected, got)

    def result(x, values):
        return values.copy() if len(x) == len(values) else (50 * x).astype(dtype)

    return (lambda x: [result(x, expected) for _ in range(40)][0]), lambda x: result(x, got)


def rounded_otherwise(expected, got):
    got *= 1 + 5e-5


def small_error_at_a_zero(expected, got):
    got[3] = 1e-3


def large_error_at_a_zero(expected, got):
    got[3] = 1e-2


def one_element_off(expected, got):
    got[7] += 1


def one_nan(expected, got):
    got[-1] = np.nan


def equal_infinities(expected, got):
    expected[5] = got[5] = -np.inf
    got[7] *= 1 + 5e-5


def error_hidden_by_a_misleading_sample(expected, got):
    expected[:: len(expected) // 1024 | 1] = got[:: len(got) // 1024 | 1] = 1e9
    got[7] += 1


@pytest.mark.parametrize(
    ("dtype", "change", "agrees", "is_downloaded"),
    [
        (np.float32, rounded_otherwise, True, False),
        (np.float32, small_error_at_a_zero, True, False),
        (np.int32, lambda *_: None, True, False),
        (np.float32, equal_infinities, True, True),
        (np.float64, rounded_otherwise, False, True),
        (np.float32, large_error_at_a_zero, False, True),
        (np.float32, one_element_off, False, True),
        (np.int32, one_element_off, False, True),
        (np.float32, one_nan, False, True),
        (np.float32, error_hidden_by_a_misleading_sample, False, True),
    ],
)
def test_a_job_is_downloaded_unless_its_outputs_plainly_agree(
    cpu, monkeypatch, dtype, change, agrees, is_downloaded
):
    (reference, candidate), x, sizes = planted(dtype, change), array(40_003), []
    download = "kernelyard._operation.device.Device.download"
    monkeypatch.setattr(download, lambda _, buffer: sizes.append(len(buffer)) or buffer)
    operation = ky.operation(reference, runtime=cpu)
    operation.candidate(candidate, any_shape=True, name="planted")
    selection = operation.tune(x)
    assert (selection.chosen.kernel == "planted") == agrees, selection
    assert agrees or "a job's data" in rejections(selection)["planted"]
    assert (x.nbytes in sizes) == is_downloaded

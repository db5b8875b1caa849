import random

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kernelyard as ky

PAIR = np.dtype([("key", "u1"), ("value", "<f2")])


def random_key(rng, shape):
    def entry(size):
        if size and rng.random() < 0.2:
            return rng.randrange(-size, size)
        start, stop = (rng.choice([None, None, rng.randint(-size - 2, size + 2)]) for _ in "ab")
        return slice(start, stop, rng.choice([None, 1, 2, -1, -2, 3]))

    key = [entry(size) for size in shape]
    first = rng.randint(0, len(key))
    key[first : rng.randint(first, len(key))] = [...]
    if len(shape) < 4 and rng.random() < 0.3:
        key.insert(rng.randint(0, len(key)), None)
    return tuple(key)


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32, np.float64, PAIR])
def test_random_chains_of_views_read_and_write_as_numpys_do(rt, dtype):
    rng, numbers = random.Random(1), np.random.default_rng(1)

    def array(shape):
        return numbers.integers(0, 250, shape).astype(dtype)

    for _ in range(60):
        whole = expected = array((6, 7, 8))
        tensor = view = rt.tensor(whole)
        for _ in range(rng.randint(1, 3)):
            key = random_key(rng, expected.shape)
            view, expected = view[key], expected[key]
            axes = rng.sample(range(-expected.ndim, 0), expected.ndim)
            view, expected = view.permute(*axes), expected.transpose(axes)
        assert view.is_contiguous() == expected.flags.c_contiguous
        shape = (2, *expected.shape)
        assert_array_equal(
            view.broadcast_to(shape).numpy(), np.broadcast_to(expected, shape), strict=True
        )
        expected[...] = array(expected.shape)
        view.write(expected)
        assert_array_equal(tensor.numpy(), whole, strict=True)


@pytest.mark.parametrize(
    ("left", "right"),
    [((3, 1), (4,)), ((), (2, 3)), ((2, 1, 4), (5, 1)), ((1,), (1, 1)), ((0, 3), (3,))],
)
def test_elementwise_operations_broadcast_as_numpys_do(rt, left, right):
    numbers = np.random.default_rng(2)
    a, b = (numbers.integers(-99, 99, shape, np.int32) for shape in (left, right))
    assert_array_equal(rt.call("sub", a=a, b=b).numpy(), a - b, strict=True)


def test_a_reduction_works_over_any_axis_and_into_a_view(rt):
    block = np.random.default_rng(3).standard_normal((4, 5, 6), np.float32)
    x, out = rt.tensor(block), rt.zeros((6, 8))
    rt.call("sum_rows", x=x.permute((0, 2, 1)), out=out[:, ::-2].permute(1, 0))
    expected = np.zeros((6, 8), np.float32)
    expected[:, ::-2] = block.sum(axis=1).T
    assert_allclose(out.numpy(), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda t: t[2], IndexError, "2 is not among the 2 of axis 0"),
        (lambda t: t[0, -4], IndexError, "axis 1"),
        (lambda t: t[0, 0, 0], IndexError, "2 axes, but 3"),
        (lambda t: t[..., ...], IndexError, "only one"),
        (lambda t: t[::0], ValueError, "cannot be zero"),
        (lambda t: t[[0, 1]], TypeError, "gather"),
        (lambda t: t[True], TypeError, "integers, slices"),
        (lambda t: t[np.array([0])], TypeError, "integers, slices"),
        (lambda t: t.permute(0, 2), ky.CallError, "lacks one of the axes"),
        (lambda t: t.permute(0, -2), ky.CallError, "each axis"),
        (lambda t: t.broadcast_to((-1, 3)), ky.CallError, "negative"),
        (lambda t: t.permute(1, 0).reshape(6), ky.CallError, "contiguous"),
        (list, TypeError, "cannot be iterated"),
    ],
)
def test_a_wrong_view_says_why(cpu, misuse, error, message):
    with pytest.raises(error, match=message):
        misuse(cpu.zeros((2, 3)))


def test_a_contiguous_copy_can_be_reshaped_and_a_huge_step_takes_one_element(cpu):
    values = np.arange(6, dtype=np.int32).reshape(2, 3)
    tensor = cpu.tensor(values)
    assert tensor.contiguous() is tensor
    assert_array_equal(tensor.permute(1, 0).contiguous().reshape(-1).numpy(), values.T.ravel())
    assert_array_equal(tensor[:, :: -(10**30)].numpy(), values[:, -1:])

"""Scatters of single elements along the last axis, which are added up in shared memory."""

import numpy as np
import pytest

import opgen.ops
from helpers import assert_close, assert_equal, fresh, integers, last_steps, normal, wide


def summed(at, values, width):
    total = np.zeros((len(values), width))
    np.add.at(total, (np.arange(len(values))[:, None], at), values)
    return total


@pytest.mark.parametrize(
    ("rows", "width", "count", "reached"),
    [(500, 3, 5, 3), (9, 100, 700, 100), (5, 4001, 1000, 4001), (3, 20011, 40, 20011), (4, 1537, 1000, 1)],
)
@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_the_gradients_of_lookups_along_the_last_axis(on, rows, width, count, reached, dtype):
    x, dy = normal((rows, width), dtype), normal((rows, count), dtype, 1)
    at = width - 1 - integers(reached, (rows, count))
    for name, indices in (("take_along_axis", at), ("gather", at[0])):
        gradient = on.vjp(op := fresh(name), x, indices, axis=1)[1](dy)["x"]
        assert_close(gradient, summed(indices, wide(dy), width), summed(indices, np.abs(wide(dy)), width))
        assert last_steps(op)[-1].template == "windows"


@pytest.mark.parametrize("reached", [1, 3000, 20011])
def test_the_gradient_of_a_gather_from_long_rows_sorts_its_indices_once(on, reached):
    x, dy, at = normal((33, 20011)), normal((33, 1500), seed=1), 20010 - integers(reached, 1500)
    gradient = on.vjp(op := fresh("gather"), x, at, axis=1)[1](dy)["x"]
    assert_close(gradient, summed(at, wide(dy), 20011), summed(at, np.abs(wide(dy)), 20011))
    assert [step.template for step in last_steps(op)] == ["check", "sort", "windows"]


@pytest.mark.parametrize(("mode", "ufunc"), [("sum", np.add), ("max", np.maximum), ("prod", np.multiply)])
@pytest.mark.parametrize("shape", [(3, 4, 50), (6, 50, 3)])
def test_a_scatter_with_an_index_for_each_element(on, mode, ufunc, shape):
    axis = shape.index(50)
    source, at = np.sign(normal(shape)), integers(20, shape)
    expected = normal(tuple(20 if size == 50 else size for size in shape)).round()
    y = on(op := fresh("scatter_reduce"), expected, at, source, mode=mode, axis=axis)
    places = list(np.indices(shape))
    places[axis] = at
    ufunc.at(expected, tuple(places), source)
    assert_equal(y, expected)
    assert last_steps(op)[-1].template == "windows"


def test_a_bad_index_is_reported_and_reaches_no_other_row(on):
    at = integers(7, (40, 9))
    at[3, 2] = 7
    saved = on.put({"x": normal((40, 7)), "indices": at})
    with pytest.raises(IndexError, match=r"indices.flat\[29\] is 7"), opgen.deferred_checks():
        gradient = opgen.backward(opgen.ops.take_along_axis, saved, on.put(np.ones((40, 9), "float32")))["x"]
    assert on.get(gradient)[4:].sum(1).tolist() == [9] * 36

"""Formulas that read an element's neighbours: stencils, interleaved channels and reductions over outer axes."""

import numpy as np
import pytest

import opgen
from helpers import assert_close, assert_equal, integers, last_steps, normal, wide
from opgen import ops
from opgen.plan.memory import on_device
from opgen.testing import check_op

FORMULA = """
    name: formula
    inputs:
      x: T[M, N]
    outputs:
      y: T
    compute: |
      i, j = arange(M), arange(N)
      y = {}
"""


def whole_numbers(shape, dtype="float32", seed=0):
    """So that sums are exact."""
    return (integers(17, shape, seed) - 8).astype(dtype)


def check_linear(on, op, formula, x):
    def numpy(x):
        rows, columns = x.shape
        return eval(
            formula, vars(np) | {"x": x, "M": rows, "N": columns, "i": np.arange(rows), "j": np.arange(columns)}
        )

    y, pullback = on.vjp(op, x)
    assert_equal(y, numpy(x))
    dy = whole_numbers(y.shape, y.dtype, 1)
    units = np.eye(x.size).reshape(-1, *x.shape)
    assert_equal(pullback(dy)["x"], np.reshape([(numpy(unit) * dy).sum() for unit in units], x.shape))


@pytest.mark.parametrize(
    "formula",
    [
        "x + 2 * x[:, (j - 1) % N] + 3 * x[:, (j + 1) % N] + 4 * x[(i + 2) % M]",
        "x - x[:, maximum(j - 1, 0)] + 2 * x[:, minimum(3 + j, N - 1)] + 3 * x[clip(i - 2, 0, M - 1)]",
        "x + 2 * roll(x, 2, 1) + 3 * roll(x, -9, 1)",
        "roll(x, 3) + 2 * roll(x, (1, -1), (0, 1)) + 3 * roll(x, 1, (0, 1))",
    ],
)
def test_shifted_indices_need_no_check_and_no_sort(on, define, formula):
    op = define(FORMULA.format(formula))
    check_linear(on, op, formula, whole_numbers((5, 24), "float16"))
    assert {step.template for step in last_steps(op)} <= {"map", "rows", "segments"}
    for shape in ((1, 2), (3, 11)):
        check_linear(on, op, formula, whole_numbers(shape))


@pytest.mark.parametrize(
    "index",
    [
        "(j + 1) % (N - 1)",
        "maximum(j - 1, 1)",
        "(1 - j) % N",
        "clip(j + 1, 2, N - 1)",
        "(arange(1) + broadcast_to(1, (N,))) % N",
    ],
)
def test_indices_that_only_resemble_a_shift(on, define, index):
    check_linear(on, define(FORMULA.format(f"x[:, {index}]")), f"x[:, {index}]", whole_numbers((2, 8)))


@pytest.mark.parametrize("index", ["minimum(j - 1, N - 1)", "maximum(j + 1, 0)", "(j + 1) % (N + 1)"])
def test_a_shift_past_the_end_is_refused(on, define, index):
    with pytest.raises(IndexError, match="out of range for size 8"):
        on(define(FORMULA.format(f"x[:, {index}]")), normal((2, 8)))


@pytest.mark.parametrize(
    "formula",
    [
        "stack([x[:, 0::2] - x[:, 1::2], 2 * x[:, 0::2] + x[:, 1::2]], -1).reshape(M, N)",
        "x[:, 0::3] + 2 * x[:, 1::3] - x[:, 2::3]",
        "x[:, ::-1] + 2 * x",
    ],
)
def test_interleaved_elements_are_read_as_vectors(on, define, formula):
    op = define(FORMULA.format(formula))
    on(op, normal((3, 48), "float16"))
    assert "load" not in {each.op for each in on_device(last_steps(op)[0].work.formulas())}
    for shape, dtype in (((3, 48), "float16"), ((3, 24), "float32"), ((3, 6), "float32"), ((1, 18), "float16")):
        check_linear(on, op, formula, whole_numbers(shape, dtype))


@pytest.mark.parametrize(
    "formula",
    ["concatenate([x[0], 2 * x[1]])[::-1][:-1]", "(x + x[:, :1]).reshape(-1)[::-1][:-5]", "x.reshape(-1)[:0:-1]"],
)
def test_a_reversed_view_whose_last_elements_are_no_whole_vector(on, define, formula):
    check_linear(on, define(FORMULA.format(formula)), formula, whole_numbers((3, 8)))


@pytest.mark.parametrize("shape", [(1, 3, 20), (3, 20, 68), (2, 70, 33), (2, 300, 18), (1, 1024, 36)])
@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_rows_along_an_outer_axis_take_one_kernel(on, define, shape, dtype):
    op = define("""
        name: outer_rows
        inputs:
          x: T[A, R, C]
        outputs:
          y: T[A, R, C]
          best: index[A, C]
        compute: |
          y = x * (x - mean(x, 1, keepdims=True)) - min(x, 1, keepdims=True)
          best = argmax(x, 1)
    """)
    x = normal(shape, dtype)
    y, best = on(op, x)
    exact = wide(x)
    low = exact.min(1, keepdims=True)
    assert_close(y, exact * (exact - exact.mean(1, keepdims=True)) - low, np.abs(exact) * (np.abs(exact) + 1) - low)
    assert_equal(best, x.argmax(1))
    assert [step.template for step in last_steps(op)] == ["rows"]


@pytest.mark.parametrize("shape", [(2, 40, 24), (1, 700, 20), (1, 1000, 16), (3, 600, 5)])
def test_the_gradient_of_a_softmax_over_an_outer_axis(on, shape):
    x, dy = normal(shape), normal(shape, seed=1)
    y = np.exp(wide(x)) / np.exp(wide(x)).sum(1, keepdims=True)
    magnitude = y * (np.abs(dy) + (y * np.abs(dy)).sum(1, keepdims=True))
    assert_close(on.vjp(ops.softmax, x, 1)[1](dy)["x"], y * (dy - (y * dy).sum(1, keepdims=True)), magnitude)


@pytest.mark.parametrize("width", [7, 8, 9, 17, 101, 2051])
def test_a_vector_that_crosses_the_end_of_a_row(on, width):
    table, at = normal((30, width), "float16"), integers(30, 45)
    assert_equal(on(ops.embedding, table, at), table[at])
    at[[20, 44]] = 30
    with pytest.raises(IndexError, match=r"indices\[20\] is 30"), opgen.deferred_checks():
        y = ops.embedding(*on.put((table, at)))
    assert_equal(on.get(y), np.where(at[:, None] < 30, table[at % 30], np.nan))


def test_a_sum_of_a_few_named_terms_needs_no_kernel_of_its_own(on, define):
    op = define("""
        name: along_direction
        inputs:
          points: T[N, 3]
          directions: T[N, 3]
        outputs:
          y: T[N, 3]
        compute: y = directions * sum(points * directions, 1, keepdims=True, where=points != 2)
    """)
    points, directions = whole_numbers((50, 3)), whole_numbers((50, 3), seed=1)
    assert_equal(on(op, points, directions), directions * (points * directions * (points != 2)).sum(1, keepdims=True))
    assert [step.template for step in last_steps(op)] == ["map"]
    assert check_op(op, device=on.name).calls


def test_a_deferred_check_sees_the_index_of_a_term_that_is_left_out(on, define):
    op = define("""
        name: first_two
        inputs:
          table: T[V]
          at: index[N, 3]
        outputs:
          y: T[N]
        compute: y = sum(table[at], 1, where=arange(3) < 2)
    """)
    with pytest.raises(IndexError, match="is 99"), opgen.deferred_checks():
        on(op, normal(4), np.array([[0, 1, 2], [0, 1, 99]]))


def test_nested_short_sums_of_a_long_formula_are_planned(define):
    steps = "; ".join(["z = x", *["z = z * 0.5 + x"] * 90, "y = sum(sum(sum(z, 3), 2), 1)"])
    op = define(f"name: nested\ninputs:\n  x: T[N, 4, 4, 4]\noutputs:\n  y: T[N]\ncompute: {steps}")
    assert_close(op(np.ones((2, 4, 4, 4))), [128, 128])

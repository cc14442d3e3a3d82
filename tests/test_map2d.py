"""Elementwise work in tiles: for operands that run across the rows, and for costly values of a column."""

import numpy as np
import pytest

import opgen
from helpers import assert_close, assert_equal, fresh, integers, last_steps, normal, wide

SHAPES = [(2, 2050), (9, 2049), (17, 4100), (131, 2056), (40, 100), (70, 36), (65, 1000), (264, 64), (1000, 129)]


def tiles(op):
    (step,) = last_steps(op)
    return len(step.work.tiles)


@pytest.mark.parametrize(("rows", "columns"), SHAPES)
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_tiles_of_any_shape(on, rows, columns, dtype):
    op, x = fresh("relu"), normal((columns, rows), dtype).T
    assert_equal(on(op, x, out=np.empty(x.shape, dtype)), np.maximum(x, 0))
    assert tiles(op) == 1


@pytest.mark.parametrize("count", [2, 3, 13])
def test_any_number_of_operands_with_gaps_and_at_any_alignment(on, count):
    xs = [integers(9, (140, 96), seed).astype("float64")[seed % 2 :: 2, seed : seed + 72].T for seed in range(count)]
    op, xs = fresh("eltwise"), [*xs, np.ones((72, 70))]
    assert_equal(on(op, xs), sum(xs))
    assert 1 < tiles(op) <= count


def test_operands_of_several_widths(on, define):
    op = define("""
        name: mixed
        inputs:
          keep: bool[R, C]
          codes: int8[R, C]
          x: T[R, C]
          scale: T[R]
        outputs:
          y: T[R, C]
        compute: y = where(keep, x + codes * scale[:, None], 0)
    """)
    keep, codes, x = normal((80, 48)).T > 0, integers(99, (80, 48)).astype("int8").T, normal((48, 80), "float64")
    scale = 2.0 ** integers(5, 48)
    assert_equal(on(op, keep, codes, x, scale), np.where(keep, x + codes * scale[:, None], 0))
    assert tiles(op) == 2


@pytest.mark.parametrize("axis", [0, 1])
def test_an_operand_that_covers_part_of_the_result(on, define, axis):
    op = define(
        f"{{name: joined, inputs: {{a: T, b: T}}, outputs: {{y: T}}, compute: 'y = concatenate([a, b], {axis})'}}"
    )
    a, b = normal((44, 68)).T, normal((68, 44), seed=1)
    assert_equal(on(op, a, b), np.concatenate([a, b], axis))
    assert tiles(op) == 1


@pytest.mark.parametrize("order", [(2, 1, 0), (2, 0, 1)])
def test_a_costly_value_of_a_column_does_not_displace_a_tile(on, define, order):
    op = define("{name: scaled, inputs: {x: T, w: 'T[C]'}, outputs: {y: T}, compute: y = exp(w) * x}")
    x = normal((64, 48, 40)).transpose(order)
    w = normal(x.shape[-1])
    assert_close(on(op, x, w, out=normal(x.shape)), np.exp(wide(w)) * x)
    assert tiles(op) == 1


def test_transposed_indices_are_checked(on):
    op, x, at = fresh("take_along_axis"), normal((70, 9)), integers(9, (45, 70)).T
    assert_equal(on(op, x, at, out=normal(at.shape)), np.take_along_axis(x, at, 1))
    assert last_steps(op)[-1].template == "map2d"
    at[69, 44] = 9
    with pytest.raises(IndexError, match=r"indices.flat\[3149\] is 9"), opgen.deferred_checks():
        on(op, x, at, out=normal(at.shape))


def test_an_array_plus_its_own_transpose_in_place(on):
    x = normal((100, 100))
    given = on.put(x.copy())
    fresh("eltwise")([given, given.T], out=given)
    assert_equal(on.get(given), x + x.T)


def test_a_costly_float64_formula_on_a_transposed_operand(on):
    op, x = fresh("softplus"), normal((300, 70), "float64").T
    assert_close(on(op, x, out=np.empty(x.shape)), np.logaddexp(0, x))
    assert tiles(op) == 1


def test_a_costly_formula_runs_in_a_loop(on, define):
    formula = "sin(tanh(sin(tanh(x))))"
    op, x = (
        define(f"{{name: costly, inputs: {{x: T}}, outputs: {{y: T}}, compute: y = {formula}}}"),
        normal((300, 70)).T,
    )
    assert_close(on(op, x, out=normal(x.shape)), np.sin(np.tanh(np.sin(np.tanh(wide(x))))))
    settings = last_steps(op)[0].settings
    assert 256 * settings["ITEMS"] * settings["VEC"] < settings["TILE_ROWS"] * settings["TILE_COLUMNS"]


@pytest.mark.parametrize(("rows", "columns"), SHAPES)
@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_rows_share_a_costly_value_of_their_column(on, define, rows, columns, dtype):
    op = define("{name: scaled, inputs: {x: 'T[R, C]', w: 'T[C]'}, outputs: {y: T}, compute: y = x * exp(w)}")
    x, w = normal((rows, columns), dtype), normal(columns, dtype, 1)
    assert_close(on(op, x, w), wide(x) * np.exp(wide(w)))
    assert tiles(op) == 0

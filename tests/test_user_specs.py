"""A new formula needs only YAML, gradient included."""

import contextlib

import numpy as np
import pytest

import opgen
from helpers import assert_close, assert_equal, f32, integers, last_steps, normal
from references import bag_magnitudes, bags


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_a_weighted_bag(on, define, mode):
    op = define("""
        name: weighted_bag
        dtypes: [float16, float32]
        mode: [sum, mean, max]
        inputs:
          weight: T[V, D]
          indices: index[N]
          offsets: offsets[B]
          scale: T[N] = 1
        outputs:
          y: T[B, D]
        compute: |
          rows = weight[indices] * scale[:, None]
          y = segment_reduce(rows, offsets, mode)
    """)
    weight, indices, offsets, dy = (
        normal((7, 4)),
        integers(7, 9),
        np.array([0, 4, 4, 9]),
        normal((3, 4), seed=2),
    )
    for scale in (None, normal(9, seed=1)):
        y, pullback = on.vjp(op, weight, indices, offsets[:-1], scale, mode=mode)
        reference = weight, indices, offsets, mode, scale, None, dy
        for triple in zip([y, *pullback(dy).values()], bags(*reference), bag_magnitudes(*reference), strict=False):
            assert_close(*triple)


def unary(define, formula):
    return define(f"name: f\ninputs:\n  x: T\noutputs:\n  y: T\ncompute: y = {formula}")


def test_softplus_does_not_overflow(on, define):
    y, gradients = on.gradients(unary(define, "softplus(x)"), f32([-200, 0, 200]))
    assert_close(y, [0, np.log(2), 200])
    assert_equal(gradients["x"], [0, 0.5, 1])


def test_what_where_did_not_take_adds_nothing(on, define):
    _, gradients = on.gradients(unary(define, "where(x > 0, x, expm1(x))"), f32([100, 0]))
    assert_equal(gradients["x"], [1, 1])


def test_the_mask_travels_across_a_reduction(on, define):
    op = unary(define, "where(x[:, 0] > 0, sum(log(x), axis=1), 0)")
    assert_equal(on.gradients(op, f32([[1, 2], [0, 0]]))[1]["x"], [[1, 0.5], [0, 0]])


def test_rows_that_are_not_looked_up_get_exactly_nothing(on, define):
    op = define("name: f\ninputs: {t: T, i: index}\noutputs: {y: T}\ncompute: y = log(t)[i]")
    assert_equal(on.gradients(op, f32([0, 2]), np.array([1, 1]))[1]["t"], [0, 1])


def test_a_masked_softmax(on, define):
    x = np.full(5000, -np.inf, np.float32)
    x[-2:] = 0
    assert_equal(on(unary(define, "exp(x - max(x)) / sum(exp(x - max(x)))"), x), [0] * 4998 + [0.5, 0.5])


def test_an_output_named_like_an_input_updates_it(on, define):
    op = define("""
        name: shift_and_count
        inputs:
          x: T[N]
          steps: int64[()]
        outputs:
          x: T[N]
          steps: int64[()]
        compute: |
          x = x[::-1] + steps
          steps = steps + 1
    """)
    x, steps = on.put((np.arange(3000, dtype=np.float32), np.array(5)))
    result = op(x, steps)
    assert result.x is x
    assert_equal(on.get(x), np.arange(3000)[::-1] + 5)
    assert on.get(steps) == 6


@pytest.mark.parametrize(
    "names", ["int threadIdx column NULL", "u w state exp", "live faults VEC idx", "rows dy this x"]
)
def test_no_name_is_special(on, define, names):
    table, indices, offsets, scale = names.split()
    op = define(
        f"""
        name: kernel
        inputs:
          {table}: T[first, entries]
          {indices}: index[row]
          {offsets}: offsets[Kernel]
          {scale}: float = 2
        outputs:
          result: T
        compute: |
          entry = {table}[{indices}] * {scale}
          result = segment_reduce(entry, {offsets})
    """.replace(" NULL:", " 'NULL':")
    )
    y, gradients = on.gradients(op, f32([[1, 2], [3, 4]]), np.array([1, 1, 0]), np.array([0, 2]))
    assert_equal(y, [[12, 16], [2, 4]])
    assert_equal(gradients[table], [[2, 2], [4, 4]])


def test_assertions_on_floats_hold_for_every_call(on, define):
    op = define("""
        name: damp
        inputs:
          x: T
          keep: float = 0.999
        outputs:
          y: T
        compute: |
          assert 0 <= keep < 1, "keep must be below 1"
          y = x * (1 - keep)
    """)
    assert_close(on(op, f32([1000, 2000])), [1, 2])
    with pytest.raises(ValueError, match="damp: keep must be below 1"):
        on(op, f32([1000, 2000]), 1.5)


def test_a_masked_scatter_ignores_any_index_in_both_directions(on, define):
    op = define("""
        name: f
        inputs: {x: T, i: index}
        outputs: {y: T}
        compute: y = scatter_reduce(x, i, 2, where=(i < 2) & (i >= 0))
    """)
    y, gradients = on.gradients(op, f32([1, 2, 4, 8]), np.array([0, 2**40, 1, -100]))
    assert_equal(y, [1, 4])
    assert_equal(gradients["x"], [1, 0, 1, 0])


def test_a_float_scalar_may_choose_a_row(on, define):
    op = define("{name: f, inputs: {x: T, p: float}, outputs: {y: T}, compute: 'y = take(x, where(p > 0.5, 1, 0), 0)'}")
    x = normal((2, 6))
    for p in (0.1, 0.9):
        assert_equal(on(op, x, p), x[round(p)])


def test_fresh_outputs_are_written_while_an_update_is_refused(on, define):
    op = define("""
        name: f
        inputs: {t: T, i: index, total: T}
        outputs: {y: T, total: T}
        compute: |
          y = t[i]
          total = total + y
    """)
    with pytest.raises(IndexError), opgen.deferred_checks():
        y, total = on(op, f32([5, 6]), np.array([1, 2]), f32([1, 1]))
    assert_equal(y, [6, np.nan])
    assert_equal(total, [1, 1])


def test_a_deferred_check_covers_entries_that_no_segment_reads(on, define):
    op = define("""
        name: f
        inputs: {t: T, i: index, o: offsets}
        outputs: {y: T}
        compute: y = segment_reduce(t[i], o, closed=True)
    """)
    with pytest.raises(IndexError), opgen.deferred_checks():
        on(op, f32([5, 6]), np.array([1, 2]), np.array([0, 1]))


def test_a_step_past_two_to_the_31_elements(on, define):
    x = on.xp.zeros(3 * 2**30 + 1, np.int8)
    x[-1] = 7
    op = define("{name: f, inputs: {x: int8}, outputs: {y: int8}, compute: 'y = x[::2**30]'}")
    assert_equal(on.get(op(x)), [0, 0, 0, 7])


@pytest.mark.parametrize("shift", [-7, 0, 1])
def test_everyday_numpy_spellings(on, define, shift):
    op = define("""
        name: f
        inputs: {x: T, shift: int}
        outputs: {y: T}
        compute: |
          first, second = x.T
          y = roll(x[:, [1, 0]], shift, 0).clip(0, 9)
          y -= (first * second)[:, None]
    """)
    x = integers(12, (5, 2)).astype(np.float32)
    assert_equal(on(op, x, shift), np.roll(x[:, [1, 0]], shift, 0).clip(0, 9) - x.prod(1, keepdims=True))


def test_integer_scalars_divide_as_in_python(on, define):
    op = define("{name: f, inputs: {x: T, k: int, m: int}, outputs: {y: T}, compute: y = x + (2 * k + 1) // (2 * m)}")
    assert_equal(on(op, f32([0]), 1, -1), [-2])


@pytest.mark.parametrize(("shape", "size"), [((2,), 0), ((2, 0), 3)])
def test_a_scatter_with_an_empty_result_still_checks_its_indices(on, define, shape, size):
    op = define("{name: f, inputs: {x: T, i: index, n: int}, outputs: {y: T}, compute: 'y = scatter_reduce(x, i, n)'}")
    for checks in (contextlib.nullcontext, opgen.deferred_checks):
        with pytest.raises(IndexError, match=f"out of range for size {size}"), checks():
            on(op, np.ones(shape), np.array([0, 7]), size)
    assert on(op, np.ones((2, 0)), np.array([0, 2]), 3).shape == (3, 0)


def test_a_sum_over_a_fixed_width_stays_inside_an_optimizers_kernel(on, define):
    step = define("""
        name: normalised_step
        inputs:
          weight: T[V, 4]
          g: rows[V, 4]
        outputs:
          weight: T[V, 4]
        compute: weight = weight - g / sum(abs(g), 1, keepdims=True)
    """)
    weight = on(step, np.zeros((3, 4), "float32"), (np.array([1, 1]), f32([[1, 0, 0, 1], [0, 2, 0, 0]])))
    assert_equal(weight, [[0] * 4, [-0.25, -0.5, 0, -0.25], [0] * 4])
    assert [each.template for each in last_steps(step)] == ["check", "few"]

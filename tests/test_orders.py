"""Transposed operands: which results lie in memory as they do, and reductions that follow them."""

import itertools

import numpy as np
import pytest

import opgen
from helpers import ROOT, assert_close, assert_equal, fresh, last_steps, normal, wide
from opgen import ops
from opgen.plan.memory import on_device

SHAPE = (3, 4, 5, 6)
ORDERS = list(itertools.permutations(range(4)))[1::4]


def lying_in(order, array):
    return np.ascontiguousarray(array.transpose(order)).transpose(np.argsort(order))


def steps_of(array):
    return [stride // array.itemsize for stride, size in zip(array.strides, array.shape, strict=True) if size > 1]


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("shape", [SHAPE, (3, 1, 5, 6)])
def test_an_elementwise_result_lies_as_its_operands_do(on, order, shape):
    op, (a, b) = fresh("swiglu"), (lying_in(order, normal(shape, "float16", seed)) for seed in (0, 1))
    y = op(*on.put([a, b]))
    assert steps_of(y) == steps_of(a)
    assert_equal(on.get(y), on(ops.swiglu, a.copy(), b.copy()))
    assert "quotient" not in [each.op for each in on_device(last_steps(op)[0].work.formulas())]


def test_gaps_and_reversed_axes_count_by_their_distance(on):
    x = normal((7, 20)).T[::-2, 1:]
    y = ops.relu(on.put(x))
    assert y.flags.f_contiguous
    assert_equal(on.get(y), np.maximum(x, 0))


def test_other_results_are_contiguous(on):
    x, plain = on.put([normal((7, 9)).T, normal((9, 7))])
    results = ops.eltwise([x, plain]), ops.softmax(x), *ops.add_rms_norm(x, x)
    assert all(each.flags.c_contiguous for each in results)


def test_a_repeated_operand_has_no_say(on):
    x, row = normal((7, 9)).T, np.broadcast_to(normal(7), (9, 7))
    y = ops.eltwise(on.put([row, x]))
    assert y.flags.f_contiguous
    assert_equal(on.get(y), x + row)


def test_one_op_serves_every_order_in_turn(on):
    op = fresh("relu")
    for order in itertools.permutations(range(3)):
        x = lying_in(order, normal((4, 4, 4)))
        y = op(on.put(x))
        assert steps_of(y) == steps_of(x)
        assert_equal(on.get(y), np.maximum(x, 0))


@pytest.mark.parametrize("out_order", [(0, 1), (1, 0)])
def test_out_may_lie_either_way(on, out_order):
    op, x = fresh("relu"), normal((70, 90)).T
    out = on.put(lying_in(out_order, normal(x.shape)))
    op(on.put(x), out=out)
    assert_equal(on.get(out), np.maximum(x, 0))
    assert last_steps(op)[0].template == ("map2d" if out_order == (0, 1) else "map")


def test_an_update_in_place_goes_straight_through_transposed_arrays(on):
    op = opgen.load(ROOT / "examples/specs/adamw_step.yaml")
    arrays = [np.abs(normal((9, 7), seed=seed)).T for seed in range(4)]
    expected = on(opgen.load(ROOT / "examples/specs/adamw_step.yaml"), *(each.copy() for each in arrays), step=3)
    for found, each in zip(on(op, *arrays, step=3), expected, strict=True):
        assert_equal(found, each)
    assert [step.settings["VEC"] for step in last_steps(op)] == [4]


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("axes", [(3,), (1,), (0, 1), (0, 2, 3), (0, 1, 2, 3)])
def test_reductions_over_any_axes_follow_the_order(on, define, order, axes):
    op = define(f"""
        name: summary
        inputs:
          x: T
        outputs:
          total: T
          best: index
          place: index
        compute: |
          total = sum(x, {axes}, where=x > 0)
          best = argmax(round(x), {axes[0]})
          place = argmax(round(x))
    """)
    x = lying_in(order, normal(SHAPE))
    total, best, place = on(op, x)
    assert_close(total, np.maximum(wide(x), 0).sum(axes))
    assert_equal(best, x.round().argmax(axes[0]))
    assert place == x.round().argmax()


def test_the_gradients_of_a_scale_for_each_channel_with_the_channels_last(on):
    op, scale = fresh("eltwise"), normal((8, 1, 1))
    x, dy = (lying_in((0, 2, 3, 1), normal((3, 8, 5, 7), seed=seed)) for seed in (0, 1))
    dx, dscale = opgen.vjp(op, on.put([x, scale]), mode="prod")[1](on.put(dy))["xs"]
    assert steps_of(dx) == steps_of(x)
    assert_close(on.get(dx), wide(dy) * scale)
    terms = wide(dy) * x
    assert_close(on.get(dscale), *(each.sum((0, 2, 3))[:, None, None] for each in (terms, np.abs(terms))))
    assert [step.settings["VEC"] for step in last_steps(op)] == [4]


def test_a_sum_over_a_transposed_operand_reads_it_once_and_in_vectors(on, define):
    op = define("{name: total, inputs: {x: 'T[R, C]'}, outputs: {y: 'T[()]'}, compute: y = sum(x)}")
    x = normal((500, 70)).T
    assert_close(on(op, x), wide(x).sum(), np.abs(x).sum())
    assert [(step.template, step.settings["RUN"]) for step in last_steps(op)] == [("segments", 4)]

"""Plans that only large arrays get, run here on small ones by lowering the sizes that they start at."""

import numpy as np
import pytest

import opgen
from helpers import ROOT, assert_close, fresh, last_steps, normal, wide
from opgen import resources
from opgen.plan import column_sums, planner, staging
from opgen.plan.memory import on_device
from opgen.testing import check_op


@pytest.mark.parametrize(("rows", "width"), [(2, 8), (70, 3), (131, 100), (50, 2052)])
def test_a_norm_sums_its_weight_gradients_while_it_reads_the_rows(on, monkeypatch, rows, width):
    monkeypatch.setattr(column_sums, "FEWEST_ELEMENTS", 0)
    op, x, dy = fresh("layer_norm"), normal((rows, width)), normal((rows, width), "float32", 1)
    gradients = on.vjp(op, x, normal(width), normal(width))[1](dy)
    assert any(store.sums_rows for store in last_steps(op)[0].work.stores)
    centred = wide(x) - wide(x).mean(1, keepdims=True)
    scale = 1 / np.sqrt((centred**2).mean(1, keepdims=True) + 1e-5)
    magnitude = np.abs(dy) * (np.abs(x) + np.abs(x).mean(1, keepdims=True)) * scale
    assert_close(gradients["weight"], (dy * centred * scale).sum(0), magnitude.sum(0))
    assert_close(gradients["bias"], wide(dy).sum(0), np.abs(dy).sum(0))


@pytest.mark.parametrize("axis", [0, 1])
def test_a_transposed_operand_of_a_reduction_is_copied_first(on, monkeypatch, axis):
    monkeypatch.setattr(staging, "FEWEST_ELEMENTS", 0)
    op, x = fresh("logsumexp"), normal((100, 72)).T
    assert_close(on(op, x, axis), np.log(np.exp(wide(x)).sum(axis)))
    assert last_steps(op)[0].template == "map"


@pytest.mark.parametrize(("length", "dtype"), [(32771, "float16"), (32770, "float32"), (40001, "float64")])
def test_long_rows_of_odd_length_move_in_vectors(on, define, length, dtype):
    op = define("""
        name: long_rows
        inputs:
          x: T[R, C]
          other: T[R, C]
          weight: T[C]
        outputs:
          y: T[R, C]
          best: index[R]
        compute: |
          y = weight * other + sum(exp(x - max(x, 1, keepdims=True)), 1, keepdims=True)
          best = argmax(x * other, 1)
    """)
    x, other, weight = normal((97, length), dtype), normal((97, length), dtype, 1), normal(length, dtype, 2)
    # The ends are where an element could be lost.
    x[::2, 0], x[1::2, -1] = 9, 9
    y, best = on(op, x, other, weight)
    total = np.exp(wide(x) - 9).sum(1, keepdims=True)
    assert_close(y, wide(weight) * other + total, np.abs(wide(weight) * other) + total)
    assert best.tolist() == (wide(x) * other).argmax(1).tolist()
    assert [step.settings["ragged"] for step in last_steps(op)] == [True]


@pytest.mark.parametrize("length", [40000, 40002, 70001])
def test_few_long_rows_are_spread_over_blocks(on, define, length):
    op = define("""
        name: summary
        inputs:
          x: T[R, C]
        outputs:
          total: T[R]
          best: index[R]
        compute: |
          total = sum(exp(x - max(x, 1, keepdims=True)), 1)
          best = argmax(x, 1)
    """)
    x = normal((3, length))
    total, best = on(op, x)
    assert_close(total, np.exp(wide(x) - x.max(1, keepdims=True)).sum(1))
    assert best.tolist() == x.argmax(1).tolist()


@pytest.mark.parametrize("name", ["softmax_bag", "layer_norm", "rowwise_adagrad"])
def test_ops_with_64_bit_addresses(on, monkeypatch, name):
    monkeypatch.setattr(planner, "NARROW_LIMIT", 0)
    assert check_op(resources.SPECS / f"{name}.yaml", device=on.name).calls


def test_costly_values_that_many_rows_share_are_computed_once(on, monkeypatch):
    monkeypatch.setattr(staging, "FEWEST_ELEMENTS", 0)
    monkeypatch.setattr(staging, "FEWEST_REPEATS", 2)
    op = opgen.load(ROOT / "examples/specs/rope.yaml")
    assert check_op(op, device=on.name).calls
    on(op, normal((2, 5, 4, 6)), np.arange(5))
    assert not {"sin", "cos", "power"} & {each.op for each in on_device(last_steps(op)[-1].work.formulas())}


@pytest.mark.parametrize(("rows", "width"), [(70, 3), (131, 100), (50, 2052)])
def test_a_map_sums_the_gradient_of_a_bias_while_it_reads_the_rows(on, monkeypatch, rows, width):
    monkeypatch.setattr(column_sums, "FEWEST_ELEMENTS", 0)
    op, x, scale, dy = fresh("eltwise"), normal((rows, width)), normal(width), normal((rows, width), "float32", 1)
    dx, dscale = on.vjp(op, [x, scale], mode="prod")[1](dy)["xs"]
    assert [step.template for step in last_steps(op)] == ["rows", "segments"]
    assert_close(dx, wide(dy) * scale)
    assert_close(dscale, (wide(dy) * x).sum(0), np.abs(dy * x).sum(0))


def test_narrow_rows_from_several_lookups_are_made_before_they_are_scattered(on, monkeypatch):
    monkeypatch.setattr(staging, "FEWEST_ELEMENTS", 0)
    op = opgen.load(ROOT / "examples/specs/spring_forces.yaml")
    on(op, normal((9, 3)), np.arange(40).reshape(20, 2) % 9, normal(20))
    scatters = [step.work for step in last_steps(op) if step.template == "few"]
    assert [sum(each.op == "load" for each in on_device([work.accumulators[0].value])) for work in scatters] == [1, 1]
    assert check_op(op, device=on.name).calls

"""Row-sparse gradients, and optimizers that run inside the backward reduction."""

import contextlib
import functools

import numpy as np
import pytest

import opgen
import optimizer_formulas
from helpers import assert_close, assert_equal, integers, normal, wide
from opgen import dtypes, ops
from opgen.graph.assumptions import assuming, peek
from opgen.op import op_of
from optimizer_formulas import FORMULAS, zero_state
from references import bags, scattered


def bag_step(on, name, arrays, indices, offsets, dy, options=None, **settings):
    """One fused step on `arrays`, which are on the device."""
    _, pullback = opgen.vjp(ops.embedding_bag, arrays["weight"], *on.put([indices, offsets]), **options or {})
    assert pullback(on.put(dy), update={"weight": functools.partial(getattr(ops, name), **arrays, **settings)}) == {}


def follow_formula(on, name, rows, width, count, steps, options=None):
    start = {"weight": normal((rows, width)), **zero_state(name, rows, width)}
    expected, arrays = [wide(each) for each in start.values()], on.put(start)
    for step in range(1, steps + 1):
        indices = np.minimum(integers(rows, count, step), integers(rows, count, step + 500)) // 2
        offsets, dy = np.arange(0, count + 1, 4), normal((count // 4, width), seed=step)
        mode, pad = (options or {}).get("mode", "sum"), (options or {}).get("padding_idx")
        gradient = bags(on.get(arrays["weight"]), indices, offsets, mode, pad=pad, dy=dy)[1]
        touched = gradient.any(1) if mode == "max" else np.setdiff1d(indices, [pad or -1])
        optimizer_formulas.apply(name, expected, gradient, touched, step, 0.05)
        bag_step(
            on,
            name,
            arrays,
            indices,
            offsets[:-1],
            dy,
            options,
            lr=0.05,
            **{"step": step} if name == "lazy_adam" else {},
        )
    for actual, exact in zip(on.get(arrays).values(), expected, strict=True):
        np.testing.assert_allclose(actual, exact, rtol=2e-5, atol=2e-5)
    assert_equal(on.get(arrays["weight"])[rows // 2 :], normal((rows, width))[rows // 2 :])


@pytest.mark.parametrize("name", FORMULAS)
def test_an_optimizer_follows_its_formula_for_100_steps(on, name):
    follow_formula(on, name, 60, 12, 24, 100)


@pytest.mark.parametrize(
    ("width", "count"), [(1, 40), (3, 6000), (37, 40), (128, 6000), (130, 40), (300, 40), (1024, 40)]
)
def test_a_row_wise_optimizer_at_any_width(on, width, count):
    follow_formula(on, "rowwise_adagrad", 90, width, count, 2)


@pytest.mark.parametrize("options", [{"mode": "mean", "padding_idx": 1}, {"mode": "max"}], ids=str)
def test_rows_without_a_gradient_keep_their_state(on, options):
    follow_formula(on, "lazy_adam", 20, 4, 24, 5, options)


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize("width", [64, 100, 130])
def test_a_fused_step_stores_no_gradient(name, width):
    op, rows, count = opgen.load(opgen.resources.SPECS / "embedding_bag.yaml"), 20000, 5000
    arrays = {"weight": normal((rows, width), "float16"), **zero_state(name, rows, width)}
    _, pullback = opgen.vjp(op, arrays["weight"], integers(rows, count), np.arange(0, count, 5), padding_idx=0)
    step = functools.partial(getattr(ops, name), **arrays, seed=1, **{"step": 1} if name == "lazy_adam" else {})
    pullback(normal((count // 5, width), "float16"), update={"weight": step})
    ((routine, _),) = op_of(op).backward.requests.values()
    (program,) = (each.loaded.program for each in routine.prepared.values())
    assert [kernel.step.template for kernel in program.kernels] == ["check", "sort", "runs"]
    with assuming(program.assumptions):
        assert sum(map(peek, program.plan.scratch.values())) < count * width * 4 / 4


@pytest.mark.parametrize("dtype", dtypes.HALVES)
@pytest.mark.parametrize("start", [1.0, -3.0, 0.0])
def test_a_half_table_keeps_updates_far_below_its_spacing(on, dtype, start):
    spacing = float(opgen.oracle.ulp(np.float64(start), dtype)) if start or dtype == "float16" else 2.0**-100

    def trained(first_seed):
        weight = on.put(np.full((2, 4096), start, dtypes.NUMPY[dtype]))
        gradient = on.put([np.array([1]), np.ones((1, 4096), np.float32)])
        for step in range(100):
            ops.sgd(weight, gradient, -np.copysign(spacing, start) / 50, first_seed + step)
        return wide(on.get(weight))

    weight = trained(1)
    assert (weight[0] == start).all()
    assert abs(weight[1] - start).mean() / spacing == pytest.approx(2, rel=0.05)
    assert (weight == trained(1)).all() and (weight != trained(1000)).any()


def test_a_seed_that_is_used_again_does_not_bias_an_element(on):
    weight, total = on.put(np.full((1, 256), 1.5, np.float16)), 0
    for step in range(400):
        gradient = (1 + normal((1, 256), seed=step) / 10) * 2.0**-10 / 10
        ops.sgd(weight, on.put([np.array([0]), gradient]), 1.0, 7)
        total += gradient
    # A fair coin that comes up one time in ten has this spread over 400 throws.
    assert np.std((1.5 - wide(on.get(weight)) - total) / 2.0**-10) == pytest.approx(6, rel=0.2)


def test_a_half_table_needs_a_seed():
    with pytest.raises(ValueError, match="needs a seed"):
        ops.sgd(np.ones((2, 2), np.float16), (np.array([0]), np.ones((1, 2))))


@pytest.mark.parametrize("count", [40, 6000])
@pytest.mark.parametrize("checks", [contextlib.nullcontext, opgen.deferred_checks])
def test_a_step_with_a_bad_index_changes_nothing(on, checks, count):
    start = {"weight": normal((50, 8)), "accum": np.ones(50, np.float32)}
    arrays, indices = on.put({name: each.copy() for name, each in start.items()}), integers(50, count)
    indices[-1] = 50
    saved = {"weight": arrays["weight"], "indices": on.put(indices)}
    with pytest.raises(IndexError, match=rf"indices\[{count - 1}\] is 50"), checks():
        update = {"weight": functools.partial(ops.rowwise_adagrad, **arrays)}
        opgen.backward(ops.embedding, saved, on.put(normal((count, 8))), update=update)
    for name, before in start.items():
        assert_equal(on.get(arrays[name]), before)


def test_other_gradients_see_the_table_before_its_update(on):
    table, indices, scales, dy = normal((9, 8)), integers(9, 30), normal(30), normal((2, 8))
    weight = on.put(table.copy())
    _, pullback = opgen.vjp(ops.embedding_bag, weight, *on.put([indices, np.array([0, 11]), scales]))
    gradients = pullback(on.put(dy), update={"weight": functools.partial(ops.sgd, weight, lr=1.0)}, scale=0.5)
    _, d_table, d_scales = bags(table, indices, [0, 11, 30], scales=scales, dy=dy)
    np.testing.assert_allclose(on.get(gradients["per_sample_weights"]), d_scales / 2, atol=1e-5)
    np.testing.assert_allclose(on.get(weight), table - d_table / 2, atol=1e-5)


PAIRS = """
    name: pairs
    inputs:
      table: T[V, D]
      left: index[N]
      right: index[N]
    outputs:
      y: T[N]
    compute: |
      y = sum(table[left] * table[right], 1)
"""
TRUST = """
    name: trust
    dtypes: [float32]
    inputs:
      table: T[V, D]
      g: rows[V, D]
      visits: int64[V]
    outputs:
      table: T[V, D]
      visits: int64[V]
    compute: |
      visits += 1
      table -= 0.1 / visits[:, None] * g * sqrt(sum(table ** 2, 1, keepdims=True) / sum(g ** 2, 1, keepdims=True))
"""


@pytest.mark.parametrize("reads_twice", [False, True])
def test_a_users_optimizer_on_a_users_op(on, define, reads_twice):
    table, left, right = normal((30, 6)), integers(9, 20), integers(14, 20, 1)
    op, indices = (define(PAIRS), [left, right]) if reads_twice else (ops.embedding, [left])
    arrays = on.put({"table": table.copy(), "visits": np.ones(30, np.int64)})
    y, pullback = opgen.vjp(op, arrays["table"], *on.put(indices))
    dy = on.put(normal(y.shape))
    ((name, g),) = on.get(pullback(dy)).items()
    pullback(dy, update={name: functools.partial(define(TRUST), **arrays)})
    rows, expected = np.unique(indices), wide(table)
    expected[rows] -= 0.05 * g[rows] * (np.linalg.norm(table[rows], axis=1) / np.linalg.norm(g[rows], axis=1))[:, None]
    np.testing.assert_allclose(on.get(arrays["table"]), expected, atol=1e-6)
    assert on.get(arrays["visits"]).tolist() == [1 + (row in rows) for row in range(30)]


@pytest.mark.parametrize(("rows", "count"), [(1, 3), (7, 0), (7, 1), (300, 50), (3000, 9000)])
def test_a_sparse_gradient_has_each_row_once(on, rows, count):
    indices, dy = integers(rows, count), normal((count, 5))
    _, pullback = on.vjp(ops.embedding, normal((rows, 5)), indices + 1, normal(5), index_base=1)
    gradients = pullback(dy, sparse=["weight"])
    assert isinstance(gradients["weight"], opgen.Rows) and gradients["bias"].shape == (5,)
    assert gradients["weight"].indices.tolist() == np.unique(indices).tolist()
    expected, magnitude = (scattered(rows, indices, each)[np.unique(indices)] for each in (dy, np.abs(dy)))
    assert_close(gradients["weight"].values, expected, magnitude)


def test_sparse_gradients_of_other_formulas_agree_with_dense_ones(on, define):
    table, left, right, offsets = normal((40, 6)), integers(30, 20), integers(20, 20, 1), np.array([0, 7, 7])
    calls = [
        (define(PAIRS), [left, right], {}),
        (ops.embedding, [left], {"padding_idx": int(left[0]), "scale_grad_by_freq": True}),
        (ops.embedding_bag, [left, offsets], {"mode": "max"}),
        (ops.softmax_bag, [left, offsets, normal(20)], {}),
        (ops.message_passing, [left, right], {"mode": "mean"}),
    ]
    for op, arrays, options in calls:
        y, pullback = on.vjp(op, table, *arrays, **options)
        name = op_of(op).names[0]
        dense, rows = pullback(normal(y.shape))[name], pullback(normal(y.shape), sparse=name)[name]
        assert rows.indices.tolist() == np.flatnonzero(dense.any(1)).tolist()
        np.testing.assert_allclose(rows.values, dense[rows.indices], atol=1e-6)


def test_a_dense_gradient_cannot_be_sparse_or_update():
    x = normal((4, 4))
    _, pullback = opgen.vjp(ops.softmax, x)
    for use in ({"sparse": ["x"]}, {"update": {"x": functools.partial(ops.sgd, x)}}):
        with pytest.raises(ValueError, match="gradient of x is dense"):
            pullback(x, **use)
    with pytest.raises(TypeError, match="partial"):
        pullback(x, update={"x": ops.sgd})

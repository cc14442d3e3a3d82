import functools

import numpy as np
import pytest

import opgen
from helpers import FLOATS, assert_close, assert_equal, f32, finite_differences, normal, wide
from opgen.ops import eltwise, hard_sigmoid

FOLDS = {"sum": np.add, "prod": np.multiply, "max": np.maximum}


@pytest.mark.parametrize("dtype", FLOATS)
def test_hard_sigmoid_matches_numpy(on, dtype):
    x, dy = normal((37, 61), dtype) * np.array(3).astype(dtype), normal((37, 61), dtype, 1)
    y, pullback = on.vjp(hard_sigmoid, x, 0.3, 0.4)
    assert y.dtype == x.dtype
    assert_close(y, np.clip(0.3 * wide(x) + 0.4, 0, 1), 0.3 * np.abs(wide(x)) + 0.4)
    assert_close(pullback(dy)["x"], np.where((wide(y) > 0) & (wide(y) < 1), 0.3 * wide(dy), 0))


def test_hard_sigmoid_at_corners_and_nan(on):
    y, gradients = on.gradients(hard_sigmoid, f32([-4, -2, 0, 1, 2, np.nan]), 0.25, 0.5)
    assert_equal(y, [0, 0, 0.5, 0.75, 1, np.nan])
    assert_equal(gradients["x"], [0, 0, 0.25, 0.25, 0, 0])


def test_hard_sigmoid_in_place_keeps_its_gradient(on):
    x = on.put(f32([-4, 0, 1]))
    y, pullback = opgen.vjp(hard_sigmoid, x, 0.25, out=x)
    assert y is x
    assert_equal(on.get(x), [0, 0.5, 0.75])
    assert_equal(on.get(pullback(on.put(f32([1, 1, 1])))["x"]), [0, 0.25, 0.25])


@pytest.mark.parametrize("alpha", [3, 3.0, np.float32(3), np.float64(3), np.int8(3)])
def test_any_kind_of_number_is_a_float_scalar(on, alpha):
    assert_equal(on(hard_sigmoid, f32([0.125, -0.125]), alpha), [0.875, 0.125])


def test_a_numpy_string_is_a_choice(on):
    assert_equal(on(eltwise, [f32([2, 3]), f32([4, 5])], mode=np.str_("prod")), [8, 15])


@pytest.mark.parametrize("mode", FOLDS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_eltwise_matches_numpy(on, dtype, mode):
    xs, dy = [normal((19, 23), dtype, seed) for seed in range(3)], normal((19, 23), dtype, 9)
    stacked = wide(xs)
    y, pullback = on.vjp(eltwise, xs, mode=mode)
    assert_close(y, FOLDS[mode].reduce(stacked), np.abs(stacked).sum(0) if mode == "sum" else None)
    for at, gradient in enumerate(pullback(dy)["xs"]):
        factor = {"sum": 1, "prod": np.delete(stacked, at, 0).prod(0), "max": stacked.argmax(0) == at}[mode]
        assert_close(gradient, wide(dy) * factor)


@pytest.mark.parametrize("mode", FOLDS)
def test_eltwise_gradients_match_finite_differences_when_broadcasting(on, mode):
    xs = [normal(shape, "float64", seed) for seed, shape in enumerate([(3, 4), (4,), (3, 1), ()])]
    coeffs = [2.0, -1.0, 0.5, 3.0] if mode == "sum" else None
    dy = normal((3, 4), "float64", 7)
    gradients = on.vjp(eltwise, xs, coeffs, mode=mode)[1](dy)["xs"]
    for at, x in enumerate(xs):

        def reference(changed, at=at):
            terms = [c * each for c, each in zip(coeffs or [1] * 4, [*xs[:at], changed, *xs[at + 1 :]], strict=True)]
            return functools.reduce(FOLDS[mode], terms)

        np.testing.assert_allclose(gradients[at], finite_differences(reference, x, dy), atol=1e-7)


def test_eltwise_rounds_once(on):
    assert_equal(on(eltwise, [np.array([value], np.float16) for value in (2048, 1, 1, 1, 1)]), [2052])


def test_product_has_a_gradient_at_zero(on):
    _, gradients = on.gradients(eltwise, [f32([0, 2, 0]), f32([3, 0, 0]), f32([4, 5, 6])], mode="prod")
    assert_equal(gradients["xs"], [[12, 0, 0], [0, 10, 0], [0, 0, 0]])


def test_max_passes_nan_and_gives_ties_to_the_first(on):
    y, gradients = on.gradients(eltwise, [f32([1, np.nan, 2]), f32([1, 5, np.nan])], mode="max")
    assert_equal(y, [1, np.nan, np.nan])
    assert_equal(gradients["xs"], [[1, 1, 0], [0, 0, 1]])


def test_subnormals_survive(on):
    assert_equal(on(eltwise, [f32([2.0**-126])], [0.5]), [2.0**-127])


def test_a_long_list_works(on):
    assert_equal(on(eltwise, [f32([at, 1]) for at in range(100)]), [4950, 100])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_half_value_rounds_as_numpy_does(on, dtype):
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        for factor in (1.0, 0.3, 1.5, 2.0**-7):
            assert_equal(on(eltwise, [x], [factor]), (x.astype(np.float32) * np.float32(factor)).astype(dtype))


def test_eltwise_refuses_bad_lists(on):
    x = f32([1, 2])
    with pytest.raises(ValueError, match="coeffs needs mode='sum'"):
        on(eltwise, [x, x], [1.0, 2.0], mode="max")
    with pytest.raises(ValueError, match="lengths 1 and 2"):
        on(eltwise, [x, x], [1.0])
    with pytest.raises(ValueError, match="at least one array"):
        on(eltwise, [])
    with pytest.raises(ValueError, match=r"\(2,\) and \(3,\) do not broadcast"):
        on(eltwise, [x, f32([1, 2, 3])])

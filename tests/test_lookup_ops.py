import numpy as np
import pytest

import opgen
from helpers import FLOATS, assert_close, assert_equal, f32, finite_differences, integers, normal, wide
from opgen import dtypes
from opgen.ops import embedding, gather
from references import scattered

W = f32([[1, 2], [3, 4], [5, 6], [7, 8]])


@pytest.mark.parametrize("base", [0, 1])
@pytest.mark.parametrize("dtype", FLOATS)
def test_embedding_matches_numpy(on, dtype, base):
    weight, bias, indices = normal((50, 24), dtype), normal(24, dtype, 1), integers(50, (7, 33))
    dy = normal((7, 33, 24), dtype, 2)
    y, pullback = on.vjp(embedding, weight, indices + base, bias, index_base=base)
    assert_close(y, wide(weight)[indices] + wide(bias))
    gradients = pullback(dy)
    assert_close(gradients["weight"], scattered(50, indices, dy), scattered(50, indices, np.abs(dy)))
    assert_close(gradients["bias"], wide(dy).sum((0, 1)), np.abs(wide(dy)).sum((0, 1)))


def test_embedding_gradients_match_finite_differences(on):
    weight, bias, indices = normal((5, 3), "float64"), normal(3, "float64", 1), np.array([4, 0, 4, 2])
    dy = normal((4, 3), "float64", 2)
    gradients = on.vjp(embedding, weight, indices, bias)[1](dy)
    np.testing.assert_allclose(
        gradients["weight"], finite_differences(lambda w: w[indices] + bias, weight, dy), atol=1e-8
    )
    np.testing.assert_allclose(
        gradients["bias"], finite_differences(lambda b: weight[indices] + b, bias, dy), atol=1e-8
    )


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "uint64", "float16", "float64"])
def test_embedding_takes_any_index_dtype(on, dtype):
    assert_equal(on(embedding, W, np.array([3, 0]).astype(dtype)), W[[3, 0]])


def test_a_single_index_gives_a_single_row(on):
    y, gradients = on.gradients(embedding, W, np.array(2))
    assert_equal(y, [5, 6])
    assert_equal(gradients["weight"], [[0, 0], [0, 0], [1, 1], [0, 0]])


@pytest.mark.parametrize(("padding_idx", "base", "row"), [(1, 0, 1), (-1, 0, 3), (1, 1, 0), (-1, 1, 3)])
def test_the_padding_row_is_returned_and_gets_no_gradient(on, padding_idx, base, row):
    y, pullback = on.vjp(embedding, W, np.arange(4) + base, padding_idx=padding_idx, index_base=base)
    dy = np.ones_like(W)
    dy[row] = np.nan
    assert_equal(y, W)
    assert_equal(pullback(dy)["weight"], np.nan_to_num(dy))


@pytest.mark.parametrize(("padding_idx", "base"), [(4, 0), (-5, 0), (0, 1), (5, 1)])
def test_padding_idx_must_be_a_row(on, padding_idx, base):
    with pytest.raises(ValueError, match="padding_idx is not a row"):
        on(embedding, W, np.array([1]), padding_idx=padding_idx, index_base=base)


@pytest.mark.parametrize("padding_idx", [None, 0])
def test_embedding_scales_by_frequency(on, padding_idx):
    _, pullback = on.vjp(embedding, W, np.array([1, 1, 3, 0]), scale_grad_by_freq=True, padding_idx=padding_idx)
    first = 0 if padding_idx == 0 else 7
    assert_equal(pullback(f32([[1, 1], [2, 2], [5, 5], [7, 7]]))["weight"][:, 0], [first, 1.5, 0, 5])


@pytest.mark.parametrize("width", [1, 3, 5, 1025, 4099])
def test_odd_widths(on, width):
    weight, indices, dy = normal((9, width), "float16"), integers(9, 41), normal((41, width), "float16", 1)
    y, pullback = on.vjp(embedding, weight, indices)
    assert_equal(y, weight[indices])
    assert_close(pullback(dy)["weight"], scattered(9, indices, dy), scattered(9, indices, np.abs(dy)))


@pytest.mark.parametrize(
    ("rows", "count", "width", "power"),
    [
        (3, 4096, 4, 1),
        (1024, 4097, 4, 1),
        (5000, 30000, 4, 6),
        (2**20 + 5, 110000, 4, 3),
        (7, 120000, 1, 9),
        (300, 9000, 132, 4),
    ],
)
def test_table_gradients_are_right_for_any_size_and_skew(on, rows, count, width, power):
    indices = (np.random.default_rng(0).random(count) ** power * rows).astype(np.int64) * 11 % rows
    dy = normal((count, width))
    _, pullback = on.vjp(embedding, np.zeros((rows, width), np.float32), indices)
    gradient = pullback(dy)["weight"]
    assert_close(gradient, scattered(rows, indices, dy), scattered(rows, indices, np.abs(dy)))
    assert pullback(dy)["weight"].tobytes() == gradient.tobytes()


@pytest.mark.parametrize("dtype", dtypes.HALVES)
def test_half_gradients_accumulate_in_float32(on, dtype):
    _, gradients = on.gradients(embedding, np.zeros((2, 8), dtype), np.zeros(4096, np.int64), np.zeros(8, dtype))
    assert_equal(gradients["weight"], [[4096] * 8, [0] * 8])
    assert_equal(gradients["bias"], [4096] * 8)


def test_the_bias_gradient_of_a_large_batch(on):
    dy = normal((40000, 8))
    _, pullback = on.vjp(embedding, normal((2, 8)), np.zeros(40000, np.int64), normal(8))
    gradients = pullback(dy, wrt=["bias"])
    assert list(gradients) == ["bias"]
    assert_close(gradients["bias"], wide(dy).sum(0), np.abs(wide(dy)).sum(0))


def test_a_lookup_copies_bits(on):
    table = np.array([[0x7C01, 0xFE55, 0x8000, 0x0001]], np.uint16).view(np.float16)
    assert on(embedding, table, np.array([0]), padding_idx=0).tobytes() == table.tobytes()


@pytest.mark.parametrize("base", [0, 1])
@pytest.mark.parametrize("dtype", [*FLOATS, "bool", "int8", "uint8", "int16", "int32", "int64"])
def test_gather_matches_numpy(on, dtype, base):
    x, indices = (integers(5, (6, 7, 16)) % (2 if dtype == "bool" else 5)).astype(dtype), integers(7, (2, 5))
    y = on(gather, x, indices + base, axis=1, index_base=base)
    assert y.dtype == x.dtype
    assert_equal(y, np.take(x, indices, 1))


@pytest.mark.parametrize("axis", [0, 1, 2, -1])
def test_gather_gradients_match_finite_differences(on, axis):
    x, indices = normal((3, 4, 5), "float64"), np.array([[2, 0], [2, 2]])
    y, pullback = on.vjp(gather, x, indices, axis=axis)
    dy = normal(y.shape, "float64", 1)
    assert_equal(y, np.take(x, indices, axis))
    np.testing.assert_allclose(
        pullback(dy)["x"], finite_differences(lambda x: np.take(x, indices, axis), x, dy), atol=1e-8
    )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "int8", "int64"])
def test_gather_adds_over_repeats(on, dtype):
    saved = on.put({"x": np.zeros(4, dtype), "indices": np.array([2, 0, 2, 2])})
    gradient = on.get(opgen.backward(gather, saved, on.put(np.array([1, 2, 4, 8]).astype(dtype))))["x"]
    assert gradient.dtype == dtype
    assert_equal(gradient, [2, 0, 13, 0])


@pytest.mark.parametrize("base", [0, 1])
def test_gather_wraps_only_when_asked(on, base):
    x, indices = f32([10, 20, 30]), np.array([-1, base, -3])
    assert_equal(on(gather, x, indices, wrap_negative=True, index_base=base), [30, 10, 10])
    with pytest.raises(IndexError, match=r"indices\[0\] is -1"):
        on(gather, x, indices, index_base=base)
    with pytest.raises(IndexError, match=r"indices\[1\] is -4"):
        on(gather, x, np.array([1, -4]), wrap_negative=True, index_base=base)


def test_zero_is_no_index_under_base_one_even_when_wrapping(on):
    with pytest.raises(IndexError, match=r"indices\[0\] is 0"):
        on(gather, f32([10, 20]), np.array([0]), wrap_negative=True, index_base=1)


def test_gather_checks_its_axis(on):
    with pytest.raises(ValueError, match="axis 2 is out of range"):
        on(gather, W, np.array([0]), axis=2)


@pytest.mark.parametrize(("rows", "width", "count"), [(4, 2, 0), (4, 0, 3), (0, 2, 0)])
def test_empty_sizes(on, rows, width, count):
    weight = np.ones((rows, width), np.float32)
    y, gradients = on.gradients(embedding, weight, np.zeros(count, np.int64), np.ones(width, np.float32))
    assert y.shape == (count, width)
    assert_equal(gradients["weight"], np.zeros((rows, width)))
    assert_equal(gradients["bias"], np.zeros(width))


def test_a_row_past_two_to_the_31_elements(on):
    # Untouched pages of zeros cost no memory on the host, so there the gradient goes `into` such an array.
    weight = on.xp.zeros((2**21 + 1, 1024), np.float16)
    weight[-1] = 3
    y, pullback = opgen.vjp(embedding, weight, on.put(np.array([2**21], np.int32)))
    assert_equal(on.get(y), np.full((1, 1024), 3))
    pullback(y, into={"weight": weight})
    assert_equal(on.get(weight[-2:]), [[0] * 1024, [6] * 1024])


def test_a_dense_gradient_past_two_to_the_31_elements(gpu):
    y, pullback = opgen.vjp(embedding, gpu.xp.ones((2**21 + 1, 1024), np.float16), gpu.put(np.array([2**21], np.int32)))
    gradient = pullback(y)["weight"]
    assert gradient[-1].min() == 1
    assert not gradient[:-1].any()

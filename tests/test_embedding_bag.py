import numpy as np
import pytest

from helpers import FLOATS, assert_close, assert_equal, f32, finite_differences, integers, normal
from opgen.ops import embedding_bag
from references import bag_magnitudes, bags

W = f32([[1, 2], [3, 4], [5, 6], [7, 8]])
MODES = ["sum", "mean", "max"]


def closed(on, weight, indices, offsets, *more, **options):
    arrays = (np.array(each, np.int64) for each in (indices, offsets))
    return on.gradients(embedding_bag, weight, *arrays, *more, include_last_offset=True, **options)


def compare_with_numpy(on, weight, lengths, mode="sum", base=0, weighted=False, pad=None):
    offsets = np.cumsum([0, *lengths])
    indices = integers(len(weight), offsets[-1])
    dtype = weight.dtype.name
    scales = normal(offsets[-1], dtype, 1) if weighted else None
    dy = normal((len(lengths), weight.shape[1]), dtype, 2)
    padding_idx = None if pad is None else pad + base
    y, pullback = on.vjp(
        embedding_bag,
        weight,
        indices + base,
        offsets[:-1] + base,
        scales,
        mode=mode,
        index_base=base,
        padding_idx=padding_idx,
    )
    reference = weight, indices, offsets, mode, scales, pad, dy
    results = [y, *pullback(dy).values()]
    assert len(results) == 2 + weighted
    for actual, expected, magnitude in zip(results, bags(*reference), bag_magnitudes(*reference), strict=False):
        assert actual.dtype == weight.dtype
        assert_close(actual, expected, magnitude)


@pytest.mark.parametrize("base", [0, 1])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", FLOATS)
def test_bags_match_numpy(on, dtype, mode, base):
    compare_with_numpy(on, normal((40, 16), dtype), [3, 0, 1, 700, 17, 0], mode, base)


@pytest.mark.parametrize("mode", MODES)
def test_weighted_and_padded_bags_match_numpy(on, mode):
    compare_with_numpy(on, normal((6, 12)), integers(9, 50), mode, base=1, weighted=True, pad=2)


@pytest.mark.parametrize("width", [1, 3, 5, 1025, 4099])
def test_odd_widths(on, width):
    compare_with_numpy(on, normal((11, width)), [2, 0, 130, 5])


@pytest.mark.parametrize("mode", ["sum", "max"])
@pytest.mark.parametrize(
    "lengths",
    [
        [40000],
        [5, 21000, 0, 1024, 3, 9000],
        np.random.default_rng(0).lognormal(2, 1.7, 900).astype(int),
        [300] * 70,
    ],
    ids=["one", "mixed", "ragged", "medium"],
)
def test_long_bags(on, lengths, mode):
    compare_with_numpy(on, normal((3000, 64)), lengths, mode)


@pytest.mark.parametrize("mode", MODES)
def test_gradients_match_finite_differences(on, mode):
    weight, scales, dy = normal((5, 3), "float64"), normal(6, "float64", 1), normal((3, 3), "float64", 2)
    indices, offsets = np.array([4, 0, 4, 2, 1, 4]), np.array([0, 4, 4, 6])
    gradients = on.vjp(embedding_bag, weight, indices, offsets[:-1], scales, mode=mode)[1](dy)
    by_weight = finite_differences(lambda w: bags(w, indices, offsets, mode, scales)[0], weight, dy)
    by_scales = finite_differences(lambda s: bags(weight, indices, offsets, mode, s)[0], scales, dy)
    np.testing.assert_allclose(gradients["weight"], by_weight, atol=1e-8)
    np.testing.assert_allclose(gradients["per_sample_weights"], by_scales, atol=1e-8)


@pytest.mark.parametrize("mode", MODES)
def test_each_row_of_2d_indices_is_a_bag(on, mode):
    weight, indices, scales, dy = (
        normal((9, 4)),
        integers(9, (5, 3)),
        normal((5, 3), seed=1),
        normal((5, 4), seed=2),
    )
    y, pullback = on.vjp(embedding_bag, weight, indices, None, scales, mode=mode)
    reference = weight, indices.ravel(), np.arange(6) * 3, mode, scales.ravel(), None, dy
    for actual, *expected in zip(
        [y, *pullback(dy).values()], bags(*reference), bag_magnitudes(*reference), strict=True
    ):
        assert_close(actual, *(each.reshape(actual.shape) for each in expected))


def test_empty_bags_are_zero_in_every_mode(on):
    call = [0, 1, 3], [0, 0, 2, 3, 3]
    assert_equal(closed(on, W, *call)[0], [[0, 0], [4, 6], [7, 8], [0, 0]])
    assert_equal(closed(on, -W, *call, mode="max")[0], [[0, 0], [-1, -2], [-7, -8], [0, 0]])
    y, gradients = closed(on, W, *call, mode="mean")
    assert_equal(y, [[0, 0], [2, 3], [7, 8], [0, 0]])
    assert_equal(gradients["weight"], [[0.5, 0.5], [0.5, 0.5], [0, 0], [1, 1]])


@pytest.mark.parametrize("mode", MODES)
def test_nothing_to_do(on, mode):
    y, gradients = closed(on, W, [], [0, 0, 0], mode=mode)
    assert_equal(y, np.zeros((2, 2)))
    assert_equal(gradients["weight"], np.zeros((4, 2)))


def test_no_bags_at_all(on):
    y, gradients = closed(on, W, [1], [0])
    assert y.shape == (0, 2)
    assert_equal(gradients["weight"], np.zeros((4, 2)))


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([0, 3, 1, 4], r"offsets\[2\] is 1, but must be between 3 and 4"),
        ([0, 9, 4], r"offsets\[1\] is 9"),
        ([0, -1, 4], r"offsets\[1\] is -1"),
        ([1, 2, 4], r"offsets\[0\] is 1, but must be 0"),
        ([], "offsets cannot be empty"),
    ],
)
def test_bad_offsets_are_refused(on, offsets, message):
    with pytest.raises(ValueError, match=message):
        closed(on, W, [0, 1, 2, 3], offsets)
    assert_equal(closed(on, W, [0, 1, 2, 3], [0, 2, 4])[0], [[4, 6], [12, 14]])


def test_the_tail_after_the_last_offset_is_ignored(on):
    y, gradients = closed(on, W, [0, 1, 2, 3, -1], [0, 2, 3], f32([1, 1, 1, 1, np.nan]))
    assert_equal(y, [[4, 6], [5, 6]])
    assert_equal(gradients["weight"], [[1, 1], [1, 1], [1, 1], [0, 0]])
    assert_equal(gradients["per_sample_weights"], [3, 7, 11, 0, 0])


def test_a_bag_of_padding_alone(on):
    y, gradients = closed(on, W, [1, 2, 1, 1], [0, 2, 4], padding_idx=1, mode="mean")
    assert_equal(y, [[5, 6], [0, 0]])
    assert_equal(gradients["weight"], [[0, 0], [0, 0], [1, 1], [0, 0]])


def test_the_first_of_a_tie_takes_the_gradient(on):
    y, gradients = closed(on, f32([[1, 9], [5, 2], [5, 3]]), [0, 1, 2], [0, 3], mode="max")
    assert_equal(y, [[5, 9]])
    assert_equal(gradients["weight"], [[0, 1], [1, 0], [0, 0]])


def test_max_passes_nan_and_minus_infinity(on):
    y, gradients = closed(on, f32([[1, -np.inf], [np.nan, -np.inf]]), [0, 1], [0, 2], mode="max")
    assert_equal(y, [[np.nan, -np.inf]])
    assert_equal(gradients["weight"], [[0, 1], [1, 0]])


def test_a_frozen_table_gets_no_gradient(on):
    y, pullback = on.vjp(embedding_bag, W, np.array([0, 2, 2]), np.array([0, 2]), f32([2, 0.5, -1]))
    gradients = pullback(np.ones_like(y), wrt=["per_sample_weights"])
    assert_equal(y, [[4.5, 7], [-5, -6]])
    assert list(gradients) == ["per_sample_weights"]
    assert_equal(gradients["per_sample_weights"], [3, 11, 11])


def test_frequency_counts_the_whole_call(on):
    _, gradients = closed(on, W, [1, 1, 3, 1], [0, 3], scale_grad_by_freq=True)
    assert_equal(gradients["weight"], [[0, 0], [1, 1], [0, 0], [1, 1]])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_sums_accumulate_in_float32(on, dtype):
    y = on(embedding_bag, np.ones((2, 16), dtype), np.zeros(4096, np.int64), np.array([0, 4096]))
    assert_equal(y, [[4096] * 16, [0] * 16])


def test_many_bags_of_one_row(on):
    _, gradients = closed(on, W, [0] * 70000, range(70001))
    assert_equal(gradients["weight"], [[70000, 70000], [0, 0], [0, 0], [0, 0]])


def test_indices_and_offsets_must_fit_together(on):
    with pytest.raises(ValueError, match="1-D indices with offsets, or 2-D without"):
        on(embedding_bag, W, np.array([0, 1]))
    with pytest.raises(ValueError, match=r"per_sample_weights has shape \(3,\).* is \(2,\) in indices"):
        on(embedding_bag, W, np.array([0, 1]), np.array([0]), f32([1, 2, 3]))

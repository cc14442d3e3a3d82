"""The core ops in plain float64 NumPy, apart from the oracle so that one mistake cannot hide in both."""

import numpy as np

from helpers import wide

# A long sum in float64 is itself off by more than float64 kernels may be.
SUMS = np.longdouble


def scattered(rows, indices, values):
    total = np.zeros((rows, *values.shape[np.ndim(indices) :]), SUMS)
    np.add.at(total, indices, wide(values))
    return wide(total)


def bags(weight, indices, offsets, mode="sum", scales=None, pad=None, dy=None):
    """The result and, given `dy`, the gradients of `weight` and `scales`. Offsets include the last."""
    weight = wide(weight)
    scales = np.ones(len(indices)) if scales is None else wide(scales)
    y = np.zeros((len(offsets) - 1, weight.shape[1]))
    d_weight, d_scales = np.zeros_like(weight, SUMS), np.zeros_like(scales)
    for bag in range(len(y)):
        entries = np.arange(offsets[bag], offsets[bag + 1])
        entries = entries[indices[entries] != pad]
        if not len(entries):
            continue
        rows = weight[indices[entries]] * scales[entries, None]
        share = np.full(rows.shape, 1 / len(entries) if mode == "mean" else 1.0)
        if mode == "max":
            share = (np.arange(len(entries))[:, None] == rows.argmax(0)) * 1.0
        y[bag] = (rows * share).sum(0)
        if dy is not None:
            d_rows = share * wide(dy[bag])
            np.add.at(d_weight, indices[entries], d_rows * scales[entries, None])
            d_scales[entries] = (d_rows * weight[indices[entries]]).sum(1)
    return y, wide(d_weight), d_scales


def bag_magnitudes(weight, indices, offsets, mode="sum", scales=None, pad=None, dy=None):
    absolute = [None if each is None else np.abs(wide(each)) for each in (weight, scales, dy)]
    return bags(absolute[0], indices, offsets, "mean" if mode == "mean" else "sum", absolute[1], pad, absolute[2])

"""Calls that between them take every pattern and tuned path, with bad indices and offsets too."""

import contextlib
import functools
from unittest import mock

import numpy as np
import pytest

import opgen
import test_embedding_bag as bags
import test_lookup_ops as lookups
import test_optimizers as optimizers
from helpers import integers, normal
from opgen import ops
from opgen.plan import column_sums


def good_calls(on):
    # Rows, segments and their tiles; the sort without a scan, runs and their edges; few entries.
    bags.compare_with_numpy(on, normal((2000, 132)), [3, 0, 17001, 130, 1], weighted=True)
    bags.compare_with_numpy(on, normal((9, 132)), [3, 0, 700], weighted=True)
    # The map and its tail, and the sort with a scan.
    lookups.test_table_gradients_are_right_for_any_size_and_skew(on, 2000, 100001, 3, 4)
    # A whole row's update inside its reduction.
    optimizers.follow_formula(on, "rowwise_adagrad", 90, 12, 6000, 1)
    # Sums down the columns inside a row kernel.
    with mock.patch.object(column_sums, "FEWEST_ELEMENTS", 0):
        on.gradients(ops.rms_norm, normal((67, 300)), normal(300))
    # Vectors along few long rows, many streamed rows, transposing tiles, and a fill across the rows.
    for x in (normal((2, 40008)), np.broadcast_to(normal(32772), (96, 32772))):
        np.testing.assert_allclose(on(ops.logsumexp, x), np.log(np.exp(x.astype(float)).sum(1)), rtol=1e-6)
    x = np.abs(normal((67, 70)))
    assert (on(ops.relu, x.T) == x.T).all()
    at = integers(70, 9)
    assert (on.gradients(ops.gather, x, at, axis=1)[1]["x"] == np.bincount(at, minlength=70)).all()


def bad_calls(on):
    table = on.put(normal((2000, 132)))
    for count in (17000, 700):
        indices = np.arange(count) % 2000
        for bad_indices, bad_offsets in ((indices * 2**20 - 5, [0, 9, 11]), (indices, [0, 2**40, -7])):
            arguments = {"indices": bad_indices, "offsets": np.array(bad_offsets), "per_sample_weights": normal(count)}
            arguments, dy = on.put(arguments) | {"weight": table}, on.put(normal((3, 132)))
            calls = [
                functools.partial(ops.embedding_bag, **arguments),
                functools.partial(opgen.backward, ops.embedding_bag, arguments, dy),
            ]
            for call in calls:
                for checks in (opgen.deferred_checks, contextlib.nullcontext)[: 1 + (on.name == "gpu")]:
                    with pytest.raises((IndexError, ValueError)), checks():
                        call()


def main(on):
    good_calls(on)
    bad_calls(on)
    print("done")

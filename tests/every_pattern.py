"""Calls that between them take every pattern and tuned path, with bad indices and offsets too."""

import contextlib
import functools
from unittest import mock

import numpy as np
import pytest

import opgen
import test_embedding_bag as bags
import test_lookup_ops as lookups
import test_neighbours as neighbours
import test_optimizers as optimizers
from helpers import ROOT, fresh, integers, normal
from opgen import ops
from opgen.gradient import masks
from opgen.plan import frames, staging
from opgen.plan.patterns import row_values, sort


def good_calls(on):
    # Rows, segments and their tiles; the sort without a scan, runs and their edges; few entries.
    bags.compare_with_numpy(on, normal((2000, 132)), [3, 0, 17001, 130, 1], weighted=True)
    bags.compare_with_numpy(on, normal((9, 132)), [3, 0, 700], weighted=True)
    # The map and its tail, and the sort with a scan, in one launch and in several.
    lookups.test_table_gradients_are_right_for_any_size_and_skew(on, 2000, 100001, 3, 4)
    with mock.patch.object(sort, "MOST_TILES_JOINED", 0):
        on.gradients(fresh("embedding"), normal((2000, 1)), integers(2000, 100001))
    # Vectors that cross the end of a row.
    for width in (17, 2051):
        neighbours.test_a_vector_that_crosses_the_end_of_a_row(on, width)
    # A whole row's update inside its reduction.
    optimizers.follow_formula(on, "rowwise_adagrad", 90, 12, 6000, 1)
    # Sums down the columns inside a row kernel, and inside a map.
    with mock.patch.object(frames, "CACHED_ARRAY", 0):
        on.gradients(ops.rms_norm, normal((67, 300)), normal(300))
        on.gradients(ops.rms_norm, normal((300, 67)).T, normal(300))
        on.gradients(ops.eltwise, [normal((600, 36)), normal(36)])
    # Vectors along few long rows, many streamed rows, their ragged ends, and transposing tiles.
    for x in (normal((2, 40008)), np.broadcast_to(normal(32772), (96, 32772)), normal((97, 32771))):
        np.testing.assert_allclose(on(ops.logsumexp, x), np.log(np.exp(x.astype(float)).sum(1)), rtol=1e-6)
    x = np.abs(normal((67, 70)))
    assert (on(ops.relu, x.T, out=np.empty((70, 67), "float32")) == x.T).all()
    # Rows of a transposed operand, few lines of one, a costly formula on one, and a long sum down the columns.
    on(ops.softmax, normal((300, 19)).T)
    on(ops.relu, normal((2050, 3)).T, out=normal((3, 2050)))
    on(ops.softplus, normal((300, 40), "float64").T, out=np.empty((40, 300)))
    on(ops.logsumexp, normal((1100, 100)), 0)
    # Tiles filled in vectors, tiles for a column's costly value, and a mask's bits.
    on(ops.eltwise, [normal((72, 136), "float16"), *normal((2, 136, 72), "float16").mT])
    on.gradients(opgen.load(ROOT / "tests/fixtures/derived_log_softmax.yaml"), normal((1100, 37)), 0)
    with mock.patch.object(masks, "FEWEST_ELEMENTS", 0):
        on.gradients(fresh("leaky_relu"), normal((67, 40)))
    # A scatter by segment ids, and a lookup by a scatter's own index.
    on.gradients(ops.segment_softmax, normal((300, 3)), np.array([0, 0, 7, 290]))
    on(
        opgen.load(ROOT / "examples/specs/gat_aggregate.yaml"),
        *map(normal, [(9, 2, 3), (2, 3), (2, 3)]),
        *[integers(9, 70)] * 2,
    )
    # Wide ragged segments, one of them in tiles; losses that a row's own kernel finishes; sums beside a map.
    on(ops.segment_reduce, np.broadcast_to(normal(3901), (1100, 3901)), np.array([0, 0, 3, 1000]))
    on.gradients(ops.cross_entropy, normal((70, 300), "float16"), integers(300, 70))
    on.gradients(ops.eltwise, [normal((67, 300)), normal(300)], mode="prod")
    # Windows without a sort and with one, and a fill across the rows.
    for rows, width, count in ((9, 2001, 300), (32, 1700, 1100), (9, 70, 1100)):
        at = integers(width, count)
        gradient = on.gradients(ops.gather, normal((rows, width)), at, axis=1)[1]["x"]
        assert (gradient == np.bincount(at, minlength=width)).all()
    # Copies in scratch memory: of a scatter's transposed operand and result, of few long rows, of gathered rows.
    with mock.patch.object(staging, "FEWEST_ELEMENTS", 0):
        on(fresh("index_add"), normal((33, 301)), integers(301, 5001), normal((33, 5001)), axis=1)
        on(fresh("log_softmax"), normal((32771, 9)).T)
        on.gradients(fresh("rms_norm"), normal((32771, 9)).T)
        springs = np.arange(40).reshape(20, 2) % 9
        on(opgen.load(ROOT / "examples/specs/spring_forces.yaml"), normal((9, 3)), springs, normal(20))
    # A row's costly values, stored ahead of a transposing map and of a sum down the columns.
    with mock.patch.object(staging, "FEWEST_ELEMENTS", 0), mock.patch.object(row_values, "FEWEST_ELEMENTS", 0):
        on.gradients(fresh("rms_norm"), normal((8201, 33)).T, normal(8201))
    # Several tiny rows to a thread, and a value kept in registers where some items are past the row's end.
    on.gradients(ops.softmax, normal((2**18 + 3, 2), "float16"))
    on.gradients(ops.softmax, normal((5, 100), "float16"))
    # Rows side by side; a stencil's neighbours, and interleaved pairs.
    for shape in ((2, 70, 36), (1, 600, 17), (1, 1000, 16)):
        neighbours.test_the_gradient_of_a_softmax_over_an_outer_axis(on, shape)
    on.gradients(opgen.load(ROOT / "examples/specs/heat_step.yaml"), normal((5, 24)))
    on.gradients(opgen.load(ROOT / "examples/specs/rope.yaml"), normal((3, 2, 8)), np.arange(3))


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
    saved = on.put({"x": normal((40, 7)), "indices": integers(2**40, (40, 9)) - 2**39})
    with pytest.raises(IndexError):
        opgen.backward(ops.take_along_axis, saved, on.put(normal((40, 9))))


def main(on):
    good_calls(on)
    bad_calls(on)
    print("done")

"""Plans that only large arrays get, run here on small ones by lowering the sizes that they start at."""

import numpy as np
import pytest

import opgen
from helpers import ROOT, assert_close, fresh, integers, last_steps, normal, wide
from opgen import ops, resources
from opgen.plan import frames, planner, staging
from opgen.plan.memory import on_device
from opgen.plan.patterns import row_values, segments, sort, windows
from opgen.testing import check_op


@pytest.mark.parametrize(("rows", "width"), [(2, 8), (70, 3), (5000, 3), (131, 100), (300, 520), (70, 768), (50, 2052)])
def test_a_norm_sums_its_weight_gradients_while_it_reads_the_rows(on, monkeypatch, rows, width):
    monkeypatch.setattr(frames, "CACHED_ARRAY", 0)
    op, x, dy = fresh("layer_norm"), normal((rows, width)), normal((rows, width), "float32", 1)
    gradients = on.vjp(op, x, normal(width), normal(width))[1](dy)
    assert any(store.sums_rows for store in last_steps(op)[0].work.stores)
    centred = wide(x) - wide(x).mean(1, keepdims=True)
    scale = 1 / np.sqrt((centred**2).mean(1, keepdims=True) + 1e-5)
    magnitude = np.abs(dy) * (np.abs(x) + np.abs(x).mean(1, keepdims=True)) * scale
    assert_close(gradients["weight"], (dy * centred * scale).sum(0), magnitude.sum(0))
    assert_close(gradients["bias"], wide(dy).sum(0), np.abs(dy).sum(0))


@pytest.mark.parametrize(("axis", "length"), [(0, 100), (1, 8200), (1, 32776)])
def test_a_transposed_operand_is_reduced_as_it_lies_and_then_read_in_tiles(on, monkeypatch, axis, length):
    monkeypatch.setattr(staging, "FEWEST_ELEMENTS", 0)
    op, x = opgen.load(ROOT / "tests/fixtures/derived_log_softmax.yaml"), normal((length, 72)).T
    total = np.log(np.exp(wide(x)).sum(axis, keepdims=True))
    for each in fresh("log_softmax"), op:
        assert_close(on(each, x, axis), x - total, np.abs(x) + np.abs(total))
    templates = [step.template for step in last_steps(op)]
    assert templates.index("map2d") == len(templates) - 1
    dy, shares = normal(x.shape, seed=1), np.exp(x - total)
    magnitude = np.abs(dy) + shares * np.abs(dy).sum(axis, keepdims=True)
    assert_close(on.vjp(op, x, axis)[1](dy)["x"], dy - shares * wide(dy).sum(axis, keepdims=True), magnitude)
    assert "map2d" in [step.template for step in last_steps(op)]


@pytest.mark.parametrize(("width", "dtype"), [(33, "float32"), (100, "float16"), (768, "float64"), (1000, "float32")])
def test_rows_that_fit_on_chip_are_read_straight_from_a_transposed_operand(on, monkeypatch, width, dtype):
    monkeypatch.setattr(staging, "FEWEST_ELEMENTS", 0)
    monkeypatch.setattr(frames, "CACHED_ARRAY", 0)
    op, x, weight = fresh("rms_norm"), normal((width, 77), dtype).T, normal(width, dtype, 1)
    y = on(op, x, weight, eps=0.5)
    assert [step.settings["SIDE"] > 1 for step in last_steps(op)] == [True]
    scale, dy = 1 / np.sqrt((wide(x) ** 2).mean(1, keepdims=True) + 0.5), normal(x.shape, dtype, 2)
    assert_close(y, x * scale * weight)
    gradients, normed, scaled = on.vjp(op, x, weight, eps=0.5)[1](dy), x * scale, wide(dy) * weight * scale
    assert {"map", "map2d"}.isdisjoint(step.template for step in last_steps(op))
    assert_close(gradients["weight"], (dy * normed).sum(0), np.abs(dy * normed).sum(0))
    shared = normed * (scaled * normed).mean(1, keepdims=True)
    magnitude = np.abs(scaled) + np.abs(normed) * np.abs(scaled * normed).mean(1, keepdims=True)
    assert_close(gradients["x"], scaled - shared, magnitude)


@pytest.mark.parametrize("width", [20, 100, 133])
def test_a_long_sum_down_the_columns_is_merged_by_narrow_groups(on, monkeypatch, width):
    monkeypatch.setattr(segments, "MOST_NARROWED_ELEMENTS", 0)
    op, x = fresh("logsumexp"), normal((5003, width))
    assert_close(on(op, x, 0), np.log(np.exp(wide(x)).sum(0)))
    assert [[each.entry for each in step.launches] for step in last_steps(op)] == [["tiles"], ["segments"]]


@pytest.mark.parametrize("most_tiles", [0, 256])
@pytest.mark.parametrize(("rows", "count"), [(2000, 9000), (1000, 100001), (2**20 + 1, 100001)])
def test_a_sort_gives_the_same_in_one_launch_and_in_several(on, monkeypatch, most_tiles, rows, count):
    monkeypatch.setattr(sort, "MOST_TILES_JOINED", most_tiles)
    op, at = fresh("embedding"), integers(rows, count)
    gradient = on.gradients(op, np.zeros((rows, 1), "float32"), at)[1]["weight"]
    assert (gradient[:, 0] == np.bincount(at, minlength=rows)).all()
    assert (len(last_steps(op)[1].launches) == 2) == bool(most_tiles)


def test_a_sum_over_operands_that_lie_differently_copies_the_transposed_one(on, monkeypatch, define):
    monkeypatch.setattr(staging, "FEWEST_ELEMENTS", 0)
    op = define("{name: total, inputs: {a: T, b: T}, outputs: {y: 'T[()]'}, compute: y = sum(a * b)}")
    a, b = normal((500, 70)).T, normal((70, 500))
    assert_close(on(op, a, b), (wide(a) * b).sum(), np.abs(a * b).sum())
    assert [step.template for step in last_steps(op)] == ["map2d", "segments"]


@pytest.mark.parametrize(("width", "copies"), [(7, []), (8, ["map"]), (33, ["map2d", "map2d"])])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_scatter_along_the_last_axis_goes_through_transposed_copies(on, monkeypatch, width, copies, dtype):
    monkeypatch.setattr(staging, "FEWEST_ELEMENTS", 0)
    monkeypatch.setattr(windows, "MOST_SORTED_ENTRIES", 0)
    op, x, at, dy = fresh("gather"), normal((width, 9000), dtype), integers(9000, 5000), normal((width, 5000), dtype, 1)
    pullback = on.vjp(op, x, at, axis=1)[1]
    expected, magnitude = np.zeros((2, *x.shape))
    np.add.at(expected.T, at, wide(dy).T)
    np.add.at(magnitude.T, at, np.abs(wide(dy)).T)
    assert_close(pullback(dy)["x"], expected, magnitude)
    assert [step.template for step in last_steps(op) if step.template in ("map", "map2d")] == copies


def test_transposed_copies_neither_delay_the_check_nor_split_a_scatter(on, monkeypatch):
    monkeypatch.setattr(staging, "FEWEST_ELEMENTS", 0)
    x, at, source = normal((32, 300)), integers(300, 5000), normal((32, 5000))
    for op, options, last in ((fresh("index_add"), {}, ["map2d"]), (fresh("scatter_reduce"), {"mode": "max"}, [])):
        on(op, x, at, source, axis=1, **options)
        assert [step.template for step in last_steps(op)] == ["map2d", "check", "sort", "runs", *last]


def test_a_transposed_operand_is_not_copied_for_a_small_part_of_it(on, monkeypatch, define):
    monkeypatch.setattr(staging, "FEWEST_ELEMENTS", 0)
    formula = "y = scatter_reduce(x.T[:100], at, 50)"
    op = define(f"{{name: part, inputs: {{x: T, at: 'index[N]'}}, outputs: {{y: T}}, compute: '{formula}'}}")
    x, at = normal((32, 300)), np.arange(100) % 50
    assert_close(on(op, x, at), wide(x).T[:50] + x.T[50:100])
    assert {"map", "map2d"}.isdisjoint(step.template for step in last_steps(op))


@pytest.mark.parametrize(("width", "is_saved"), [(8, False), (9, True)])
def test_reductions_over_tiny_rows_are_done_again_and_not_saved(on, width, is_saved):
    op = opgen.load(ROOT / "tests/fixtures/derived_log_softmax.yaml")
    x, dy = normal((40, width)), normal((40, width), seed=1)
    saved = opgen.forward(op, on.put(x))[1]
    assert (saved.keys() > {"x", "axis"}) == is_saved
    shares = np.exp(wide(x)) / np.exp(wide(x)).sum(1, keepdims=True)
    gradient = on.get(opgen.backward(op, saved, on.put(dy))["x"])
    assert_close(gradient, dy - shares * wide(dy).sum(1, keepdims=True), np.abs(dy).sum(1, keepdims=True))


def test_a_lookup_by_segment_ids_has_a_gradient_without_a_sort(on, define):
    op = define("""
        name: spread
        inputs:
          table: T[B, D]
          offsets: offsets[B]
          x: T[N, D]
        outputs:
          y: T[N, D]
        compute: |
          y = x * table[segment_ids(offsets, N)]
    """)
    lengths, table, x = np.array([0, 3, 0, 20000, 41, 0]), normal((6, 5)), normal((20044, 5))
    pullback, runs = on.vjp(op, table, lengths.cumsum() - lengths, x)[1], np.repeat(np.arange(6), lengths)
    gradient = pullback(np.ones_like(x), wrt=["table"])["table"]
    assert [step.template for step in last_steps(op)] == ["check", "segments"]
    sums = [np.stack([each[runs == run].sum(0) for run in range(6)]) for each in (wide(x), np.abs(wide(x)))]
    assert_close(gradient, *sums)
    assert on.get(pullback(np.ones_like(x), wrt=["table"], sparse=["table"])["table"][0]).tolist() == [1, 3, 4]


@pytest.mark.parametrize("count", [300, 9000])
def test_a_scatter_knows_its_own_index_from_the_sort(on, define, count):
    op = define("""
        name: shares
        inputs:
          x: T[N, D]
          scale: T[V, D]
          at: index[N]
        outputs:
          y: T[V, D]
        compute: |
          y = scatter_reduce(x * scale[at], at, V)
    """)
    x, scale, at = normal((count, 12)), normal((50, 12), seed=1), integers(50, count)
    sums = [np.stack([each[at == row].sum(0) for row in range(50)]) for each in (wide(x), np.abs(wide(x)))]
    assert_close(on(op, x, scale, at), sums[0] * scale, sums[1] * np.abs(scale))
    assert "at" not in [each.attr.name for each in on_device(last_steps(op)[-1].work.formulas()) if each.op == "load"]
    at[-1] = 50
    with pytest.raises(IndexError, match="is 50"), opgen.deferred_checks():
        on(op, x, scale, at)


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


@pytest.mark.parametrize(("rows", "width"), [(700, 3), (531, 100), (513, 2052)])
def test_a_map_sums_the_gradient_of_a_bias_while_it_reads_the_rows(on, monkeypatch, rows, width):
    monkeypatch.setattr(frames, "CACHED_ARRAY", 0)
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
    gathers = [sum(each.op == "bounded" for each in on_device(step.work.formulas())) for step in last_steps(op)[:2]]
    assert gathers[0] and not gathers[1]
    assert check_op(op, device=on.name).calls


@pytest.mark.parametrize(("rows", "width"), [(70, 3), (131, 100), (50, 2052)])
def test_few_rows_give_the_gradient_of_a_bias_in_the_same_kernel(on, rows, width):
    op, x, scale, dy = fresh("eltwise"), normal((rows, width)), normal(width), normal((rows, width), "float32", 1)
    dx, dscale = on.vjp(op, [x, scale], mode="prod")[1](dy)["xs"]
    assert len(last_steps(op)) == 1
    assert_close(dx, wide(dy) * scale)
    assert_close(dscale, (wide(dy) * x).sum(0), np.abs(dy * x).sum(0))


@pytest.mark.parametrize(("rows", "width"), [(5003, 20), (700, 2052)])
def test_a_short_sum_down_the_columns_takes_one_launch(on, rows, width):
    op, x = fresh("logsumexp"), normal((rows, width))
    assert_close(on(op, x, 0), np.log(np.exp(wide(x)).sum(0)))
    assert [(len(step.launches), step.tuning["LANES"] <= 4) for step in last_steps(op)] == [(1, True)]


@pytest.mark.parametrize("width", [3, 300])
def test_each_loss_is_finished_by_the_kernel_that_reads_its_row(on, width):
    op, logits, target = fresh("cross_entropy"), normal((77, width)), integers(width, 77)
    losses = np.log(np.exp(wide(logits)).sum(1)) - logits[np.arange(77), target]
    assert_close(on(op, logits, target), losses.mean(), np.abs(losses).mean() + np.abs(logits).max())
    assert "logits" not in [getattr(each.attr, "name", "") for each in on_device(last_steps(op)[-1].work.formulas())]
    target[70] = width
    with pytest.raises(IndexError, match=r"target\[70\]"), opgen.deferred_checks():
        on(op, logits, target)


def test_the_slices_of_wide_ragged_segments_are_spread_over_blocks_and_tiles(on):
    op, lengths = fresh("segment_reduce"), np.array([3, 0, 600, 1, 0, 0, 40, 2, 9, 500])
    x, offsets = integers(9, (lengths.sum(), 3901)).astype("float32"), lengths.cumsum() - lengths
    assert on(op, x, offsets).tolist() == [each.sum(0).tolist() for each in np.split(x, offsets[1:])]
    assert [each.entry for each in last_steps(op)[-1].launches] == ["tiles", "segments"]


@pytest.mark.parametrize("mean", [0.01, 1, 5, 3000])
def test_segment_ids_skip_any_number_of_empty_segments(on, define, mean):
    op = define("""
        name: ids
        inputs:
          offsets: offsets[B]
          count: int
        outputs:
          y: index
        compute: y = segment_ids(offsets, count)
    """)
    lengths = np.random.default_rng(0).poisson(mean, int(9001 / mean))
    found = on(op, lengths.cumsum() - lengths, int(lengths.sum()))
    assert found.tolist() == np.repeat(np.arange(len(lengths)), lengths).tolist()


def test_a_row_of_odd_length_is_read_twice_in_vectors_rather_than_once_without(on):
    op, x = fresh("rms_norm"), normal((3, 25123))
    assert_close(on(op, x, eps=0.5), x / np.sqrt((wide(x) ** 2).mean(1, keepdims=True) + 0.5))
    assert [step.settings["ragged"] for step in last_steps(op)] == [True]


def test_the_gradient_of_a_softmax_over_many_long_wide_segments(on):
    lengths = np.random.default_rng(0).choice([3, 70], 40 if on.name == "host" else 160, p=[0.8, 0.2])
    x, dy = (normal((lengths.sum(), 8200), "float64", seed) for seed in (0, 1))
    starts = lengths.cumsum() - lengths
    y, pullback = on.vjp(ops.segment_softmax, x, starts)
    sums = [np.repeat(np.add.reduceat(each, starts), lengths, 0) for each in (y * dy, np.abs(y * dy))]
    assert_close(pullback(dy)["x"], y * (dy - sums[0]), y * (np.abs(dy) + sums[1]))


def test_a_result_shares_the_kernel_that_reduces_blocks_of_its_elements(on, define):
    op = define("""
        name: block_scaled
        inputs:
          x: T
        outputs:
          y: T
          scale: T
        compute: |
          blocks = x.reshape(-1, 16)
          scale = max(abs(blocks), 1, keepdims=True)
          y = (blocks / scale).reshape(x.shape)
    """)
    x = normal((12, 20))
    y, scale = on(op, x)
    assert (scale == np.abs(x).reshape(15, 16).max(1, keepdims=True)).all()
    assert_close(y, wide(x) / scale.repeat(16).reshape(x.shape))
    assert [step.template for step in last_steps(op)] == ["rows"]


def steps_that_call(op, function):
    steps = [step for step in last_steps(op) if step.template != "check"]
    return [step.template for step in steps if function in {e.op for e in on_device(step.work.formulas())}]


@pytest.mark.parametrize("width", [8201, 8202])
def test_narrow_vectors_read_a_rows_costly_values_from_memory(on, monkeypatch, width):
    monkeypatch.setattr(staging, "FEWEST_ELEMENTS", 0)
    monkeypatch.setattr(row_values, "FEWEST_ELEMENTS", 0)
    op, (x, residual), weight = fresh("add_rms_norm"), normal((2, width, 40)).mT, normal(width, seed=1)
    total = wide(x) + residual
    scale, dy = 1 / np.sqrt((total**2).mean(1, keepdims=True) + 0.5), normal(x.shape, seed=2)
    outputs = on(op, x, residual, weight, eps=0.5)
    assert_close(outputs.y, total * scale * weight)
    assert_close(outputs.total, total)
    assert steps_that_call(op, "rsqrt") == ["map"]
    gradient = on.vjp(op, x, residual, weight, eps=0.5)[1]((dy, None))["weight"]
    assert_close(gradient, (dy * total * scale).sum(0), np.abs(dy * total * scale).sum(0))
    assert steps_that_call(op, "rsqrt") == ["rows", "map"]


@pytest.mark.parametrize("batches", [1, 3])
def test_a_rows_stored_values_keep_their_checks_and_follow_a_maximum(on, monkeypatch, define, batches):
    monkeypatch.setattr(row_values, "FEWEST_ELEMENTS", 0)
    op = define("""
        name: pooled
        inputs:
          x: T[B, N, D]
          scores: T[V]
          at: index[B, N]
        outputs:
          y: T[B, D]
        compute: |
          s = tanh(scores[at])[..., None]
          y = sum(exp(s - max(s, 1, keepdims=True)) * x, 1)
    """)
    x, scores, at = normal((batches, 2000, 33)), normal(50), integers(50, (batches, 2000))
    s = np.tanh(wide(scores))[at][..., None]
    terms = np.exp(s - s.max(1, keepdims=True)) * x
    assert_close(on(op, x, scores, at), terms.sum(1), np.abs(terms).sum(1))
    assert steps_that_call(op, "tanh") == ["rows", "map"]
    at[0, 1999] = 50
    with pytest.raises(IndexError, match=r"at.flat\[1999\] is 50"), opgen.deferred_checks():
        on(op, x, scores, at)


@pytest.mark.parametrize(("count", "template"), [(2, "map"), (8, "segments")])
def test_only_a_few_costly_values_of_a_row_are_stored(on, monkeypatch, define, count, template):
    monkeypatch.setattr(row_values, "FEWEST_ELEMENTS", 0)
    op = define("""
        name: waves
        inputs:
          x: T[N, D]
          t: T[N]
          rates: list[float]
        outputs:
          y: T[D]
        compute: |
          y = sum(x * fold(sin(rates * t), "sum")[:, None], 0)
    """)
    x, t = normal((2000, 33)), normal(2000, seed=1)
    rates = [2.0**-power for power in range(count)]
    terms = x * np.sin(np.outer(wide(t), rates)).sum(1, keepdims=True)
    assert_close(on(op, x, t, rates), terms.sum(0), np.abs(terms).sum(0))
    assert steps_that_call(op, "sin") == [template]

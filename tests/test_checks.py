"""Bad indices, found at once or later."""

import threading

import numpy as np
import pytest

import opgen
from helpers import assert_equal, f32, last_steps, run_python
from opgen.ops import embedding, embedding_bag, gather, hard_sigmoid

W = f32([[1, 2], [3, 4], [5, 6], [7, 8]])


@pytest.mark.parametrize("value", [4, -1, 2**32 + 1, -(2**63)])
def test_a_bad_index_is_named_with_its_position_and_bound(on, value):
    indices = np.array([0, value])
    message = rf"indices\[1\] is {value}, out of range for size 4: valid indices of \w+ are 0 to 3"
    for call in ((embedding, W, indices), (gather, W, indices), (embedding_bag, W, indices, np.array([0]))):
        with pytest.raises(IndexError, match=message):
            on(*call)
    assert_equal(on(embedding, W, np.array([0, 3])), W[[0, 3]])


def test_messages_quote_the_callers_value(on):
    with pytest.raises(IndexError, match=r"indices\[0\] is 0, out of range .* are 1 to 4"):
        on(embedding, W, np.array([0]), index_base=1)
    with pytest.raises(IndexError, match=rf"indices\[0\] is {2**64 - 1}, out of range"):
        on(gather, W, np.array([2**64 - 1], np.uint64), wrap_negative=True)


@pytest.mark.parametrize("value", [1.9, np.nan, np.inf])
def test_a_float_index_must_be_whole(on, value):
    with pytest.raises(IndexError, match=rf"indices\[1\] is {value}, not a whole number"):
        on(embedding, W, f32([1, value]))


def test_the_first_of_many_bad_indices_is_reported(on):
    indices = np.full((300, 100), 9)
    indices.flat[:777] = 0
    with pytest.raises(IndexError, match=r"indices.flat\[777\] is 9"):
        on(embedding, W, indices)


@pytest.mark.parametrize("shape", [(0, 2), (4, 0)])
def test_indices_are_checked_even_if_there_is_nothing_to_read(on, shape):
    with pytest.raises(IndexError, match="is 5"):
        on(embedding, np.zeros(shape, np.float32), np.array([5]))
    with pytest.raises(IndexError, match="is 5"), opgen.deferred_checks():
        on(embedding, np.zeros(shape, np.float32), np.array([5]))


def test_a_refused_call_leaves_out_and_into_unchanged(on):
    out, total, bad = on.put(np.full((2, 2), 9, np.float32)), on.put(W.copy()), on.put(np.array([1, 4]))
    with pytest.raises(IndexError):
        embedding(on.put(W), bad, out=out)
    saved = {"weight": on.put(W), "indices": bad}
    with pytest.raises(IndexError):
        opgen.backward(embedding, saved, out, into={"weight": total})
    with pytest.raises(IndexError), opgen.deferred_checks():
        opgen.backward(embedding, saved, out, into={"weight": total})
    assert_equal(on.get(out), np.full((2, 2), 9))
    assert_equal(on.get(total), W)


@pytest.mark.parametrize(("dtype", "invalid"), [("float32", np.nan), ("float16", np.nan), ("int32", 0)])
def test_a_deferred_bad_entry_gives_nan_and_raises_at_the_end(on, dtype, invalid):
    with pytest.raises(IndexError, match=r"indices\[1\] is 7"), opgen.deferred_checks():
        y = on(gather, W.astype(dtype), np.array([1, 7]))
    assert_equal(y, [[3, 4], [invalid, invalid]])
    opgen.synchronize()


def test_deferred_bad_bags_give_nan(on):
    with pytest.raises(IndexError), opgen.deferred_checks():
        y = on(embedding_bag, W, np.array([0, 1, 9]), np.array([0, 2]))
    assert_equal(y, [[4, 6], [np.nan, np.nan]])
    with pytest.raises(ValueError, match=r"offsets\[2\]"), opgen.deferred_checks():
        y = on(embedding_bag, W, np.array([0, 1, 2]), np.array([0, 1, 2**40]))
    assert_equal(y, [[1, 2], [np.nan, np.nan], [np.nan, np.nan]])


def test_a_later_call_or_synchronize_raises_a_deferred_error_once(on):
    with opgen.deferred_checks():
        for later in (opgen.synchronize, lambda: on(hard_sigmoid, W)):
            on(embedding, W, np.array([4]))
            with pytest.raises(IndexError, match="embedding: indices"):
                later()
            later()


def test_each_thread_gets_its_own_errors(on):
    table, messages = on.put(W), {}

    def work(number):
        try:
            with opgen.deferred_checks():
                for _ in range(20):
                    embedding(table, on.put(np.array([0, 3])))
                embedding(table, on.put(np.array([0, number])))
        except IndexError as error:
            messages[number] = str(error)

    threads = [threading.Thread(target=work, args=(number,)) for number in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(messages) == [4, 5, 6, 7]
    assert all(f"is {number}," in message for number, message in messages.items())


def test_an_error_that_nobody_collects_is_reported_at_exit():
    output = run_python("""
        import numpy as np, opgen, opgen.ops
        block = opgen.deferred_checks()
        block.__enter__()
        opgen.ops.gather(np.zeros(2), np.array([5]))
    """)
    assert "nothing collected its error: gather: indices[0] is 5" in output


def test_work_follows_the_callers_stream(gpu):
    cupy = gpu.xp
    spin = cupy.RawKernel(
        'extern "C" __global__ void spin() { long long t = clock64(); while (clock64() - t < 100000000); }',
        "spin",
    )
    x, indices = cupy.zeros((4, 2), np.float32), gpu.put(np.array([1, 2]))
    embedding(x, indices)
    with cupy.cuda.Stream(non_blocking=True) as stream, opgen.deferred_checks():
        spin((1,), (1,), ())
        x.fill(7)
        y = embedding(x, indices)
        stream.synchronize()
    assert_equal(y.get(), np.full((2, 2), 7))


def test_graph_capture_defers_checks_by_itself(gpu):
    with gpu.xp.cuda.Stream(non_blocking=True) as stream:
        # On this stream, since a copy on another could land after the bad index and hide it.
        table, indices, out = gpu.put((W, np.array([0, 1]), np.zeros((2, 2), np.float32)))
        stream.begin_capture()
        embedding(table, indices, out=out)
        graph = stream.end_capture()
        indices.set(np.array([3, 4]))
        graph.launch()
        with pytest.raises(IndexError, match=r"indices\[1\] is 4"):
            opgen.synchronize()
        assert_equal(out.get(), [[7, 8], [np.nan, np.nan]])


@pytest.mark.parametrize("count", [20, 5000])
def test_a_deferred_call_checks_the_lookups_of_entries_that_a_scatter_leaves_out(on, define, count):
    op = define("""
        name: kept_rows
        inputs:
          table: T[V, D]
          source: index[N]
          to: index[N]
          keep: bool[N]
        outputs:
          y: T[V, D]
        compute: y = scatter_reduce(table[source], to, V, where=keep[:, None])
    """)
    at = np.arange(count)
    with pytest.raises(IndexError, match=r"source\[7\] is 9"), opgen.deferred_checks():
        on(op, np.ones((9, 4), "float32"), np.where(at == 7, 9, 0), at % 9, at != 7)


BOUNDED = """
    name: bounded
    inputs:
      w: T[V, D]
      ids: int64[N]
      low: int
      high: int
    outputs:
      y: T
    compute: |
      y = {}
"""
WILD = np.array([-(2**63), -5, -1, 0, 2, 4, 2**63 - 1])


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("w[clip(ids, low, high)]", W[WILD.clip(0, 3)]),
        ("w[ids % V]", W[WILD % 4]),
        ("scatter_reduce(w[ids % V], ids % V, V, 'sum')", W * np.bincount(WILD % 4)[:, None]),
    ],
)
def test_indices_that_the_formula_keeps_in_range_take_no_check_kernel(on, define, formula, expected):
    op = define(BOUNDED.format(formula))
    assert_equal(on(op, W, WILD, 0, 3), expected)
    assert "check" not in {step.template for step in last_steps(op)}


@pytest.mark.parametrize(
    ("index", "low", "high"),
    [
        *(("clip(ids, low, high)", *bounds) for bounds in [(-1, 3), (0, 4), (0, -1)]),
        *(("ids % high", 0, high) for high in (5, -3)),
    ],
)
def test_bounds_that_leave_the_table_are_checked_after_some_that_did_not(on, define, index, low, high):
    op = define(BOUNDED.format(f"w[{index}]"))
    on(op, W, WILD, 0, 3)
    with pytest.raises(IndexError, match="out of range for size 4"):
        on(op, W, WILD, low, high)


@pytest.mark.parametrize("index", ["clip(ids, 0, V - 1)", "ids % V"])
def test_no_index_is_in_range_of_an_empty_table(on, define, index):
    with pytest.raises(IndexError, match="out of range for size 0"):
        on(define(BOUNDED.format(f"w[{index}]")), W[:0], WILD, 0, 3)

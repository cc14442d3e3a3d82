"""Arguments in any layout, `out=`, and the gradient interface."""

import inspect
from unittest import mock

import numpy as np
import pytest

import opgen
from helpers import assert_close, assert_equal, f32, fresh, integers, normal, wide
from opgen.ops import eltwise, embedding, embedding_bag, gather, hard_sigmoid
from opgen.runtime.libraries import library_of
from references import bags, scattered

W = f32([[1, 2], [3, 4], [5, 6], [7, 8]])


def test_signatures_are_real():
    def plain(op):
        parameters = [each.replace(annotation=each.empty) for each in inspect.signature(op).parameters.values()]
        return str(inspect.Signature(parameters))

    assert plain(hard_sigmoid) == "(x, alpha=0.2, beta=0.5, *, out=None)"
    assert plain(eltwise) == "(xs, coeffs=None, *, mode='sum', out=None)"
    assert plain(gather) == "(x, indices, *, axis=0, wrap_negative=False, index_base=0, out=None)"
    assert plain(embedding_bag) == (
        "(weight, indices, offsets=None, per_sample_weights=None, *, mode='sum', include_last_offset=False, "
        "padding_idx=None, scale_grad_by_freq=False, index_base=0, out=None)"
    )


@pytest.mark.parametrize("shift", range(8))
def test_misaligned_views(on, shift):
    x = normal(1040, "float16")[shift : shift + 1024]
    assert_close(on(hard_sigmoid, x), np.clip(0.2 * wide(x) + 0.5, 0, 1), 1)


@pytest.mark.parametrize(
    "view",
    [
        np.transpose,
        lambda x: x[::-1],
        lambda x: x[:, ::-2],
        lambda x: x[:, 4:12],
        lambda x: np.broadcast_to(x[0], x.shape),
    ],
    ids=["transposed", "reversed", "stepped", "columns", "broadcast"],
)
def test_strided_arrays(on, view):
    x = view(normal((16, 16)))
    indices = integers(16, 40)[::2]
    assert_close(on(eltwise, [x, x.copy()]), 2 * wide(x))
    assert_equal(on(embedding, x, indices), x[indices])
    y, pullback = on.vjp(embedding_bag, x, indices, np.array([0, 7]))
    assert_close(y, bags(x, indices, [0, 7, 20])[0], 20 * np.abs(x).max())
    dy = np.broadcast_to(np.float32(2), y.shape)
    assert_equal(pullback(dy)["weight"], scattered(16, indices, np.full((20, x.shape[1]), 2)))


@pytest.mark.parametrize("shape", [(70, 136), (3, 40, 64), (33, 35), (70, 520)])
def test_an_operand_that_runs_across_the_result(on, shape):
    a, b = normal(shape, "float16"), normal((*shape[:-2], shape[-1], shape[-2]), "float16", 1).swapaxes(-1, -2)
    assert_close(on(eltwise, [a, b]), wide(a) + wide(b))


def test_packed_and_byte_swapped_numpy_arrays_are_read():
    records = np.zeros(3, [("flag", "u1"), ("value", "f4")])
    records["value"] = [1, 2, 3]
    assert_equal(eltwise([records["value"], np.array([1, 1, 1], ">f4")]), [2, 3, 4])


def test_out_may_be_strided(on):
    whole = on.put(np.zeros((2, 4), np.float32))
    out = whole[:, ::2].T
    assert embedding(on.put(W), on.put(np.array([3, 0])), out=out) is out
    assert_equal(on.get(whole), [[7, 0, 1, 0], [8, 0, 2, 0]])


def test_overlapping_out_gives_numpys_result(on):
    original = normal(5000)
    x = on.put(original.copy())
    eltwise([x[:-1], x[1:]], out=x[1:])
    assert_close(on.get(x)[1:], wide(original[:-1]) + original[1:])
    table = on.put(W.copy())
    gather(table, on.put(np.array([3, 2, 1, 0])), out=table)
    assert_equal(on.get(table), W[::-1])


def test_out_is_checked(on):
    x = on.put(f32([1, 2]))
    with pytest.raises(ValueError, match=r"out \(for y\) has shape \(3,\), but must have shape \(2,\)"):
        hard_sigmoid(x, out=on.put(f32([0, 0, 0])))
    with pytest.raises(TypeError, match="is float64, but must be float32"):
        hard_sigmoid(x, out=on.put(np.zeros(2)))
    with pytest.raises(ValueError, match=r"share memory|read-only"):
        hard_sigmoid(x, out=on.xp.broadcast_to(x[:1], (2,)))


def test_vjp_refuses_to_overwrite_what_the_gradient_needs(on):
    a, b = on.put([f32([2, 3]), f32([4, 5])])
    with pytest.raises(ValueError, match=r"the gradient needs xs\[0\]"):
        opgen.vjp(eltwise, [a, b], mode="prod", out=a)
    assert_equal(on.get(a), [2, 3])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: embedding(W.astype(np.int32), np.array([0])),
            TypeError,
            "weight is int32, but must be float16 or",
        ),
        (
            lambda: embedding(W, np.array([0]), np.zeros(2)),
            TypeError,
            "bias is float64, but weight is float32",
        ),
        (lambda: gather(W, f32([0])), TypeError, "indices must have an integer dtype"),
        (lambda: gather(W, np.array([True])), TypeError, "indices must have an integer dtype"),
        (lambda: gather(W, [0, 1]), TypeError, "indices must be an array, not a list"),
        (lambda: gather(W, None), TypeError, "indices must be an array, not None"),
        (lambda: gather(W, np.array([0]), axis=0.0), TypeError, "axis must be an int"),
        (lambda: hard_sigmoid(W, "1"), TypeError, "alpha must be a float"),
        (lambda: hard_sigmoid(W, None), TypeError, "alpha must be a float"),
        (lambda: hard_sigmoid(W.astype(complex)), TypeError, "complex128"),
        (lambda: hard_sigmoid(np.ma.masked_less(W, 2)), TypeError, "masked"),
        (lambda: eltwise(W), TypeError, "xs must be a list"),
        (lambda: eltwise([W], mode="summ"), ValueError, "did you mean `sum`"),
        (
            lambda: embedding(W[0], np.array([0])),
            ValueError,
            r"weight has shape \(2,\), but is declared T\[V, D\]",
        ),
        (lambda: embedding(W, np.array([0]), f32([1, 2, 3])), ValueError, "D is 2 in weight"),
        (lambda: embedding(W, np.array([0]), index_base=2), ValueError, "index_base must be one of 0, 1"),
        (lambda: opgen.backward(gather, {"x": W, "indices": W, "axes": 1}, W), TypeError, "did you mean `axis`"),
        (lambda: opgen.backward(gather, (W, W), W), TypeError, "saved must be a dictionary"),
        (lambda: opgen.vjp(len, W), TypeError, "expected an op"),
    ],
)
def test_bad_arguments_are_explained(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_libraries_cannot_be_mixed(gpu):
    with pytest.raises(TypeError, match="weight is a CuPy array, but indices is a NumPy array"):
        embedding(gpu.put(W), np.array([0]))


@pytest.mark.parametrize("into_dtype", ["float16", "float32"])
def test_into_adds_the_scaled_gradient_to_touched_rows_with_one_rounding(on, into_dtype):
    total = on.put(np.array([[-0.0] * 8, [2048] * 8, [np.nan] * 8], into_dtype))
    _, pullback = opgen.vjp(embedding, *on.put((np.zeros((3, 8), np.float16), np.array([1, 1, 1, 1]))))
    gradients = pullback(on.put(np.full((4, 8), 2, np.float16)), into={"weight": total}, scale=0.5)
    assert gradients["weight"] is total
    assert on.get(total).tobytes() == np.array([[-0.0] * 8, [2052] * 8, [np.nan] * 8], into_dtype).tobytes()


def test_into_may_be_the_table_that_another_gradient_reads(on):
    table = on.put(W.copy())
    y, pullback = opgen.vjp(embedding_bag, table, *on.put((np.array([0, 2]), np.array([0]), f32([2, 3]))))
    gradients = pullback(on.xp.ones_like(y), into={"weight": table}, scale=-1)
    assert_equal(on.get(gradients["per_sample_weights"]), [-3, -11])
    assert_equal(on.get(table), [[-1, 0], [3, 4], [2, 3], [7, 8]])


def test_into_takes_a_list_for_a_list(on):
    total = on.put(f32([10, 10]))
    _, pullback = on.vjp(eltwise, [f32([1, 2]), f32([3, 4])], mode="prod")
    assert_equal(pullback(f32([1, 1]), into={"xs": [None, total]})["xs"], [[3, 4], [11, 12]])


def test_forward_saves_only_what_backward_needs(on):
    table, indices, offsets = on.put((W, np.array([0, 3, 1]), np.array([0, 2])))
    y, saved = opgen.forward(embedding_bag, table, indices, offsets, mode="max")
    arrays = [name for name, value in saved.items() if isinstance(value, on.xp.ndarray)]
    assert [name.partition(".")[0] for name in arrays] == ["indices", "offsets", "argmax"]
    from_arguments = {"weight": table, "indices": indices, "offsets": offsets, "mode": "max"}
    for each in (saved, from_arguments):
        gradient = opgen.backward(embedding_bag, each, on.xp.ones_like(y))["weight"]
        assert_equal(on.get(gradient), [[0, 0], [1, 1], [0, 0], [1, 1]])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"wrt": ["indices"]}, ValueError, "'indices' has no gradient"),
        ({"wrt": ["bias"]}, ValueError, "bias was not passed"),
        ({"wrt": [], "into": {"weight": W.copy()}}, ValueError, "not in `wrt`"),
        ({"into": {"weight": W[:2].copy()}}, ValueError, r"into\['weight'\] has shape \(2, 2\)"),
        ({"into": {"weight": wide(W)}}, TypeError, "must be float32"),
        ({"dy": W}, ValueError, r"the gradient of y has shape \(4, 2\)"),
        ({"scale": "2"}, TypeError, "scale must be a float"),
    ],
)
def test_bad_gradient_requests_are_explained(options, error, message):
    y, pullback = opgen.vjp(embedding, W, np.array([0]))
    with pytest.raises(error, match=message):
        pullback(**{"dy": y} | options)


def test_a_lookup_may_overwrite_its_own_indices(on):
    indices = on.put(np.ones((40, 100), np.int64).T)
    gather(on.put(np.arange(4) * 100), indices, out=indices)
    assert (on.get(indices) == 100).all()


def test_where_there_are_several_devices_a_call_makes_its_own_current(on, monkeypatch):
    x = on.put(np.array([-1, 2], "float32"))
    runtime = library_of(type(x)).runtime(x)
    monkeypatch.setattr(runtime, "may_need_activating", True)
    op = fresh("relu")
    op(x)
    with mock.patch.object(runtime, "activated", wraps=runtime.activated) as activated:
        assert on.get(op(x)).tolist() == [0, 2]
    activated.assert_called_once()


def test_several_outputs_need_a_tuple_with_a_gradient_for_each(on):
    x = normal((2, 4))
    pullback = on.vjp(fresh("add_rms_norm"), x, x)[1]
    for dy, error in (x, TypeError), ((x,), ValueError):
        with pytest.raises(error, match="dy must be a tuple with one member for each of y, total"):
            pullback(dy)

"""Gradients that read one saved bit for each element, run here on small arrays."""

import contextlib

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import opgen
import opgen.torch
from helpers import FLOATS, assert_equal, fresh, last_steps, normal
from opgen.gradient import masks
from opgen.op import op_of
from opgen.plan.memory import on_device


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(masks, "FEWEST_ELEMENTS", 0)


def arrays_read(op):
    formulas = [each for step in last_steps(op) for each in on_device(step.work.formulas())]
    return {each.attr.name.partition(".")[0] for each in formulas if each.op in ("load", "pack")}


def elementwise(define, formula, gradient=None):
    text = f"name: own\ninputs: {{a: T, b: T}}\noutputs: {{y: T}}\ncompute: y = {formula}\n"
    return define(text + f"gradients:\n  a: {gradient}\n" * bool(gradient))


@pytest.mark.parametrize("name", ["relu", "leaky_relu", "hard_sigmoid"])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(8,), (3, 70, 12)])
def test_the_bits_give_the_gradient_that_the_arrays_do(on, name, dtype, shape):
    op, x, dy = fresh(name), normal(shape, dtype), normal(shape, dtype, 1)
    x.flat[:7], dy.flat[1:4] = [np.nan, 0, -np.inf, -2.5, 2.5, np.inf, -0.0], [np.nan, np.inf, np.inf]
    y, pullback = on.vjp(op, x)
    assert_equal(y, on(op, x))
    assert_equal(pullback(dy)["x"], on.get(opgen.backward(fresh(name), on.put({"x": x}), on.put(dy))["x"]))
    assert arrays_read(op) == {"mask", "d:y"}


def test_the_kernel_that_makes_the_result_packs_the_bits_even_in_place(on):
    op, x = fresh("relu"), normal((50, 12))
    given = on.put(x.copy())
    y, saved = opgen.forward(op, given, out=given)
    assert_equal(on.get(y), np.maximum(x, 0))
    (bits,) = (on.get(saved[name]) for name in saved.keys() - {"x", "y"})
    assert_equal(bits.ravel(), np.packbits(x > 0, bitorder="little"))
    calls = op_of(op).savings.popitem()[1].routine.prepared.values()
    assert {len(each.loaded.program.kernels) for each in calls} == {1}


def test_one_op_serves_sizes_and_orders_with_and_without_bits(on):
    op, plain, turned = fresh("relu"), normal((6, 12)), normal((12, 6), seed=1).T
    for x, dy in (plain, plain), (plain, turned), (turned, plain), (plain[:5], plain[1:]), (plain[:0], plain[:0]):
        gradient = opgen.vjp(op, on.put(x))[1](on.put(dy))["x"]
        assert_equal(on.get(gradient), np.where(x > 0, dy, 0))
        assert gradient.flags.c_contiguous


def test_gaps_between_rows_keep_the_bits_and_other_orders_do_not(on):
    op, whole, dy = fresh("leaky_relu"), normal((12, 15)), normal((12, 12), seed=1)
    for x, has_bits in (whole[:, 3:], True), (whole[:, 3:].T, False), (whole[::-1, :2:-1].T, False):
        saved = opgen.forward(op, on.put(x), 0.5)[1]
        assert (len(saved) == 3) == has_bits
        assert_equal(on.get(opgen.backward(op, saved, on.put(dy))["x"]), np.where(x > 0, dy, dy / 2))


def test_the_bits_serve_some_of_the_inputs_and_add_into_an_array(on, define):
    op = elementwise(define, "maximum(0, a + b)")
    a, b, dy, total = (normal((5, 8), seed=seed) for seed in range(4))
    into = on.put(total.copy())
    opgen.vjp(op, *on.put([a, b]))[1](on.put(dy), wrt=["b"], into={"b": into}, scale=2)
    assert_equal(on.get(into), total + 2 * np.where(a + b > 0, dy, 0))
    assert arrays_read(op) == {"mask", "d:y"}


@pytest.mark.parametrize(
    ("formula", "gradient"),
    [
        ("maximum(0, a) * b", None),
        ("maximum(0, a) + maximum(0, b)", None),
        ("a + b", "where(a * dy > 0, dy, 0)"),
        ("a + b", "where(max(a) > 0, dy, 0)"),
        ("a + b", None),
        ("maximum(0, a + b[::-1])", None),
    ],
)
def test_no_bits_are_saved_where_one_mask_is_not_enough(on, define, formula, gradient):
    saved = opgen.forward(elementwise(define, formula, gradient), *on.put([normal(16), normal(16, seed=1)]))[1]
    assert saved.keys() == {"a", "b"}


def test_a_saved_output_is_read_beside_the_bits_that_it_was_made_from(on, define):
    op = define("""
        name: counted
        inputs: {a: T, b: T}
        outputs: {y: T, n: int8}
        compute: |
          n = where(a > 0, where(b > 0, 2, 1), 0)
          y = where(a > 0, a * n, 0)
        gradients:
          a: where(a > 0, dy * n, 0)
    """)
    a, b, dy = (normal(24, seed=seed) for seed in range(3))
    assert_equal(on.vjp(op, a, b)[1]((dy, None))["a"], np.where(a > 0, dy * np.where(b > 0, 2, 1), 0))


def test_bits_of_another_size_are_refused(on):
    op = fresh("leaky_relu")
    saved, other = (opgen.forward(op, on.put(normal(size)))[1] for size in (32, 16))
    with pytest.raises(ValueError, match=r"mask\.\w+ has shape"):
        opgen.backward(op, other | {"x": saved["x"]}, on.put(normal(32)))


@pytest.mark.parametrize("name", ["relu", "leaky_relu"])
def test_autograd_takes_first_and_second_derivatives(device, name):
    op, x = fresh(name), torch.tensor(normal((4, 6), "float64"), device=device, requires_grad=True)
    y = op(x)
    assert [each.dtype for each in y.grad_fn.saved_tensors] == [torch.float64, torch.uint8]
    assert torch.autograd.gradcheck(op, x)
    assert torch.autograd.gradgradcheck(lambda x: op(x) ** 2, x)
    with FlopCounterMode(display=False):
        torch.testing.assert_close(torch.autograd.grad(y, x, x)[0], y)


@pytest.mark.parametrize("watched", [{"forward"}, {"backward"}, {"forward", "backward"}])
@pytest.mark.parametrize("strides", [(24, 1), (30, 1), (1, 8)])
def test_a_dispatch_mode_changes_nothing_that_a_checkpoint_saves(device, watched, strides):
    def mode(name):
        return FlopCounterMode(display=False) if name in watched else contextlib.nullcontext()

    op, x = fresh("leaky_relu"), torch.randn(240, device=device).as_strided((8, 24), strides).requires_grad_()
    with mode("forward"):
        y = checkpoint(lambda x: op(x, 0.5) ** 2, x, use_reentrant=False)
    with mode("backward"):
        y.backward(torch.ones_like(y))
    torch.testing.assert_close(x.grad, torch.where(x > 0, 2 * x, x / 2))


def test_a_recorded_gradient_runs_on_other_strides(device):
    op, (x, dy) = fresh("relu"), torch.randn(2, 16, 16, device=device)
    graph = make_fx(lambda x, dy: torch.autograd.grad(op(x), x, dy)[0])(x.clone().requires_grad_(), dy)
    torch.testing.assert_close(graph(x.T, dy), dy * (x.T > 0))

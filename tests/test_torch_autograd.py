"""Ops on tensors, in eager mode."""

import contextlib
import gc
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import opgen
import opgen.torch
from helpers import run_python
from opgen import ops, resources
from opgen.op import op_of
from torch_helpers import as_function_of_floats, sample_call, value_and_gradients


def randn(*shape, device="cpu", **options):
    return (
        torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)), **options).to(device).requires_grad_()
    )


@pytest.mark.parametrize("name", resources.bundled_specs())
def test_opcheck_and_gradcheck(device, name):
    op, arguments = sample_call(name, device)
    assert set(opgen.torch.opcheck(op, **arguments).values()) == {"SUCCESS"}
    function, floats = as_function_of_floats(op, arguments)
    if op_of(op).only_updates:
        # Optimizers have no float64, and cannot write over a leaf.
        def on_copies(*doubles):
            return function(*(each.float() for each in doubles))

        assert torch.autograd.gradcheck(on_copies, [each.double() for each in floats], eps=1e-3, atol=1e-3)
    else:
        assert not floats or torch.autograd.gradcheck(function, floats)


@pytest.mark.parametrize(
    "name",
    [
        "gelu",
        "relu",
        "swiglu",
        "eltwise",
        "embedding",
        "embedding_bag",
        "gather",
        "softmax",
        "layer_norm",
        "softmax_bag",
    ],
)
def test_second_derivatives(device, name):
    choices = {"eltwise": {"mode": "prod"}, "embedding_bag": {"mode": "mean"}}.get(name, {})
    assert torch.autograd.gradgradcheck(*as_function_of_floats(*sample_call(name, device, **choices)))


@pytest.mark.parametrize("ending", ["y = mean(x) ** 2 * sum(x)", "y = tanh(x)\ngradients: {x: dy * (1 - y * y)}"])
def test_second_and_third_derivatives_pass_through_what_was_saved(define, ending):
    op = define(f"name: f\ninputs: {{x: T}}\noutputs: {{y: T}}\ncompute: {ending}")
    x = randn(3, dtype=torch.float64)
    assert torch.autograd.gradgradcheck(op, [x])
    assert torch.autograd.gradgradcheck(lambda x: torch.autograd.grad(op(x).sum(), x, create_graph=True), [x])


def test_a_second_derivative_that_would_be_wrong_raises():
    x = randn(3)
    (gradient,) = torch.autograd.grad(ops.segment_reduce(x, torch.tensor([0]), mode="prod"), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="prod"):
        gradient.sum().backward()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_tensors_and_views(device, dtype):
    x = randn(8, 6, device=device, dtype=dtype)
    ours = value_and_gradients(lambda x: ops.softmax(x.T[1:]), x)
    assert ours[0][0].dtype == dtype
    assert_close(ours, value_and_gradients(lambda x: x.T[1:].float().softmax(-1).to(dtype), x))


def test_a_lazily_negated_view_is_read_right():
    assert ops.relu(torch.tensor([1 + 2j, 1 - 3j]).conj().imag).tolist() == [0, 3]


def test_only_what_backward_needs_is_saved_and_computed(device):
    weight, scales = randn(5, 2, device=device), randn(3, device=device)
    indices, offsets = torch.tensor([[1, 2, 2], [0, 1, 1]], device=device)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        y = ops.embedding_bag(weight, indices, offsets, scales.detach())
    assert {each.data_ptr() for each in saved} == {each.data_ptr() for each in (indices, offsets, scales)}
    assert y.grad_fn.call[0].derivative.task.wrt == ("weight",)


def test_an_input_that_backward_does_not_need_is_freed():
    x = randn(3) * 2
    alive, y = weakref.ref(x), ops.relu(x)
    del x
    gc.collect()
    assert alive() is None
    assert y.requires_grad


def test_in_place_changes_are_noticed(device):
    x = randn(3, device=device) * 1
    y = ops.gelu(x)
    with torch.no_grad():
        ops.relu(x, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_out_keeps_the_gradient(device):
    x = randn(6, device=device)

    def in_place(x):
        hidden = x * 3
        assert ops.relu(hidden, out=hidden) is hidden
        return hidden

    assert_close(value_and_gradients(in_place, x), value_and_gradients(lambda x: F.relu(x * 3), x))
    with pytest.raises(RuntimeError, match="leaf Variable"):
        ops.relu(x, out=x)


def test_float_scalars_belong_to_their_own_call():
    x = torch.tensor([-1.0], requires_grad=True)
    first, second = ops.leaky_relu(x, 0.5), ops.leaky_relu(x, 0.25)
    assert [torch.autograd.grad(y, x)[0].item() for y in (first, second)] == [0.5, 0.25]


def test_no_grad_and_inference_mode():
    x = randn(3)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            y = ops.relu(x)
            assert not ops.relu(y, out=y).requires_grad
    assert ops.relu(x).requires_grad


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(device, reentrant):
    gradients = []
    for wrap in (lambda f, x: f(x), lambda f, x: checkpoint(f, x, use_reentrant=reentrant)):
        x = randn(4, 8, device=device)
        wrap(lambda x: ops.gelu(ops.layer_norm(x)), x).square().sum().backward()
        gradients.append(x.grad)
    assert torch.equal(*gradients)


def test_autocast_widens_floats_that_differ(device):
    x, weight, linear = randn(4, 8, device=device), randn(8, device=device), torch.nn.Linear(8, 8, device=device)
    with torch.autocast(device, torch.bfloat16):
        hidden = linear(x)
        y = ops.layer_norm(hidden, weight)
        assert ops.gelu(hidden).dtype == torch.bfloat16
    assert_close(y, F.layer_norm(hidden.float(), (8,), weight))
    y.sum().backward()
    assert x.grad.dtype == weight.grad.dtype == torch.float32
    with pytest.raises(TypeError, match="weight is float32, but x is bfloat16"):
        ops.layer_norm(hidden, weight)


def test_forward_mode_is_refused_rather_than_dropped():
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError):
        ops.relu(torch.autograd.forward_ad.make_dual(torch.ones(2), torch.ones(2)))


def test_a_deferred_error_is_raised_once_in_the_callers_thread(device):
    weight = randn(4, 2, device=device)
    with pytest.raises(IndexError, match="is 9"), opgen.deferred_checks():
        ops.embedding(weight, torch.tensor([1, 9], device=device)).sum().backward()
    ops.embedding(weight, torch.tensor([1], device=device)).sum().backward()
    opgen.synchronize()


def test_libraries_and_devices_cannot_be_mixed(device):
    with pytest.raises(TypeError, match="x is a PyTorch array, but indices is a NumPy array"):
        ops.gather(torch.ones(2, device=device), np.array([0]))
    with pytest.raises(ValueError, match="different devices"):
        ops.gather(torch.ones(2, device=device), torch.tensor([0], device="meta" if device == "cpu" else "cpu"))
    with pytest.raises(TypeError, match="dense"):
        ops.relu(torch.eye(2).to_sparse())


def test_importing_opgen_does_not_import_torch():
    code = "import sys, numpy, opgen.ops; opgen.ops.relu(numpy.ones(1)); print('torch' in sys.modules)"
    assert run_python(code) == "False\n"


def test_work_follows_pytorchs_stream_and_allocator(gpu):
    x = torch.zeros(1 << 20, device="cuda")
    ops.relu(x)
    torch.cuda.synchronize()
    before = torch.cuda.memory_allocated()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        y = ops.relu(x.fill_(7))
        assert y.min().item() == 7
    assert torch.cuda.memory_allocated() - before == y.nbytes


def test_a_cuda_graph_captures_forward_and_backward(gpu):
    weight, offsets = randn(50, 8, device="cuda"), torch.tensor([0, 3000], device="cuda")
    indices = torch.zeros(9000, dtype=torch.int64, device="cuda")
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def step():
        return torch.autograd.grad(ops.gelu(ops.embedding_bag(weight, indices, offsets, mode="mean")).sum(), weight)[0]

    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    with torch.cuda.graph(graph):
        gradient = step()
    indices.random_(50)
    graph.replay()
    assert torch.equal(gradient, step())


def test_gradients_without_plain_memory(device):
    x = randn(8, device=device)
    (plain,) = torch.autograd.grad(ops.silu(x), x, torch.ones_like(x))
    assert not torch.autograd.grad(torch.sgn(ops.silu(x)).sum(), x)[0].any()
    for dy in (torch._neg_view(-torch.ones_like(x)), torch.ones_like(x).to_sparse()):
        assert torch.equal(torch.autograd.grad(ops.silu(x), x, dy)[0], plain)


def test_a_tensor_without_memory_never_takes_a_warm_call(device):
    x = torch.ones(8, device=device)
    assert torch.equal(ops.silu(x), torch.func.functionalize(ops.silu)(x))
    x.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="with memory"):
        ops.silu(x)


@pytest.mark.parametrize("how", ["compiled", "under autograd"])
def test_a_refused_update_changes_nothing(device, how):
    weight = torch.ones(3, 2, device=device, requires_grad=how != "compiled").clone()
    step = torch.compile(ops.sgd, backend="aot_eager") if how == "compiled" else ops.sgd
    with pytest.raises(IndexError), opgen.deferred_checks():
        step(weight, (torch.tensor([0, 7], device=device), torch.ones(2, 2, device=device)))
    assert (weight == 1).all()


@pytest.mark.parametrize("watched", ["forward", "backward"])
def test_checkpointing_with_a_dispatch_mode_around_only_one_pass(device, watched):
    x, shift = (torch.randn(40, width, device=device, requires_grad=True) for width in (8, 1))
    modes = {"forward": contextlib.nullcontext(), "backward": contextlib.nullcontext()}
    modes[watched] = FlopCounterMode(display=False)
    with modes["forward"]:
        y = checkpoint(lambda x, shift: ops.log_softmax(x) + shift.sin(), x, shift, use_reentrant=False)
    with modes["backward"]:
        y.sum().backward()
    assert_close(shift.grad, 8 * shift.detach().cos())
    assert_close(x.grad, 1 - 8 * x.detach().softmax(1))


def test_results_and_gradients_keep_the_channels_last_as_pytorchs_do(device):
    x = randn(2, 8, 5, 3, device=device).detach().to(memory_format=torch.channels_last).requires_grad_()
    y, expected = ops.silu(x), F.silu(x)
    gradients = [torch.autograd.grad(each, x, torch.ones_like(each))[0] for each in (y, expected)]
    assert_close((y, gradients[0]), (expected, gradients[1]), check_stride=True)
    y.mul_(2)


def test_a_gradient_that_needs_no_work_is_not_copied(device):
    a, b, bias = randn(5, 7, device=device), randn(5, 7, device=device), randn(7, device=device)
    dy = torch.rand(5, 7, device=device)
    for _ in range(2):
        da, db, dbias = torch.autograd.grad(ops.eltwise([a, b, bias]), [a, b, bias], dy)
        assert da.data_ptr() == db.data_ptr() == dy.data_ptr()
        assert_close(dbias, dy.sum(0))
    da, db = torch.autograd.grad(ops.add_rms_norm(a, b).y, [a, b], dy)
    assert da.data_ptr() == db.data_ptr()
    assert_close(da, torch.autograd.grad(F.rms_norm(a + b, [7]), a, dy)[0])


def test_leaves_that_get_the_same_gradient_each_have_their_own(device):
    a, b, dy = randn(5, 7, device=device), randn(5, 7, device=device), torch.ones(5, 7, device=device)
    for _ in range(3):
        ops.eltwise([a, b]).backward(dy)
        a.grad.zero_()
    assert (b.grad == 3).all()
    assert (dy == 1).all()
    gradients = opgen.vjp(ops.eltwise, [a.detach(), b.detach()])[1](dy)["xs"]
    assert len({each.data_ptr() for each in (*gradients, dy)}) == 3

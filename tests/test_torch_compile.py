"""Ops under PyTorch's compilers and tracers."""

import base64
import io
import json

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import opgen.torch
from helpers import ROOT, run_python
from opgen import ops
from torch_helpers import value_and_gradients


def layers(weight, gain, indices, offsets):
    pooled = ops.embedding_bag(weight, indices, offsets, mode="max")
    normed = ops.add_rms_norm(pooled, ops.gelu(pooled), gain, 1e-3)
    spread = ops.index_add(normed.y, offsets * 0, ops.eltwise([normed.total, pooled], [0.5, 2.0]))
    return ops.message_passing(ops.swiglu(spread), offsets * 0, offsets * 0, num_targets=len(indices))


def inputs(device, count=7, bags=3):
    torch.manual_seed(count)
    floats = (torch.randn(shape, device=device, requires_grad=True) for shape in ((11, 8), (8,)))
    return *floats, torch.randint(11, (count,), device=device), torch.arange(bags, device=device)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_one_full_graph_serves_every_size(device, backend):
    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(layers, fullgraph=True, dynamic=True, backend=counter)
    compiled(*inputs(device))
    counter.frame_count = 0
    for count, bags in ((7, 3), (20, 5), (13, 9)):
        arguments = inputs(device, count, bags)
        assert_close(value_and_gradients(compiled, *arguments), value_and_gradients(layers, *arguments))
    assert counter.frame_count == 0
    weight, gain, indices, offsets = inputs(device)
    with pytest.raises(IndexError, match="out of range"):
        compiled(weight, gain, indices + 11, offsets)


def test_compiled_autograd_goes_back_through_eager_calls(device):
    torch.compiler.reset()
    arguments = inputs(device)
    expected = torch.autograd.grad(layers(*arguments).sum(), arguments[:2])
    loss = layers(*arguments).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        loss.backward()
    assert_close([each.grad for each in arguments[:2]], expected)


def test_vjp_in_a_compiled_function_runs_between_its_graphs(device):
    def step(x):
        y, pullback = opgen.vjp(ops.softmax, x * 2)
        return pullback(y + 1)["x"] * 3

    torch.compiler.reset()
    compiled = torch.compile(step, backend="aot_eager")
    for width in (5, 9, 5):
        x = torch.randn(4, width, device=device)
        assert_close(compiled(x), step(x))


def test_the_very_first_call_may_be_a_compiled_one():
    code = """
        import torch, opgen.ops
        compiled = torch.compile(lambda x: opgen.ops.relu(x) + 1, fullgraph=True, backend="aot_eager")
        print(compiled(torch.tensor([-1.0, 2.0])))
    """
    assert "tensor([1., 3.])" in run_python(code)


def test_updates_and_autocast_under_compile(device, define):
    update = define("{name: f, inputs: {x: T, step: T}, outputs: {x: T}, compute: x = x - step}")

    def step(x, gain):
        with torch.autocast(device, torch.bfloat16):
            update(x, ops.rms_norm(x @ x, gain))

    ours, eager = (torch.ones(2, 2, device=device) * 3 for _ in range(2))
    torch.compile(step, fullgraph=True, backend="aot_eager")(ours, torch.ones(2, device=device))
    step(eager, torch.ones(2, device=device))
    assert_close(ours, eager)
    assert_close(ours, torch.full_like(ours, 2))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = opgen.torch.EmbeddingBag(11, 8, mode="max")

    def forward(self, indices, offsets):
        return ops.softmax(self.bags(indices, offsets))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_runs_on_other_sizes_and_trains(device, strict):
    model = Model().to(device)
    shapes = ({0: torch.export.Dim("entries")}, {0: torch.export.Dim("bags")})
    with torch.no_grad():
        exported = torch.export.export(model, inputs(device)[2:], dynamic_shapes=shapes, strict=strict)
    torch.export.save(exported, file := io.BytesIO())
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    arguments = inputs(device, 30, 6)[2:]
    results = []
    for each in (loaded, model):
        y = each(*arguments)
        results.append((y, torch.autograd.grad(y[:, 0].sum(), list(each.parameters()))))
    assert_close(*results)


def test_tracers_that_use_real_tensors_see_the_op():
    x = torch.tensor([-1.0, 2.0])
    assert make_fx(lambda x: ops.relu(x))(x)(-x).tolist() == [1, 0]


def test_meta_tensors_give_shapes():
    y = ops.embedding(torch.empty(9, 4, device="meta"), torch.empty(2, 3, dtype=torch.int64, device="meta"))
    assert (y.shape, y.device.type) == ((2, 3, 4), "meta")


def test_a_call_that_an_earlier_release_exported_gives_as_many_results(device):
    call = [1, {"wrt": ["x"], "functional": True}, [], [{"tensor": 0}, -1]]
    spec = (ROOT / "tests/fixtures/derived_log_softmax.yaml").read_text()
    texts = [base64.b64encode(each.encode()).decode() for each in (spec, json.dumps(call))]
    x = torch.randn(5, 3, device=device)
    y, top, total = torch.ops.opgen.run(*texts, [x], [], [])
    torch.testing.assert_close(y, x.log_softmax(1))
    assert top.numel() == total.numel() == 5


def flattened(x):
    return ops.gelu(x).permute(0, 2, 3, 1).view(-1, 8) * 2


def channels_last(count, device):
    return torch.randn(count, 5, 6, 8, device=device).permute(0, 3, 1, 2).requires_grad_()


def test_a_graph_gives_results_the_strides_that_eager_calls_do(device):
    assert set(opgen.torch.opcheck(ops.gelu, channels_last(2, device)).values()) == {"SUCCESS"}
    torch.compiler.reset()
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(flattened, fullgraph=True, dynamic=True, backend=counter)
    for x in (channels_last(3, device), channels_last(7, device)):
        assert_close(value_and_gradients(compiled, x), value_and_gradients(flattened, x))
    assert counter.frame_count == 1
    with FlopCounterMode(display=False):
        watched = value_and_gradients(flattened, x)
    assert_close(watched, value_and_gradients(flattened, x), check_stride=True)
    assert ops.gelu(x.to("meta")).stride() == x.stride()


def test_a_graph_keeps_its_strides_when_it_is_run_on_another_layout(device):
    x = channels_last(3, device).detach()
    assert_close(make_fx(flattened)(x)(x.contiguous()), flattened(x))

"""Calls on real tensors: straight to the kernels, or through autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_tracing, _len_torch_dispatch_stack, is_grad_enabled
from torch.autograd import forward_ad

from opgen.op import Op, regrouped
from opgen.runtime.libraries import Route
from opgen.tasks import Forward, saved_name
from opgen.torch import traced
from opgen.torch.calls import Call, Derivative, delivered, listed, mismatched, needing_gradients, widened
from opgen.torch.tensors import has_memory


def _is_watched() -> bool:
    """Whether something in PyTorch needs to see each operation, which the short path would hide."""
    return bool(_len_torch_dispatch_stack()) or _is_tracing() or forward_ad._current_level >= 0


class _Step:
    """Calls of one kind under autograd. The first finds out how they are differentiated."""

    def __init__(self, call: Call) -> None:
        self.routine = call.op.routine(call.task, call.names)
        self.op, self.task, self.names = call.op, call.task, call.names
        self.derivative: Derivative | None = None
        self.outputs: list[Any] = []


class OpgenFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: _Step, values: Sequence[Any], *tensors: Tensor) -> tuple[Tensor, ...]:
        results, prepared = step.routine.run(values)
        if step.derivative is None:
            program = prepared.variant.program
            names = [result.name for result in program.goal.results]
            names = [saved_name(program.graph, name) for name in names] if isinstance(step.task, Forward) else names
            step.outputs = list(program.graph.outputs.values())
            call = Call(step.op, step.task, step.names, listed(values))
            step.derivative = Derivative(call, names, program.goal.needed_later)
        step.derivative.remember(ctx, values, tensors, results)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        derivative: Derivative = ctx.derivative
        if all(each is None for each in gradients):
            return (None,) * (2 + len(derivative.wanted))
        values = derivative.values(ctx, gradients)
        found: Sequence[Tensor]
        if _is_watched() or not all(each is None or type(each) is Tensor for each in gradients):
            found = traced.run(Call(derivative.op, derivative.task, derivative.names, values))
        elif is_grad_enabled():
            call = Call(derivative.op, derivative.task, derivative.names, values)
            found = _apply(_Step(call), values, *call.tensors().values())
        else:
            found = derivative.routine.run(values)[0]
        return None, None, *derivative.per_tensor(found)


# `Function.apply` spends microseconds on function transforms, whose tensors never come this way.
_apply: Any = super(torch.autograd.Function, OpgenFunction).apply


def route(op: Op, values: Sequence[Any], arrays: Sequence[Any], direct: Route) -> Route:
    if not all(isinstance(each, Tensor) for each in arrays):
        return direct

    def through_dispatcher(values: Sequence[Any], data: list[Any], arrays: list[Any]) -> Any:
        return op.packed(traced.call(op, values))

    if not all(map(has_memory, arrays)):
        return through_dispatcher
    has_gradients = any(each.requires_grad for each in arrays)
    to_cast, device_type = mismatched(op, values), arrays[0].device.type
    writes = any(output.in_place for output in op.spec.outputs)
    step: _Step | None = None

    def run(values: Sequence[Any], data: list[Any], arrays: list[Any]) -> Any:
        nonlocal step
        if _is_watched():
            return through_dispatcher(values, data, arrays)
        if to_cast and torch.is_autocast_enabled(device_type):
            return op.call(*widened(values, to_cast))
        if not (has_gradients and is_grad_enabled()):
            return direct(values, data, arrays)
        inputs = values[:-1]
        if step is None:
            tensors = Call(op, Forward(), (), listed(inputs)).tensors()
            step = _Step(Call(op, Forward(needing_gradients(tensors, op), functional=True), (), inputs))
        if op.is_simple and values[-1] is None and not writes:
            return _apply(step, inputs, *arrays)[0]
        tensors = Call(op, step.task, (), listed(inputs)).tensors()
        results = _apply(step, inputs, *tensors.values())
        return op.packed(delivered(op, values, regrouped(iter(results), step.outputs)))

    return run

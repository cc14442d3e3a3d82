"""Calls on real tensors: straight to the kernels, or through autograd."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_tracing, _len_torch_dispatch_stack, is_grad_enabled
from torch.autograd import forward_ad

from opgen.graph.arguments import Standin, regrouped
from opgen.op import Op, Route
from opgen.runtime.dynamo import is_compiling, outside_graph
from opgen.runtime.keys import Key, reading
from opgen.runtime.libraries import Detour
from opgen.runtime.prepared import Prepared
from opgen.runtime.variant import Loaded, Variant
from opgen.tasks import Forward, saved_name
from opgen.torch import traced
from opgen.torch.calls import (
    AnyTask,
    Call,
    Derivative,
    delivered,
    listed,
    mismatched,
    needing_gradients,
    widened,
    with_copies_to_save,
)
from opgen.torch.tensors import has_memory


def _is_watched() -> bool:
    """Whether something in PyTorch needs to see each operation, which the short path would hide."""
    return _len_torch_dispatch_stack() > 0 or _is_tracing() or forward_ad._current_level >= 0


@dataclass(slots=True)
class _Tape:
    """Calls with one key under autograd."""

    prepared: Prepared
    derivative: Derivative
    standins: dict[int, Standin]
    # The latest backward pass, with the key of its tensors: all else is settled by the forward pass's key.
    backward: tuple[Key, Prepared] | None = None

    def apply(self, data: list[Any], arrays: list[Any]) -> Any:
        return _apply((self, data, arrays), *self.derivative.pick_wanted(arrays))


class _Step:
    """Calls of one form under autograd. The first on each variant finds out how they are differentiated."""

    def __init__(self, op: Op, task: AnyTask, names: tuple[str, ...]) -> None:
        self.op, self.task, self.names = op, task, names
        self.routine = op.routine(task, names)
        self.derivatives: dict[Variant, Derivative] = {}

    def derivative(self, loaded: Loaded, values: Sequence[Any]) -> Derivative:
        program = loaded.program
        names = [result.name for result in program.goal.results]
        names = [saved_name(program.graph, name) for name in names] if isinstance(self.task, Forward) else names
        call = Call(self.op, self.task, self.names, listed(values))
        return self.derivatives.setdefault(loaded.variant, Derivative(call, names, program.goal.needed_later))

    def tape(self, values: Sequence[Any], key: Key, data: list[Any], arrays: list[Any]) -> _Tape:
        prepared = self.routine.find(values, key, data, arrays)
        derivative = self.derivatives.get(prepared.loaded.variant) or self.derivative(prepared.loaded, values)
        return _Tape(prepared, derivative, derivative.standins(arrays))

    def apply(self, values: Sequence[Any]) -> tuple[Any, Loaded]:
        key, data, arrays = reading(values)
        tape = self.tape(values, key, data, arrays)
        return tape.apply(data, arrays), tape.prepared.loaded


class OpgenFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[_Tape, list[Any], list[Any]], *wanted: Tensor) -> tuple[Tensor, ...]:
        tape, data, arrays = call
        results = tape.prepared.run(data, arrays)
        ctx.save_for_backward(*tape.derivative.pick_saved(arrays))
        ctx.set_materialize_grads(False)
        # For its scalars. Saved tensors are read anew, and no kernel looks at the others' addresses.
        ctx.call = tape, data
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if is_compiling():
            return outside_graph(OpgenFunction.backward)(ctx, *gradients)
        tape, data = ctx.call
        derivative, saved, latest = tape.derivative, ctx.saved_tensors, tape.backward
        key, addresses, arrays = reading(saved + gradients)
        if latest and latest[0] == key and not (is_grad_enabled() or _is_watched()):
            return None, *latest[1].run([*derivative.arrange(addresses + data)], arrays)
        if all(each is None for each in gradients):
            return (None,) * (1 + len(derivative.wanted))
        if _is_watched() or not all(each is None or has_memory(each) for each in gradients):
            dense = [each if each is None else each.to_dense() for each in gradients]
            values = derivative.values([*saved, *dense], data, tape.standins)
            return None, *traced.run(Call(derivative.op, derivative.task, derivative.names, values))
        values = derivative.values(saved + gradients, data, tape.standins)
        if is_grad_enabled():
            return None, *_Step(derivative.op, derivative.task, derivative.names).apply(values)[0]
        found, prepared = derivative.routine.run(values)
        tape.backward = key, prepared
        return None, *found


# `Function.apply` spends microseconds on function transforms, whose tensors never come this way.
_apply: Any = super(torch.autograd.Function, OpgenFunction).apply
# The same on the way back, where PyTorch would look for the method to call every time.
vars(OpgenFunction)["_backward_cls"].apply = OpgenFunction.backward


def detour(op: Op, arrays: Sequence[Any]) -> Detour | None:
    if not all(isinstance(each, Tensor) for each in arrays):
        return None
    is_readable = all(map(has_memory, arrays))
    has_gradients, device_type = any(each.requires_grad for each in arrays), arrays[0].device.type
    is_fresh = op.is_simple and not any(output.in_place for output in op.spec.outputs)
    to_cast: list[int] | None = None
    step: _Step | None = None

    def run(values: Sequence[Any], route: Route, data: list[Any], arrays: list[Any]) -> Any:
        nonlocal step, to_cast
        if (tape := route.kept) and not to_cast and is_grad_enabled() and not _is_watched():
            return tape.apply(data, arrays)[0]
        if not is_readable or _is_watched():
            return op.packed(traced.call(op, values))
        if to_cast is None:
            to_cast = mismatched(op, values)
        if to_cast and torch.is_autocast_enabled(device_type):
            return op.call(*widened(values, to_cast))
        if not (has_gradients and is_grad_enabled()):
            return None
        if step is None:
            tensors = Call(op, Forward(), (), listed(values[:-1])).tensors()
            step = _Step(op, Forward(needing_gradients(tensors, op), functional=True), op.out_names[:1])
        if is_fresh and values[-1] is None:
            route.kept = route.kept or step.tape(values, route.key, data, arrays)
            return route.kept.apply(data, arrays)[0]
        results, loaded = step.apply((*with_copies_to_save(op, values[:-1]), None))
        return op.packed(delivered(op, values, regrouped(iter(results), loaded.program.graph.outputs.values())))

    return run

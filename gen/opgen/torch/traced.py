"""Every op as one `torch.library` operator, for `torch.compile`, `torch.export` and tensor subclasses.

The operator's arguments carry the spec, so a graph that holds it is complete: an exported program loads
wherever `opgen.torch` is imported, and a compiler's cache cannot go stale when a spec is edited.
"""

import base64
import dataclasses
import functools
import json
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.autograd import forward_ad

from opgen.gradient import masks
from opgen.gradient.derive import keepable
from opgen.graph.arguments import Arguments, Layout, Standin, regrouped
from opgen.graph.assumptions import peek
from opgen.graph.trace import Graph
from opgen.op import Op, op_of
from opgen.placement import place
from opgen.program import tracing
from opgen.runtime import signature
from opgen.runtime.libraries import make_layout
from opgen.spec import reader
from opgen.tasks import Backward, Forward, Higher, Ordered, Orders, read_by_backward, saved_name
from opgen.torch.calls import (
    AnyTask,
    Call,
    Derivative,
    delivered,
    listed,
    map_leaves,
    mismatched,
    needing_gradients,
    widened,
    with_copies_to_save,
)
from opgen.torch.tensors import DTYPES, dtype_name, has_memory

# Of the text that describes a call. Exported programs hold it, so every earlier number must keep working.
FORMAT = 1

type Operands = tuple[str, str, list[Tensor], list[Any], list[float]]


@functools.cache
def _op(spec_text: str) -> Op:
    return Op(reader.read_text(spec_text, "<spec>"))


def _opaque(text: str) -> str:
    """Compilers paste an operator's strings into the code that they generate, not always with quoting."""
    return base64.b64encode(text.encode()).decode()


@functools.cache
def _op_of_operand(spec: str) -> Op:
    return _op(base64.b64decode(spec).decode())


def _encoded(call: Call) -> Operands:
    tensors: list[Any] = []
    ints: list[Any] = []
    floats: list[float] = []

    def encode(value: Any) -> Any:
        if isinstance(value, Layout):
            return {"dtype": value.dtype, "shape": list(map(encode, value.shape))}
        if value is None or isinstance(value, str | bool):
            return value
        if isinstance(value, numbers.Integral):
            return int(value)
        for key, kind, operands in (("tensor", Tensor, tensors), ("int", SymInt, ints)):
            if isinstance(value, kind):
                operands.append(value)
                return {key: len(operands) - 1}
        if not isinstance(value, numbers.Real | torch.SymFloat):
            raise TypeError(f"{call.op.spec.name}: expected tensors and numbers, not {type(value).__name__}")
        floats.append(float(value))
        return {"float": len(floats) - 1}

    values = map_leaves(encode, call.values)
    text = json.dumps([FORMAT, dataclasses.asdict(call.task) | {"orders": _eager_orders(call)}, call.names, values])
    return _opaque(call.op.spec.text), _opaque(text), tensors, ints, floats


def _task(fields: dict[str, Any]) -> AnyTask:
    wrt = tuple(fields["wrt"])
    if "base" in fields:
        return Higher(_task(fields["base"]), wrt)  # type: ignore[arg-type]
    if "functional" in fields:
        return Forward(wrt, True, fields.get("is_traced", True), fields.get("may_save_mask", False))
    return Backward(wrt, fields["is_trusted"])


@functools.lru_cache(4096)
def _parsed(text: str) -> tuple[AnyTask, tuple[str, ...], list[Any], Orders]:
    version, task, names, values = json.loads(base64.b64decode(text))
    if version > FORMAT:
        raise RuntimeError("this program was exported by a newer opgen; upgrade opgen")
    return _task(task), tuple(names), values, tuple((name, tuple(order)) for name, order in task.get("orders", ()))


def _decoded(spec: str, text: str, tensors: Sequence[Tensor], ints: Sequence[Any], floats: Sequence[float]) -> Call:
    operands: dict[str, Sequence[Any]] = {"tensor": tensors, "int": ints, "float": floats}

    def decode(value: Any) -> Any:
        if type(value) is not dict:
            return value
        if "shape" in value:
            return Standin(value["dtype"], tuple(map(decode, value["shape"])))
        ((key, at),) = value.items()
        return operands[key][at]

    task, names, values, _ = _parsed(text)
    return Call(_op_of_operand(spec), task, names, map_leaves(decode, values))


@torch.library.custom_op(
    "opgen::run",
    mutates_args=(),
    schema="(str spec, str call, Tensor[] tensors, SymInt[] ints, float[] floats) -> Tensor[]",
)
def _run(*operands: Any) -> list[Tensor]:
    call = _decoded(*operands)
    return list(call.op.routine(Ordered(call.task, _parsed(operands[1])[-1]), call.names).run(call.values)[0])


def _example(value: Any) -> Any:
    if isinstance(value, Layout):
        return value._replace(shape=tuple(map(_example, value.shape)))
    return value.node.hint or 2 if isinstance(value, SymInt) else value


def _checked_example(call: Call, values: Sequence[Any]) -> Arguments:
    """`values` has layouts in place of the call's tensors."""
    if len(devices := {each.device for each in call.tensors().values()}) > 1:
        raise ValueError(f"{call.op.spec.name}: its tensors are on different devices: {sorted(map(str, devices))}")
    example = dict(zip(call.op.names + call.names, map_leaves(_example, values), strict=True))
    try:
        return signature.check({each.name: each for each in call.op.spec.parameters}, example, []).arguments
    except (TypeError, ValueError) as error:
        raise type(error)(f"{call.op.spec.name}: {error}") from None


def _examined(call: Call, question: Callable[[Graph], Any]) -> Any:
    """Asks something of the call's graph, whose sizes may be symbolic. No kernel is generated."""
    values = map_leaves(lambda v: Layout(dtype_name(v), tuple(v.shape)) if isinstance(v, Tensor) else v, call.values)
    checked = _checked_example(call, values)
    choices = {name: checked[name] for name in call.op.spec.choices}
    with tracing(call.op.spec, dict(zip(call.op.names + call.names, values, strict=True)) | choices, checked) as graph:
        return question(graph)


def _eager_orders(call: Call) -> Orders:
    """The operator carries them, since a graph settles its strides but may then be run on other layouts."""

    def layout(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        shape, strides = ([int(_example(each)) for each in sizes] for sizes in (value.shape, value.stride()))
        return make_layout(dtype_name(value), shape, strides, 0)

    tensors = call.tensors().values()
    if any(each.layout is not torch.strided or each.is_nested or each.dtype not in DTYPES.values() for each in tensors):
        return ()
    steps = ([step for step in map(_example, each.stride()) if step] for each in tensors)
    if all(each == sorted(each, reverse=True) for each in steps):
        return ()
    with tracing(call.op.spec, _checked_example(call, map_leaves(layout, call.values))) as graph:
        return tuple(place(graph, call.task.goal(graph), {}).orders.items())


@_run.register_fake
def _(*operands: Any) -> list[Tensor]:
    call, orders, device = _decoded(*operands), dict(_parsed(operands[1])[-1]), operands[2][0].device

    def layouts(graph: Graph) -> list[tuple[list[Any], Sequence[int], str]]:
        return [
            (list(map(peek, each.node.shape)), orders.get(each.name, range(each.node.ndim)), each.dtype)
            for each in call.task.goal(graph).results
        ]

    return [
        torch.empty_permuted(shape, list(order), dtype=DTYPES[dtype], device=device)
        for shape, order, dtype in _examined(call, layouts)
    ]


def _setup_context(ctx: Any, inputs: Operands, output: list[Tensor]) -> None:
    call = _decoded(*inputs)

    def derivative(graph: Graph) -> Derivative:
        names = [result.name for result in call.task.goal(graph).results]
        if not isinstance(call.task, Forward):
            return Derivative(call, names, ())
        # An exported program may need gradients that it was not exported with: those are computed afresh.
        names = [saved_name(graph, name) for name in names]
        read = read_by_backward(graph, needing_gradients(call.tensors(), call.op), names)
        packed_masks = set(names) - keepable(graph).keys()
        return Derivative(call, names, read.keys() | packed_masks)

    ctx.derivative, tensors = _examined(call, derivative), list(call.tensors().values())
    ctx.save_for_backward(*ctx.derivative.pick_saved([*tensors, *output]))
    ctx.set_materialize_grads(False)
    ctx.leaves = [None if isinstance(each, Tensor) else each for each in call.leaves().values()]
    ctx.standins, ctx.tensor_count = ctx.derivative.standins(tensors), len(tensors)
    ctx.others = [None if operand else [] for operand in inputs[3:]]


def _backward(ctx: Any, gradients: list[Tensor | None]) -> tuple[Any, ...]:
    derivative: Derivative = ctx.derivative
    found = {}
    if any(each is not None for each in gradients):
        values = derivative.values([*ctx.saved_tensors, *gradients], ctx.leaves, ctx.standins)
        results = run(Call(derivative.op, derivative.task, derivative.names, values))
        found = dict(zip(derivative.wanted, results, strict=True))
    return None, None, list(map(found.get, range(ctx.tensor_count))), *ctx.others


_run.register_autograd(_backward, setup_context=_setup_context)


def run(call: Call) -> list[Tensor]:
    return _run(*_encoded(call))  # type: ignore[no-any-return]


def _forward_call(op: Op, values: Sequence[Any]) -> Call:
    inputs = listed(values[:-1])
    tensors = Call(op, Forward(), (), inputs).tensors()
    if any(forward_ad.unpack_dual(each).tangent is not None for each in tensors.values()):
        raise NotImplementedError(f"{op.spec.name}: opgen's ops have no forward-mode derivatives")
    if tensors and torch.amp.is_autocast_available(device_type := next(iter(tensors.values())).device.type):
        inputs = widened(inputs, mismatched(op, inputs)) if torch.is_autocast_enabled(device_type) else inputs
    wrt = needing_gradients(tensors, op) if torch.is_grad_enabled() else ()
    # Plain tensors under a dispatch mode must save what they do without one, or checkpointing would mix them up.
    is_traced = torch._C._is_tracing() or not all(map(has_memory, tensors.values()))
    # What is recorded here may later run on other strides, and must give as many results.
    strides = (each.stride() for each in tensors.values() if not each.is_contiguous())
    may_save_mask = not is_traced and all(all(masks.descents(each)) for each in strides)
    return Call(
        op, Forward(wrt, True, is_traced, may_save_mask), (), with_copies_to_save(op, inputs) if wrt else inputs
    )


def call(op: Op, values: Sequence[Any]) -> list[Any]:
    """One value for each of the op's outputs."""
    forward = _forward_call(op, values)
    has_lists = any(output.type.is_list for output in op.spec.outputs)
    likes = _examined(forward, lambda graph: list(graph.outputs.values())) if has_lists else op.spec.outputs
    return delivered(op, values, regrouped(iter(run(forward)), likes))


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def call_in_graph(spec: str, *values: Any) -> list[Any]:
    return call(_op(spec), values)


def opcheck(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> dict[str, str]:
    """Runs `torch.library.opcheck` on the operator call that `op(*args, **kwargs)` makes."""
    inner = op_of(op)
    return torch.library.opcheck(_run, _encoded(_forward_call(inner, inner.bind(*args, **kwargs))))

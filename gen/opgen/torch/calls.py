"""Calls as values, and the call that gives another one's gradients. Eager and traced code share these."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from opgen.dtypes import HALVES
from opgen.gradient.derive import seed_name
from opgen.graph.arguments import Layout, Standin, members
from opgen.op import Op
from opgen.spec.model import ArrayType
from opgen.tasks import Backward, Forward, Higher
from opgen.torch.tensors import dtype_name

AnyTask = Forward | Backward | Higher


def listed(values: Iterable[Any]) -> list[Any]:
    return [list(each) if isinstance(each, list | tuple) and not isinstance(each, Layout) else each for each in values]


def map_leaves(function: Callable[[Any], Any], values: Iterable[Any]) -> list[Any]:
    return [list(map(function, value)) if type(value) is list else function(value) for value in values]


@dataclass(frozen=True)
class Call:
    op: Op
    task: AnyTask
    names: tuple[str, ...]  # of the values after the spec's parameters
    values: Sequence[Any]

    def tensors(self) -> dict[str, Tensor]:
        named = zip(self.op.names + self.names, self.values, strict=True)
        return {leaf: each for pair in named for leaf, each in members(*pair) if isinstance(each, Tensor)}


def needing_gradients(tensors: dict[str, Tensor], op: Op) -> tuple[str, ...]:
    """Indices have no gradient, even if they are stored as floats."""
    indices = {name for name, declared in op.spec.arrays.items() if declared.is_index}
    return tuple(leaf for leaf, each in tensors.items() if each.requires_grad and leaf.partition("[")[0] not in indices)


class Derivative:
    """How to differentiate calls like `call`, whose results have the names `results`.

    After a forward call only what is `needed` is kept, and it may be among the results.
    """

    def __init__(self, call: Call, results: Sequence[str], needed: Collection[str]) -> None:
        tensors = call.tensors()
        wrt = needing_gradients(tensors, call.op)
        self.op = call.op
        self.wanted = [wrt.index(leaf) if leaf in wrt else None for leaf in tensors]
        self.task: Backward | Higher
        if isinstance(call.task, Forward):
            # Autograd sees to it that the indices are still those that the forward pass checked.
            self.task, order = Backward(wrt, is_trusted=True), 1
        else:
            self.task, needed = Higher(call.task, wrt), tensors
            order = self.task.order
        self.kept_results = [at for at, name in enumerate(results) if order == 1 and name in needed]
        seeds = [seed_name(name.removesuffix(".new"), order) for name in results]
        self.names = (*call.names, *(results[at] for at in self.kept_results), *seeds)
        self.routine = call.op.routine(self.task, self.names)
        self.lists = [at for at, value in enumerate(call.values) if type(value) is list]
        # Where the tensors are: a value's position, and a member's or None. Those that are not kept leave a dtype.
        self.kept: list[tuple[int, int | None]] = []
        self.dropped: list[tuple[int, int | None, str]] = []
        for at, (name, value) in enumerate(zip(call.op.names + call.names, call.values, strict=True)):
            for number, (leaf, each) in enumerate(members(name, value)):
                place = at, number if at in self.lists else None
                if leaf in tensors and leaf in needed:
                    self.kept.append(place)
                elif leaf in tensors:
                    self.dropped.append((*place, dtype_name(each)))

    def _copied(self, values: Sequence[Any]) -> list[Any]:
        copy = list(values)
        for at in self.lists:
            copy[at] = list(copy[at])
        return copy

    def remember(self, ctx: Any, values: Sequence[Any], results: Sequence[Tensor]) -> None:
        rest, kept = self._copied(values), []
        for at, member in self.kept:
            holder, at = (rest, at) if member is None else (rest[at], member)
            kept.append(holder[at])
            holder[at] = None
        for at, member, dtype in self.dropped:
            holder, at = (rest, at) if member is None else (rest[at], member)
            holder[at] = Standin(dtype, tuple(holder[at].shape))
        for at in self.kept_results:
            kept.append(results[at])
        ctx.save_for_backward(*kept)
        ctx.set_materialize_grads(False)
        ctx.derivative, ctx.values = self, rest

    def values(self, ctx: Any, gradients: Sequence[Tensor | None]) -> list[Any]:
        """Those of the call that gives the gradients."""
        saved, values = iter(ctx.saved_tensors), self._copied(ctx.values)
        for at, member in self.kept:
            holder, at = (values, at) if member is None else (values[at], member)
            holder[at] = next(saved)
        return [*values, *saved, *gradients]

    def per_tensor(self, found: Sequence[Tensor]) -> list[Tensor | None]:
        return [None if at is None else found[at] for at in self.wanted]


def mismatched(op: Op, values: Sequence[Any]) -> list[int]:
    """The values that autocast makes float32: floats of one type that differ, or whose dtype the spec lacks."""
    updated = {output.name for output in op.spec.outputs if output.in_place}
    groups: dict[str, dict[int, set[str]]] = {}
    for at, (parameter, value) in enumerate(zip(op.spec.parameters, listed(values), strict=False)):
        if isinstance(parameter.type, ArrayType) and not parameter.type.is_index:
            found = {dtype_name(each) for _, each in members("", value) if isinstance(each, Tensor)}
            groups.setdefault(parameter.type.element, {})[at] = found
    positions = []
    for element, group in groups.items():
        allowed, found = set(op.spec.dtypes.get(element, (element,))), set().union(*group.values())
        halves = [at for at, own in group.items() if own & set(HALVES)]
        can_widen = "float32" in allowed and updated.isdisjoint(op.names[at] for at in halves)
        positions += halves if can_widen and (len(found) > 1 or not found <= allowed) else []
    return positions


def widened(values: Sequence[Any], positions: Collection[int]) -> list[Any]:
    def widen(each: Any) -> Any:
        return each.float() if isinstance(each, Tensor) and dtype_name(each) in HALVES else each

    return [map_leaves(widen, [value])[0] if at in positions else value for at, value in enumerate(listed(values))]


def with_copies_to_save(op: Op, inputs: Sequence[Any]) -> list[Any]:
    """Inputs that are about to be updated in place may be needed for the gradient."""
    updated = {output.name for output in op.spec.outputs if output.in_place}
    return [
        map_leaves(lambda each: each.clone() if isinstance(each, Tensor) else each, [value])[0]
        if name in updated
        else value
        for name, value in zip(op.names, listed(inputs), strict=True)
    ]


def delivered(op: Op, values: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
    """Copies fresh outputs into `out` and into inputs that are updated in place, as autograd needs to see it."""
    given = dict(zip(op.names + op.out_names, listed(op.with_outs(values)), strict=True))

    def copied(target: Any, result: Tensor) -> Tensor:
        if target is None:
            return result
        if not isinstance(target, Tensor) or target.dtype != result.dtype:
            raise TypeError(f"{op.spec.name}: out must be a tensor of {result.dtype}")
        if target.shape != result.shape:
            raise ValueError(
                f"{op.spec.name}: out has shape {tuple(target.shape)}, but must have {tuple(result.shape)}"
            )
        return target.copy_(result)

    results: list[Any] = []
    for output, out_name, result in zip(op.spec.outputs, op.out_names, outputs, strict=True):
        target = given[output.name] if given[out_name] is None and output.in_place else given[out_name]
        if type(result) is list and target is not None:
            results.append([copied(*pair) for pair in zip(target, result, strict=True)])
        else:
            results.append(copied(target, result))
    return results

"""Calls as values, and the call that gives another one's gradients. Eager and traced code share these."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from opgen.dtypes import HALVES
from opgen.gradient.derive import seed_name
from opgen.graph.arguments import Layout, Standin, leaves_of, members, regrouped
from opgen.op import Op
from opgen.runtime.libraries import picker
from opgen.spec.model import ArrayType
from opgen.tasks import Backward, Forward, Higher, Sharing
from opgen.torch.tensors import dtype_name

type AnyTask = Forward | Backward | Higher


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

    def leaves(self) -> dict[str, Any]:
        return leaves_of(dict(zip(self.op.names + self.names, self.values, strict=True)))

    def tensors(self) -> dict[str, Tensor]:
        return {leaf: each for leaf, each in self.leaves().items() if isinstance(each, Tensor)}


def needing_gradients(tensors: dict[str, Tensor], op: Op) -> tuple[str, ...]:
    """Indices have no gradient, even if they are stored as floats."""
    indices = {name for name, declared in op.spec.arrays.items() if declared.is_index}
    return tuple(leaf for leaf, each in tensors.items() if each.requires_grad and leaf.partition("[")[0] not in indices)


class Derivative:
    """How to differentiate calls like `call`, whose results have the names `results`.

    After a forward call only what is `needed` is kept, and it may be among the results.
    """

    def __init__(self, call: Call, results: Sequence[str], needed: Collection[str]) -> None:
        leaves, tensors = list(call.leaves()), call.tensors()
        wrt = needing_gradients(tensors, call.op)
        self.op = call.op
        self.task: Backward | Higher
        if isinstance(call.task, Forward):
            # Autograd sees to it that the indices are still those that the forward pass checked.
            self.task, order = Backward(wrt, is_trusted=True), 1
        else:
            self.task, needed = Higher(call.task, wrt), tensors
            order = self.task.order
        kept = [leaf for leaf in tensors if leaf in needed]
        kept_results = [name for name in results if order == 1 and name in needed]
        seeds = [seed_name(name.removesuffix(".new"), order) for name in results]
        self.names = (*call.names, *kept_results, *seeds)
        self.routine = call.op.routine(Sharing(self.task) if isinstance(self.task, Backward) else self.task, self.names)
        self.likes = [*map_leaves(lambda _: None, call.values), *[None] * len((*kept_results, *seeds))]

        # Places among the call's tensors, which its results follow.
        places = {leaf: at for at, leaf in enumerate(tensors)}
        self.wanted = [places[leaf] for leaf in wrt]
        self.pick_wanted = picker(self.wanted)
        self.pick_saved = picker(
            [*map(places.__getitem__, kept), *(len(places) + results.index(e) for e in kept_results)]
        )
        self.dropped = [
            (leaves.index(leaf), places[leaf], dtype_name(each)) for leaf, each in tensors.items() if leaf not in needed
        ]
        # From the saved tensors, the results' gradients and the call's leaves to the leaves of the derivative's call.
        first_leaf = len((*kept, *kept_results, *seeds))
        own = [kept.index(leaf) if leaf in kept else first_leaf + at for at, leaf in enumerate(leaves)]
        self.arrange = picker([*own, *range(len(kept), first_leaf)])

    def standins(self, tensors: Sequence[Tensor]) -> dict[int, Standin]:
        """For the tensors that are not kept, by their places among the leaves."""
        return {leaf: Standin(dtype, tuple(tensors[at].shape)) for leaf, at, dtype in self.dropped}

    def values(self, given: Sequence[Tensor | None], leaves: Sequence[Any], standins: dict[int, Standin]) -> list[Any]:
        """Those of the call that gives the gradients. `given` has the saved tensors, and the results' gradients."""
        arranged = self.arrange([*given, *map(standins.get, range(len(leaves)), leaves)])
        return regrouped(iter(arranged), self.likes)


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

"""Turns a call of an op into checked races between opgen and its peers."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

import opgen
from inputs import ON_GPU
from opgen.op import op_of

type Call = Callable[[], Any]
OURS, OURS_ON_CUPY = "opgen", "opgen on CuPy"
TOLERANCES = {torch.bfloat16: 1e-2, torch.float16: 2e-3}


@dataclass
class Problem:
    op: Callable[..., Any]
    arrays: Sequence[Any]
    eager: Callable[..., Any]  # takes the same arrays
    options: Mapping[str, Any] = field(default_factory=dict)
    read_share: float = 1  # of the first array, which may be a table
    # By pass, more peers: each takes the arrays, and for a gradient `dy` before them.
    peers: Mapping[str, Mapping[str, Callable[..., Any]]] = field(default_factory=dict)


@dataclass
class Race:
    name: str
    ours: dict[str, Call]
    peers: dict[str, Call]
    fewest_bytes: float


@dataclass(frozen=True)
class Case:
    group: str
    name: str
    races: Callable[[bool], Iterable[Race]]  # takes whether the peers will be timed
    targets: Mapping[str, float] = field(default_factory=dict)  # microseconds by race
    compiles: bool = False


def tensors_in(tree: Any) -> list[Tensor]:
    return [each for each in tree_leaves(tree) if isinstance(each, Tensor)]


def bytes_in(tree: Any) -> int:
    return sum(each.nbytes for each in tensors_in(tree))


def on_cupy(tree: Any) -> Any:
    import cupy

    return tree_map_only(Tensor, cupy.from_dlpack, tree)


def check(results: Any, expected: Any) -> None:
    found = [torch.from_dlpack(each) for each in tree_leaves(results)]
    for result, exact in zip(found, tensors_in(expected), strict=True):
        exact = exact.detach().reshape(result.shape)
        # Entries that overflow the result's dtype are right if they are infinite.
        error = torch.where(result == exact.to(result.dtype), 0, result - exact).norm() / (exact.norm() + 1e-6)
        if not error <= TOLERANCES.get(result.dtype, 1e-3):
            raise AssertionError(f"opgen's result is off by {error.item():.2g}")


def _widened(arrays: Any, with_gradients: bool = False) -> Any:
    floats = [each for each in tensors_in(arrays) if each.is_floating_point()]
    needs_double = any(each.dtype is torch.float64 for each in floats) or max(each.numel() for each in floats) < 2**26
    dtype = torch.float64 if needs_double else torch.float32

    def widen(each: Tensor) -> Tensor:
        return each.to(dtype, copy=True).requires_grad_(with_gradients) if each.is_floating_point() else each

    return tree_map_only(Tensor, widen, arrays)


def _gradients(outputs: Any, arrays: Any, dy: Sequence[Tensor], retain: bool = False) -> Call:
    leaves = [each for each in tensors_in(arrays) if each.requires_grad]
    return functools.partial(torch.autograd.grad, tensors_in(outputs), leaves, dy, retain_graph=retain)


def races_of(
    make: Callable[[], Problem], passes: Sequence[str], compiles: bool, with_cupy: bool, with_peers: bool
) -> Iterable[Race]:
    """`passes` are among forward, backward, both (through autograd) and into."""
    problem = make()
    op, arrays, options = problem.op, problem.arrays, problem.options
    frameworks = {"eager": problem.eager} if with_peers else {}
    if compiles and with_peers and ON_GPU:
        torch.compiler.reset()
        frameworks["compile"] = torch.compile(problem.eager, dynamic=False)
    interfaces = {OURS: lambda tree: tree} | ({OURS_ON_CUPY: on_cupy} if with_cupy and ON_GPU else {})
    unread = bytes_in(tensors_in(arrays)[0]) * (1 - problem.read_share)

    def race(name: str, ours: dict[str, Call], peers: dict[str, Call], size: float, exact: Any, *dy: Tensor) -> Race:
        for call in ours.values():
            check(call(), exact)
        more = problem.peers.get(name, {}) if with_peers and (ON_GPU or name == "into") else {}
        for peer, function in more.items():
            peers[peer] = functools.partial(function, *(on_cupy if peer == "CuPy" else list)([*dy, *arrays]))
        for call in peers.values():
            call()
        return Race(name, ours, peers, size)

    exact = problem.eager(*_widened(arrays))
    forward_bytes = bytes_in(arrays) - unread + bytes_in(op(*tree_map_only(Tensor, torch.clone, arrays), **options))
    if "forward" in passes:
        ours = {name: functools.partial(op, *view(arrays), **options) for name, view in interfaces.items()}
        peers = {name: functools.partial(function, *arrays) for name, function in frameworks.items()}
        yield race("forward", ours, peers, forward_bytes, exact)
    if passes == ["forward"]:
        return
    outputs, saved = opgen.forward(op, *arrays, **options)
    dy = [torch.randn_like(each) for each in tensors_in(outputs)]
    seed = tuple(dy) if len(dy) > 1 else dy[0]
    wide = _widened(arrays, with_gradients=True)
    exact_outputs = tensors_in(problem.eager(*wide))
    exact = _gradients(exact_outputs, wide, [a.to(b.dtype) for a, b in zip(dy, exact_outputs, strict=True)])()
    del wide, exact_outputs, outputs
    leaves = tree_map_only(Tensor, lambda each: each.detach().requires_grad_(each.is_floating_point()), arrays)
    table_is_read = isinstance(saved[op_of(op).names[0]], Tensor)
    gradient_bytes = bytes_in([each for each in tensors_in(arrays) if each.is_floating_point()])
    # A saved mask is read in place of the arrays.
    read = [each for name, each in saved.items() if name.startswith("mask.")] or saved
    backward_bytes = bytes_in(read) - unread * table_is_read + bytes_in(dy) + gradient_bytes
    pullbacks = {name: opgen.vjp(op, *view(arrays), **options)[1] for name, view in interfaces.items()}
    if "backward" in passes:
        ours = {name: functools.partial(pullbacks[name], view(seed)) for name, view in interfaces.items()}
        peers = {name: _gradients(function(*leaves), leaves, dy, retain=True) for name, function in frameworks.items()}
        yield race("backward", ours, peers, backward_bytes, exact, *dy)
    if "both" in passes:

        def step(function: Callable[..., Any]) -> Call:
            wanted = [each for each in tensors_in(leaves) if each.requires_grad]
            return lambda: torch.autograd.grad(function(*leaves), wanted, dy)

        peers = {name: step(function) for name, function in frameworks.items()}
        yield race("both", {OURS: step(functools.partial(op, **options))}, peers, forward_bytes + backward_bytes, exact)
    if "into" in passes:
        into = {op_of(op).names[0]: torch.zeros_like(arrays[0])}
        ours = {OURS: functools.partial(pullbacks[OURS], seed, into=into)}
        yield race("into", ours, {}, backward_bytes + gradient_bytes * (2 * problem.read_share - 1), exact, *dy)


def case(
    group: str,
    name: str,
    make: Callable[[], Problem],
    passes: Mapping[str, float] | Sequence[str],
    compiles: bool = False,
) -> Case:
    """Passes that come with targets are also timed on CuPy arrays."""
    targets = passes if isinstance(passes, Mapping) else {}
    return Case(
        group, name, functools.partial(races_of, make, list(passes), compiles, bool(targets)), targets, compiles
    )

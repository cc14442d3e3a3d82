"""A generated program, loaded for one form of call and then bound to that call's sizes.

Batches often differ in size from one call to the next, so binding does as little as it can.
"""

import functools
import itertools
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from opgen.graph.assumptions import assuming
from opgen.graph.evaluate import evaluator
from opgen.graph.expr import Expr, ceil_div, index
from opgen.plan.memory import Buffer
from opgen.program import Program, buffer_name
from opgen.render.symbols import Member
from opgen.runtime import faults
from opgen.runtime.base import Launcher, Runtime
from opgen.runtime.libraries import Library, Picker, picker
from opgen.runtime.overlap import OverlapTest
from opgen.runtime.prepared import Launch, Prepared
from opgen.runtime.signature import Signature

_SCRATCH_ALIGNMENT = 256


def _wrapped(value: Any, code: str) -> Any:
    """Integer scalars wrap, as NumPy's do."""
    return value if code == "d" else (int(value) + 2**63) % 2**64 - 2**63


class Variant:
    def __init__(self, program: Program) -> None:
        self.program = program
        guards = program.assumptions.guards
        self.guards, self.outcomes = evaluator(*guards), list(guards.values())
        # Expressions may be made only under generation's lock.
        with assuming(program.assumptions):
            self.first_check = index(faults.register(program.graph.spec.name, program.plan.checks))
            blocks = (ceil_div(each, _SCRATCH_ALIGNMENT) for each in program.plan.scratch.values())
            self.scratch_spans = [each * _SCRATCH_ALIGNMENT for each in blocks]

    def serves(self, leaves: Mapping[str, Any]) -> bool:
        return self.guards(leaves) == self.outcomes


class _Entry(NamedTuple):
    """A launch, but for its sizes."""

    start: Launcher
    blocks: int  # where among the sizes
    pack: Callable[..., bytes]
    pick: Picker
    codes: str  # of the arguments that follow from the sizes
    pick_sizes: Picker
    is_check: bool


class Loaded:
    """A variant on one device, for one library's arrays."""

    def __init__(self, variant: Variant, signature: Signature, library: Library, runtime: Runtime, like: Any) -> None:
        self.variant, self.runtime, self.signature = variant, runtime, signature
        self.program = program = variant.program
        results = program.goal.results
        fresh = [result for result in results if result.given is None]
        self.written = [result.given for result in results if result.given]
        self.sizes: dict[Expr, int] = {}
        self.allocators = [(library.allocator(like, each.dtype), self._sizes(each.node.shape)) for each in fresh]
        self.scratch_allocator = library.allocator(like, "uint8")
        self.scratch_spans = self._sizes(variant.scratch_spans)
        members = [member for kernel in program.kernels for member in kernel.members]
        # Formulas in float scalars, which are worked out anew on every call.
        self.derived = {
            each.value: each.code
            for each in members
            if isinstance(each.value, Expr) and each.changes_per_call and each.value.op != "scalar"
        }
        self.evaluate_derived = evaluator(*self.derived, *program.assumptions.assertions)
        # The order in which `Prepared.run` extends a call's data.
        added = [*map(buffer_name, fresh), *(each.name for each in program.plan.scratch), ":faults", ":gate"]
        self.slots: dict[Any, int] = dict(signature.slots)
        self.slots |= {each: at for at, each in enumerate([*added, *self.derived], len(self.slots))}
        self.is_trusted = program.goal.is_trusted
        self.entries = list(self._entries())
        self.deferred_check_blocks = self._size(program.plan.deferred_check_blocks)
        self.evaluate_sizes = evaluator(*self.sizes)

        self.has_checks = any(entry.is_check for entry in self.entries)
        self.updates = any(result.updates for result in results)
        self.pins_scratch = not library.reserves_memory_for_graphs
        self.stream, self.address = library.stream_getter(like), library.address_getter(like)
        counter = itertools.count(len(signature.array_slots))
        places = [signature.array_slots[result.given] if result.given else next(counter) for result in results]
        self.results = library.finisher(like, picker(places), [signature.array_slots[each] for each in self.written])

    def _size(self, size: Expr) -> int:
        return self.sizes.setdefault(size, len(self.sizes))

    def _sizes(self, sizes: Sequence[Expr]) -> Picker:
        return picker(list(map(self._size, sizes)))

    def _slot(self, member: Member) -> int:
        if isinstance(member.value, Expr):
            return self.slots[member.value.attr.leaf if member.value.op == "scalar" else member.value]
        return self.slots[member.value.name if isinstance(member.value, Buffer) else f":{member.value}"]

    def _entries(self) -> Iterator[_Entry]:
        launches = [
            (kernel, launch, self.runtime.unit(kernel.source, launch.entry))
            for kernel in self.program.kernels
            for launch in kernel.step.launches
            if not (launch.entry == "check" and self.is_trusted)
        ]
        self.runtime.prepare(unit for *_, unit in launches)
        for kernel, launch, unit in launches:
            changing = [member for member in kernel.members if member.changes_per_call]
            fixed = kernel.members[len(changing) :]
            codes = "".join(member.code for member in fixed) + "0q"
            sizes = (launch.sizes.get(member.name, member.value) for member in fixed)
            yield _Entry(
                start=self.runtime.launcher(unit, f"{self.program.graph.spec.name}_{launch.entry}", launch.threads),
                blocks=self._size(launch.blocks),
                pack=struct.Struct("".join(each.code for each in changing)).pack,
                pick=picker(list(map(self._slot, changing))),
                codes=codes,
                pick_sizes=self._sizes([e if isinstance(e, Expr) else self.variant.first_check for e in sizes]),
                is_check=launch.entry == "check",
            )

    def bind(self, leaves: dict[str, Any]) -> Prepared:
        sizes = self.evaluate_sizes(leaves)
        launches: list[Launch] = []
        deferred: list[Launch] = []
        for start, blocks, pack, pick, codes, pick_sizes, is_check in self.entries:
            try:
                constants = struct.pack(codes, *pick_sizes(sizes))
            except struct.error:
                constants = struct.pack(codes, *map(_wrapped, pick_sizes(sizes), codes))
            if count := sizes[blocks]:
                launches.append((start, count, pack, pick, constants, is_check))
            # An update must know about every bad entry before it writes anything.
            if count := sizes[self.deferred_check_blocks] if is_check and not self.updates else count:
                deferred.append((start, count, pack, pick, constants, is_check))
        *offsets, scratch_bytes = itertools.accumulate(self.scratch_spans(sizes), initial=0)
        arrays = self.signature.array_slots
        return Prepared(
            self,
            [allocator(tuple(shape(sizes))) for allocator, shape in self.allocators],
            self.scratch_allocator((scratch_bytes,)) if scratch_bytes else None,
            offsets,
            self._deriver(leaves) if self.derived or self.program.assumptions.assertions else None,
            launches,
            deferred,
            OverlapTest({leaf: leaves[leaf] for leaf in arrays}, self.slots, self.written) if self.written else None,
        )

    def _deriver(self, leaves: dict[str, Any]) -> Callable[[list[Any]], list[Any]]:
        codes, messages = list(self.derived.values()), list(self.program.assumptions.assertions.values())
        floats = [(leaf, self.slots[leaf]) for leaf, value in leaves.items() if type(value) is float]

        names, pick = [leaf for leaf, _ in floats], picker([slot for _, slot in floats])
        as_bits = struct.Struct(f"{len(floats)}d")

        # By their bits, since 0.0 equals -0.0.
        @functools.lru_cache(1)
        def derived_from(bits: bytes) -> list[Any]:
            values = self.evaluate_derived(leaves | dict(zip(names, as_bits.unpack(bits), strict=True)))
            if messages and not all(holds := values[len(codes) :]):
                raise ValueError(f"{self.program.graph.spec.name}: {messages[holds.index(False)]}")
            return list(map(_wrapped, values, codes))

        return lambda data: derived_from(as_bits.pack(*pick(data)))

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
from opgen.placement import buffer_name
from opgen.plan.memory import Buffer
from opgen.program import Program
from opgen.render.symbols import Member
from opgen.runtime import faults
from opgen.runtime.base import Runtime
from opgen.runtime.libraries import Library, Picker, picker
from opgen.runtime.overlap import OverlapTest
from opgen.runtime.prepared import Prepared, Start, binder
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

    start: Start
    blocks: int  # where among the sizes
    codes: str  # of the arguments that follow from the sizes
    pick_sizes: Picker


class Loaded:
    """A variant on one device, for one library's arrays."""

    def __init__(self, variant: Variant, signature: Signature, library: Library, runtime: Runtime, like: Any) -> None:
        self.variant, self.runtime, self.signature = variant, runtime, signature
        self.program = program = variant.program
        results = program.goal.results
        fresh = [result for result in program.goal.computed if result.given is None]
        self.written = [result.given for result in results if result.given]
        self.sizes: dict[Expr, int] = {}
        self.allocators = [
            (library.allocator(like, each.dtype, program.orders.get(each.name, ())), self._sizes(each.node.shape))
            for each in fresh
        ]
        self.scratch_allocator = library.allocator(like, "uint8", ())
        self.scratch_spans = self._sizes(variant.scratch_spans)
        members = [member for kernel in program.kernels for member in kernel.members]
        # Formulas in float scalars, which are worked out anew on every call.
        self.derived = {
            each.value: each.code
            for each in members
            if isinstance(each.value, Expr) and each.changes_per_call and each.value.op != "scalar"
        }
        self.evaluate_derived = evaluator(*self.derived, *program.assumptions.assertions)
        self.derives = bool(self.derived or program.assumptions.assertions)
        self.spellings: dict[Any, str] = {leaf: f"data[{slot}]" for leaf, slot in signature.slots.items()}
        self.spellings |= {buffer_name(each): f"result{at}" for at, each in enumerate(fresh)}
        self.spellings |= {each.name: f"base + offset{at}" for at, each in enumerate(program.plan.scratch)}
        self.spellings |= {each: f"derived[{at}]" for at, each in enumerate(self.derived)}
        self.entries = list(self._entries())
        self.deferred_check_blocks = self._size(program.plan.deferred_check_blocks)
        self.evaluate_sizes = evaluator(*self.sizes)

        slots = signature.array_slots | {each.name: at for at, each in enumerate(fresh, len(signature.array_slots))}
        places = [signature.array_slots[e.given] if e.given else slots[e.same_as or e.name] for e in results]
        self.bind_run = binder(
            runtime,
            library,
            like,
            [entry.start for entry in self.entries],
            library.finisher(like, picker(places), [signature.array_slots[each] for each in self.written]),
            results=len(fresh),
            buffers=len(program.plan.scratch),
            derives=self.derives,
            is_trusted=program.goal.is_trusted,
            updates=any(result.updates for result in results),
        )

    def _size(self, size: Expr) -> int:
        return self.sizes.setdefault(size, len(self.sizes))

    def _sizes(self, sizes: Sequence[Expr]) -> Picker:
        return picker(list(map(self._size, sizes)))

    def _spelling(self, member: Member) -> str:
        if isinstance(member.value, Expr):
            return self.spellings[member.value.attr.leaf if member.value.op == "scalar" else member.value]
        return self.spellings[member.value.name] if isinstance(member.value, Buffer) else member.value

    def _entries(self) -> Iterator[_Entry]:
        launches = [
            (kernel, launch, self.runtime.unit(kernel.source, launch.entry))
            for kernel in self.program.kernels
            for launch in kernel.step.launches
            if not (launch.entry == "check" and self.program.goal.is_trusted)
        ]
        self.runtime.prepare(unit for *_, unit in launches)
        for kernel, launch, unit in launches:
            changing = [member for member in kernel.members if member.changes_per_call]
            fixed = kernel.members[len(changing) :]
            sizes = (launch.sizes.get(member.name, member.value) for member in fixed)
            start = self.runtime.launcher(unit, f"{self.program.graph.spec.name}_{launch.entry}", launch.threads)
            pack = struct.Struct("".join(each.code for each in changing)).pack
            yield _Entry(
                Start(start, pack, list(map(self._spelling, changing)), launch.entry == "check"),
                blocks=self._size(launch.blocks),
                codes="".join(member.code for member in fixed) + "0q",
                pick_sizes=self._sizes([e if isinstance(e, Expr) else self.variant.first_check for e in sizes]),
            )

    def bind(self, leaves: dict[str, Any]) -> Prepared:
        sizes = self.evaluate_sizes(leaves)
        launches = []
        for _, blocks, codes, pick_sizes in self.entries:
            try:
                constants = struct.pack(codes, *pick_sizes(sizes))
            except struct.error:
                constants = struct.pack(codes, *map(_wrapped, pick_sizes(sizes), codes))
            launches.append((sizes[blocks], constants))
        *offsets, scratch_bytes = itertools.accumulate(self.scratch_spans(sizes), initial=0)
        run = self.bind_run(
            [allocator(tuple(shape(sizes))) for allocator, shape in self.allocators],
            self.scratch_allocator((scratch_bytes,)) if scratch_bytes else None,
            offsets,
            launches,
            sizes[self.deferred_check_blocks],
            self._deriver(leaves) if self.derives else None,
        )
        if not self.written:
            return Prepared(self, run, None)
        layouts = {leaf: leaves[leaf] for leaf in self.signature.array_slots}
        return Prepared(self, run, OverlapTest(layouts, self.signature.slots, self.written))

    def _deriver(self, leaves: dict[str, Any]) -> Callable[[list[Any]], list[Any]]:
        codes, messages = list(self.derived.values()), list(self.program.assumptions.assertions.values())
        floats = [(leaf, self.signature.slots[leaf]) for leaf, value in leaves.items() if type(value) is float]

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

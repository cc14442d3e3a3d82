"""A generated program, ready to be bound to the sizes of a call."""

import itertools
import operator
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opgen import dtypes
from opgen.graph.evaluate import Evaluator
from opgen.graph.expr import Expr
from opgen.plan.memory import Buffer
from opgen.program import Program, buffer_name
from opgen.render.symbols import Member
from opgen.runtime import faults
from opgen.runtime.base import Runtime
from opgen.runtime.libraries import Library, Picker
from opgen.runtime.prepared import Launch, Prepared
from opgen.runtime.signature import Signature

_SCRATCH_ALIGNMENT = 256


def _wrapped(value: Any, code: str) -> Any:
    """Integer scalars wrap, as NumPy's do."""
    return value if code == "d" else (int(value) + 2**63) % 2**64 - 2**63


class Variant:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.first_check = faults.register(program.graph.spec.name, program.plan.checks)
        guards = program.assumptions.guards
        self.guards, self.outcomes = Evaluator(list(guards)), list(guards.values())
        members = [member for kernel in program.kernels for member in kernel.members]
        launches = [launch for kernel in program.kernels for launch in kernel.step.launches]
        self.sizes = list(
            dict.fromkeys(
                itertools.chain(
                    (each.value for each in members if isinstance(each.value, Expr) and not each.changes_per_call),
                    (size for launch in launches for size in (launch.blocks, *launch.sizes.values())),
                    (size for result in program.goal.results for size in result.node.shape),
                    program.plan.scratch.values(),
                )
            )
        )
        self.evaluate_sizes = Evaluator(self.sizes)
        # Formulas in float scalars, which are worked out anew on every call.
        self.derived = {
            each.value: each.code
            for each in members
            if isinstance(each.value, Expr) and each.changes_per_call and each.value.op != "scalar"
        }
        self.evaluate_derived = Evaluator([*self.derived, *program.assumptions.assertions])

    def serves(self, leaves: Mapping[str, Any]) -> bool:
        return self.guards([symbol.attr.read(leaves) for symbol in self.guards.symbols]) == self.outcomes

    def bind(
        self, signature: Signature, leaves: Mapping[str, Any], library: Library, runtime: Runtime, like: Any
    ) -> Prepared:
        program, name = self.program, self.program.graph.spec.name
        values = self.evaluate_sizes([symbol.attr.read(leaves) for symbol in self.evaluate_sizes.symbols])
        size = dict(zip(self.sizes, values, strict=True))
        results = program.goal.results
        allocators = [
            library.allocator(like, tuple(size[each] for each in result.node.shape), result.dtype)
            for result in results
            if result.given is None
        ]
        spans = (-(-size[each] // _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT for each in program.plan.scratch.values())
        *offsets, scratch_bytes = itertools.accumulate(spans, initial=0)

        # The order in which `Prepared.run` extends a call's data.
        added = [buffer_name(result) for result in results if result.given is None]
        added += [buffer.name for buffer in program.plan.scratch]
        slots: dict[Any, int] = dict(signature.slots)
        slots |= {each: at for at, each in enumerate([*added, ":faults", ":gate", *self.derived], len(slots))}

        def slot(member: Member) -> int:
            if isinstance(member.value, Expr):
                return slots[member.value.attr.leaf if member.value.op == "scalar" else member.value]
            return slots[member.value.name if isinstance(member.value, Buffer) else f":{member.value}"]

        runtime.prepare(kernel.source for kernel in program.kernels)
        launches = []
        for kernel in program.kernels:
            changing = [member for member in kernel.members if member.changes_per_call]
            fixed = kernel.members[len(changing) :]
            codes = "".join(member.code for member in fixed)
            for launch in kernel.step.launches:
                sources = (launch.sizes.get(member.name, member.value) for member in fixed)
                numbers = (size[each] if isinstance(each, Expr) else self.first_check for each in sources)
                constants = struct.pack(f"{codes}0q", *map(_wrapped, numbers, codes))
                pack = struct.Struct("".join(member.code for member in changing) + f"{len(constants)}s").pack
                if (blocks := size[launch.blocks]) and not (launch.entry == "check" and program.goal.is_trusted):
                    start = runtime.launcher(kernel.source, f"{name}_{launch.entry}", blocks, launch.threads)
                    pick = _picker([slot(member) for member in changing])
                    launches.append(Launch(start, pack, pick, constants, launch.entry == "check"))
        fresh = itertools.count(len(signature.array_slots))
        places = [signature.array_slots[result.given] if result.given else next(fresh) for result in results]
        return Prepared(
            variant=self,
            runtime=runtime,
            stream=library.stream_getter(like),
            allocators=allocators,
            scratch=library.allocator(like, (scratch_bytes,), "uint8") if offsets else None,
            scratch_offsets=offsets,
            pins_scratch=not library.reserves_memory_for_graphs,
            derive=self._deriver(signature, leaves) if self.evaluate_derived.symbols else None,
            launches=launches,
            results=library.finisher(like, _picker(places), [at for at in places if at < len(signature.array_slots)]),
            updates=any(result.updates for result in results),
        )

    def _deriver(self, signature: Signature, leaves: Mapping[str, Any]) -> Callable[[list[Any]], list[Any]]:
        symbols, codes = self.evaluate_derived.symbols, list(self.derived.values())
        floats = [
            (at, signature.slots[each.attr.leaf]) for at, each in enumerate(symbols) if dtypes.is_float(each.dtype)
        ]
        known = [symbol.attr.read(leaves) for symbol in symbols]
        messages = list(self.program.assumptions.assertions.values())

        def derive(data: list[Any]) -> list[Any]:
            current = known.copy()
            for at, slot in floats:
                current[at] = float(data[slot])
            values = self.evaluate_derived(current)
            for holds, message in zip(values[len(codes) :], messages, strict=True):
                if not holds:
                    raise ValueError(f"{self.program.graph.spec.name}: {message}")
            return list(map(_wrapped, values, codes))

        return derive


def _picker(slots: Sequence[int]) -> Picker:
    """`itemgetter`, but always giving a sequence."""
    if len(slots) > 1:
        return operator.itemgetter(*slots)
    return operator.itemgetter(slice(slots[0], slots[0] + 1) if slots else slice(0))

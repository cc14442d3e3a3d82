"""One task of one op, for any arguments: finds or generates the variant that serves a call, and runs it."""

from collections.abc import Hashable, Sequence
from typing import Any, TypeVar

from opgen.graph.arguments import leaves_of
from opgen.program import generate
from opgen.runtime import signature as signatures
from opgen.runtime.base import Runtime
from opgen.runtime.libraries import Library
from opgen.runtime.overlap import Found, OverlapTest, overlaps_itself
from opgen.runtime.prepared import Prepared
from opgen.runtime.signature import read
from opgen.runtime.variant import Variant
from opgen.spec.model import Spec
from opgen.tasks import Task, label_of

MOST_KEYS = 1024
V = TypeVar("V")


def remembered(known: dict[Hashable, V], key: Hashable, value: V) -> V:
    """Ever-changing shapes must not leak memory, and what is forgotten is quick to make again."""
    if len(known) >= MOST_KEYS:
        known.clear()
    known[key] = value
    return value


class Routine:
    def __init__(self, spec: Spec, task: Task, names: Sequence[str]) -> None:
        """`names` says what the values of a call are: the spec's parameters, and then the task's own."""
        self.spec = spec
        self.task = task
        self.names = names
        self.parameters = {parameter.name: parameter for parameter in spec.parameters}
        self.variants: dict[Hashable, list[Variant]] = {}
        self.prepared: dict[Hashable, Prepared] = {}

    def run(self, values: Sequence[Any]) -> tuple[Sequence[Any], Prepared]:
        """The results, in the order of the task's goal."""
        key: list[Any] = []
        data: list[Any] = []
        arrays: list[Any] = []
        read(values, key, data, arrays)
        prepared = self.find(tuple(key), values, data, arrays)
        return prepared.run(data, arrays), prepared

    def find(self, key: Hashable, values: Sequence[Any], data: list[Any], arrays: list[Any]) -> Prepared:
        prepared = self.prepared.get(key) or self._prepare(key, values, arrays, ())
        if prepared.find_overlaps and (found := prepared.find_overlaps(data)):
            return self.prepared.get((key, found)) or self._prepare((key, found), values, arrays, found)
        return prepared

    def check(self, values: Sequence[Any], arrays: list[Any]) -> tuple[signatures.Signature, Library, Runtime]:
        try:
            signature = signatures.check(self.parameters, dict(zip(self.names, values, strict=True)), arrays)
            return signature, *signatures.common_home(signature, arrays)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{self.spec.name}: {error}") from None

    def _prepare(self, key: Hashable, values: Sequence[Any], arrays: list[Any], found: Found) -> Prepared:
        signature, library, runtime = self.check(values, arrays)
        leaves = leaves_of(signature.arguments)
        variants = self.variants.setdefault((*signature.structure, found), [])
        variant = next((each for each in variants if each.serves(leaves)), None)
        if variant is None:
            overlaps: dict[str, dict[str, bool]] = {}
            for written, other, is_same in found:
                overlaps.setdefault(written, {})[other] = is_same
            variant = Variant(generate(self.spec, self.task, signature.arguments, overlaps))
            variants.append(variant)
        written_leaves = [result.given for result in variant.program.goal.results if result.given]
        for leaf in written_leaves:
            if not library.is_writable(arrays[signature.array_slots[leaf]]):
                raise ValueError(f"{self.spec.name}: {label_of(leaf)} is read-only, unaligned or byte-swapped")
            if overlaps_itself(leaves[leaf]):
                raise ValueError(f"{self.spec.name}: {label_of(leaf)} is written, but its elements share memory")
        prepared = variant.bind(signature, leaves, library, runtime, arrays[0])
        if written_leaves:
            layouts = {leaf: leaves[leaf] for leaf in signature.array_slots}
            prepared.find_overlaps = OverlapTest(layouts, signature.slots, written_leaves)
        return remembered(self.prepared, key, prepared)

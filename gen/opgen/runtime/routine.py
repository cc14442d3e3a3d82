"""One task of one op, for any arguments: finds or generates the variant that serves a call, and runs it."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opgen.graph.arguments import leaves_of
from opgen.program import generate
from opgen.row_tasks import RowGradients, update_prefix
from opgen.runtime import signature as signatures
from opgen.runtime.base import Runtime
from opgen.runtime.keys import Key, reading, without_sizes
from opgen.runtime.libraries import Library
from opgen.runtime.overlap import Found, overlaps_itself
from opgen.runtime.prepared import Prepared
from opgen.runtime.recent import Recent
from opgen.runtime.signature import Signature
from opgen.runtime.variant import Loaded, Variant
from opgen.spec.model import Choice, Spec
from opgen.tasks import Task, label_of


@dataclass(slots=True)
class _Form:
    """Calls that differ only in their sizes and integers, and so need checking only once."""

    signature: Signature
    library: Library
    runtime: Runtime
    leaves_for: Callable[[Key], dict[str, Any]]
    loaded: dict[Found, list[Loaded]] = field(default_factory=dict)


class Routine:
    def __init__(self, spec: Spec, task: Task, names: Sequence[str]) -> None:
        """`names` says what the values of a call are: the spec's parameters, and then the task's own."""
        self.spec = spec
        self.task = task
        self.names = names
        self.parameters = {parameter.name: parameter for parameter in spec.parameters}
        for table, optimizer in task.updates if isinstance(task, RowGradients) else ():
            self.parameters |= {update_prefix(table) + each.name: each for each in optimizer.parameters}
        self.choices = [names.index(name) for name, each in self.parameters.items() if isinstance(each.type, Choice)]
        self.variants: dict[Hashable, list[Variant]] = {}
        self.forms: Recent[_Form] = Recent()
        self.prepared: Recent[Prepared] = Recent()

    def run(self, values: Sequence[Any]) -> tuple[Sequence[Any], Prepared]:
        """The results, in the order of the task's goal."""
        key, data, arrays = reading(values)
        prepared = self.find(values, key, data, arrays)
        return prepared.run(data, arrays), prepared

    def find(self, values: Sequence[Any], key: Key, data: list[Any], arrays: list[Any]) -> Prepared:
        prepared = self.prepared.get(key) or self.prepared.keep(key, self._prepare(values, key, arrays, ()))
        if prepared.find_overlaps and (found := prepared.find_overlaps(data)):
            known = self.prepared.get((key, found))
            return known or self.prepared.keep((key, found), self._prepare(values, key, arrays, found))
        return prepared

    def _prepare(self, values: Sequence[Any], key: Key, arrays: list[Any], found: Found) -> Prepared:
        # Anything but a valid choice may be unhashable, and is refused by its type.
        choices = [each for at in self.choices if isinstance(each := values[at], str | int | np.generic)]
        form_key = without_sizes(key), *choices
        known = self.forms.get(form_key)
        try:
            form = known or self.forms.keep(form_key, self._checked(values, key, arrays))
            leaves = form.leaves_for(key)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{self.spec.name}: {error}") from None
        for loaded in form.loaded.setdefault(found, []):
            if loaded.variant.serves(leaves):
                return loaded.bind(leaves)
        # A known form has the sizes of an earlier call.
        loaded = self._load(self._checked(values, key, arrays) if known else form, arrays, found)
        form.loaded[found].append(loaded)
        return loaded.bind(leaves)

    def _checked(self, values: Sequence[Any], key: Key, arrays: list[Any]) -> _Form:
        signature = signatures.check(self.parameters, dict(zip(self.names, values, strict=True)), arrays)
        return _Form(signature, *signatures.common_home(signature, arrays), signature.resizer(key, self.parameters))

    def _load(self, form: _Form, arrays: list[Any], found: Found) -> Loaded:
        signature = form.signature
        leaves = leaves_of(signature.arguments)
        variants = self.variants.setdefault((*signature.structure, found), [])
        variant = next((each for each in variants if each.serves(leaves)), None)
        if variant is None:
            overlaps: dict[str, dict[str, bool]] = {}
            for written, other, is_same in found:
                overlaps.setdefault(written, {})[other] = is_same
            variant = Variant(generate(self.spec, self.task, signature.arguments, overlaps))
            variants.append(variant)
        for leaf in filter(None, (result.given for result in variant.program.goal.results)):
            if not form.library.is_writable(arrays[signature.array_slots[leaf]]):
                raise ValueError(f"{self.spec.name}: {label_of(leaf)} is read-only, unaligned or byte-swapped")
            if overlaps_itself(leaves[leaf]):
                raise ValueError(f"{self.spec.name}: {label_of(leaf)} is written, but its elements share memory")
        return Loaded(variant, signature, form.library, form.runtime, arrays[0])

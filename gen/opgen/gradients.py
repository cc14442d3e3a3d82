"""An op's backward function: from what the caller asks for to the routine that gives it."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from opgen.errors import did_you_mean
from opgen.gradient.derive import seed_name
from opgen.graph.arguments import regrouped
from opgen.row_tasks import RowGradients, RowsOfEntries, distinct_names, update_prefix
from opgen.runtime.dynamo import is_compiling, outside_graph
from opgen.runtime.keys import reading, without_sizes
from opgen.runtime.libraries import library_of
from opgen.runtime.recent import Recent
from opgen.runtime.routine import Routine
from opgen.spec.model import Spec
from opgen.tasks import SCALE, Backward, into_name

if TYPE_CHECKING:
    from opgen.op import Op

type Names = str | Iterable[str]
_REQUIRED = object()


class Rows(NamedTuple):
    """An array that is zero but for `values` at the rows `indices`, which count from 0."""

    indices: Any
    values: Any


def _names(given: Names) -> tuple[str, ...]:
    if isinstance(given, bool):
        raise TypeError("`wrt` and `sparse` take the names of inputs, such as ['weight']")
    return (given,) if isinstance(given, str) else tuple(given)


def _optimizer_call(table: str, update: Any) -> tuple[Spec, Sequence[Any]]:
    """The optimizer, and its arguments without the `rows` input."""
    inner = getattr(update.func, "__opgen__", None) if isinstance(update, functools.partial) else None
    if inner is None or (rows := inner.spec.rows_input) is None:
        raise TypeError(f"update[{table!r}] must be a `functools.partial` of an op with a `rows` input, such as `sgd`")
    *values, out = inner.bind(*update.args, **update.keywords, **{rows: None})
    if out is not None or not inner.only_updates:
        raise ValueError(f"{inner.spec.name}: inside a backward pass, every output must be updated in place")
    del values[inner.names.index(rows)]
    return inner.spec, values


class BackwardFunction:
    def __init__(self, op: "Op") -> None:
        self.op, self.name = op, op.spec.name
        self.defaults = {each.name: _REQUIRED if each.required else each.python_default for each in op.spec.parameters}
        self.takes_lists = any(declared.is_list for declared in op.spec.arrays.values())
        self.requests: Recent[tuple[Routine, tuple[str, ...]]] = Recent()
        self.forms: Recent[tuple[Routine, tuple[str, ...]]] = Recent()

    def __call__(
        self,
        saved: Mapping[str, Any],
        dy: Any,
        wrt: Names | None = None,
        into: Mapping[str, Any] | None = None,
        scale: float | None = None,
        sparse: Names = (),
        update: Mapping[str, Any] | None = None,
        is_trusted: bool = False,
    ) -> dict[str, Any]:
        if is_compiling():
            return outside_graph(self.__call__)(saved, dy, wrt, into, scale, sparse, update, is_trusted)
        into, update = {} if into is None else into, {} if update is None else update
        try:
            saved, targets, calls = {**self.defaults, **saved}, into.values(), update.items()
        except (TypeError, AttributeError):
            label = "saved" if not isinstance(saved, Mapping) else "update" if isinstance(into, Mapping) else "into"
            raise TypeError(f"{self.name}: {label} must be a dictionary by name") from None
        wrt, sparse = wrt if wrt is None else _names(wrt), sparse and _names(sparse)
        values = [*saved.values(), *self.op.per_output(dy, "dy"), *targets, scale]
        optimizers, rows = [], {}
        if sparse:
            rows = self._distinct_rows(saved, values, wrt, into, sparse, update)
            values += [array for pair in rows.values() for array in pair]
        for table, call in calls:
            optimizer, arguments = _optimizer_call(table, call)
            optimizers.append((table, optimizer))
            values += arguments
        key, data, arrays = reading(values)
        asked = (wrt, is_trusted, tuple(saved), tuple(into), *rows, *optimizers)
        if not (found := self.requests.get((key, asked))):
            if not (found := self.forms.get(form := (without_sizes(key), asked))):
                found = self._routine(saved, wrt, into, tuple(rows), tuple(optimizers), is_trusted)
                self.forms.keep(form, found)
            self.requests.keep((key, asked), found)
        routine, given = found
        prepared = routine.find(values, key, data, arrays)
        results = prepared.run(data, arrays)
        if self.takes_lists:
            results = regrouped(iter(results), map(prepared.loaded.program.graph.inputs.get, given))
        gradients = dict(zip(given, results))  # noqa: B905 (a keyword costs as much as the rest of the line)
        for name, (distinct, _) in rows.items():
            gradients[name] = Rows(distinct, gradients[name])
        return gradients

    def _distinct_rows(
        self,
        saved: Mapping[str, Any],
        values: Sequence[Any],
        wrt: tuple[str, ...] | None,
        into: Iterable[str],
        sparse: Iterable[str],
        update: Iterable[str],
    ) -> dict[str, tuple[Any, Any]]:
        """By table, the arguments that `distinct_names` names. Their sizes depend on data, so the host waits."""
        tables = tuple(dict.fromkeys(sparse))
        self._wanted(saved, wrt, into=into, sparse=tables, update=update)
        routine = self.op.routine(RowsOfEntries(Backward(tables)), self._names(saved, into))
        found = {}
        for table, rows in zip(tables, routine.run(values)[0], strict=True):
            library = library_of(type(rows))
            assert library is not None
            distinct, places = library.unique(rows)
            found[table] = distinct[:-1], places
        return found

    def _routine(
        self,
        saved: Mapping[str, Any],
        wrt: tuple[str, ...] | None,
        into: Iterable[str],
        sparse: tuple[str, ...],
        updates: tuple[tuple[str, Spec], ...],
        is_trusted: bool,
    ) -> tuple[Routine, tuple[str, ...]]:
        """Also the inputs whose gradients it gives back."""
        wanted = self._wanted(saved, wrt, into=into, sparse=sparse, update=dict(updates))
        names = [*self._names(saved, into), *(name for table in sparse for name in distinct_names(table))]
        for table, optimizer in updates:
            names += [update_prefix(table) + e.name for e in optimizer.parameters if e.name != optimizer.rows_input]
        base = Backward(wanted, is_trusted)
        task = RowGradients(base, sparse, updates) if sparse or updates else base
        return self.op.routine(task, tuple(names)), tuple(name for name in wanted if name not in dict(updates))

    def _names(self, saved: Mapping[str, Any], into: Iterable[str]) -> tuple[str, ...]:
        op = self.op
        extras = list(saved)[len(op.names) :]
        for name in extras:
            # What the forward pass adds is an output, or has a dot in its name.
            if "." not in name and name.partition("[")[0] not in op.output_names:
                raise TypeError(f"{self.name} has no argument {name!r}{did_you_mean(name, op.names)}")
        return *extras, *map(seed_name, op.output_names), *map(into_name, into), SCALE

    def _wanted(self, saved: Mapping[str, Any], wrt: tuple[str, ...] | None, **uses: Iterable[str]) -> tuple[str, ...]:
        for name, value in saved.items():
            if value is _REQUIRED:
                raise ValueError(f"{self.name}: the saved values lack {name}")
        wanted = self.op.default_wrt(saved) if wrt is None else tuple(dict.fromkeys(wrt))
        for leaf in wanted:
            self.op.check_differentiable(leaf, saved)
        used: dict[str, str] = {}
        for use, leaves in uses.items():
            for leaf in leaves:
                self.op.check_differentiable(leaf, saved)
                if leaf not in wanted:
                    raise ValueError(f"{self.name}: `{use}` names {leaf}, which is not in `wrt`")
                if used.setdefault(leaf, use) != use:
                    raise ValueError(f"{self.name}: {leaf} cannot be in both `{used[leaf]}` and `{use}`")
                if use != "into" and isinstance(saved.get(leaf), list | tuple) and not hasattr(saved[leaf], "shape"):
                    raise ValueError(f"{self.name}: `{use}` takes one member of a list at a time, such as {leaf}[0]")
        return wanted

"""An op behind its shim: the plain call, and the two pure functions that gradients are built on."""

import collections
import functools
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from opgen import dtypes
from opgen.errors import did_you_mean
from opgen.gradients import BackwardFunction
from opgen.graph.arguments import Layout, Standin, members, regrouped
from opgen.runtime.dynamo import is_compiling
from opgen.runtime.keys import Key, read, reading, without_sizes
from opgen.runtime.libraries import Detour, library_of
from opgen.runtime.prepared import Prepared
from opgen.runtime.recent import Recent
from opgen.runtime.routine import Routine
from opgen.spec.model import Spec
from opgen.tasks import Forward, Task, out_name, saved_name


@dataclass(slots=True)
class Route:
    """What plain calls with one key do."""

    key: Key
    detour: Detour | None
    ready: Prepared | None = None
    kept: Any = None  # by the detour, for the next such call


class _Saving(NamedTuple):
    """What forward calls with one key hand to the backward pass."""

    routine: Routine
    standins: list[tuple[str, Any]]  # by input; a list has None for the members that are kept
    results: list[tuple[str, int]]


def _saving(routine: Routine, prepared: Prepared, arguments: Mapping[str, Any]) -> _Saving:
    program = prepared.loaded.program
    needed, standins = program.goal.needed_later, []
    for name, nodes in program.graph.inputs.items():
        own = [None if leaf in needed else standin(each) for leaf, each in _members(name, arguments[name])]
        standins += [(name, own if isinstance(nodes, list) else own[0])] if any(own) else []
    names = [saved_name(program.graph, result.name) for result in program.goal.results]
    return _Saving(routine, standins, [(name, at) for at, name in enumerate(names) if name in needed])


class Op:
    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.names = tuple(parameter.name for parameter in spec.parameters)
        self.output_names = tuple(output.name for output in spec.outputs)
        self.data_inputs = [name for name, declared in spec.arrays.items() if not declared.is_index]
        self.Outputs = collections.namedtuple(f"{spec.name}_outputs", self.output_names)  # type: ignore[misc]
        self.out_names = tuple(map(out_name, self.output_names))
        self.is_simple = len(spec.outputs) == 1 and not spec.outputs[0].type.is_list
        self.routine = functools.cache(self._new_routine)
        self.plain = self.routine(Forward(), self.out_names)
        self.only_updates = all(output.in_place for output in spec.outputs)
        self.detours: Recent[Detour | None] = Recent()
        self.routes: Recent[Route] = Recent()
        self.savings: Recent[_Saving] = Recent()
        self.list_names = [each.name for each in spec.parameters if getattr(each.type, "is_list", False)]
        self.backward = BackwardFunction(self)
        self.bind: Callable[..., tuple[Any, ...]] = tuple

    def _new_routine(self, task: Task, more_names: tuple[str, ...]) -> Routine:
        return Routine(self.spec, task, self.names + more_names)

    def attach[F: Callable[..., Any]](self, shim: F) -> F:
        """Ties a shim to this op, and borrows its signature to put arguments in order."""
        self.bind = types.FunctionType(shim.__code__, {"_call": lambda *values: values}, None, shim.__defaults__)
        self.bind.__kwdefaults__ = shim.__kwdefaults__
        vars(shim)["__opgen__"] = self
        return shim

    def call(self, *values: Any) -> Any:
        """`values` has one entry for each parameter, and then `out`."""
        if is_compiling():
            from opgen.torch.traced import call_in_graph

            return self.packed(call_in_graph(self.spec.text, *values))
        parts: list[Any] = []
        data: list[Any] = []
        arrays: list[Any] = []
        read(values, parts, data, arrays)
        key = tuple(parts)
        route = self.routes.get(key) or self._new_route(key, arrays)
        if route.detour and (outputs := route.detour(values, route, data, arrays)) is not None:
            return outputs
        if route.ready:
            return route.ready.run(data, arrays)[0]
        if not self.is_simple:
            results, prepared = self.plain.run(self.with_outs(values))
            return self._outputs(iter(results), prepared)
        prepared = self.plain.find(values, key, data, arrays)
        route.ready = None if prepared.find_overlaps else prepared
        return prepared.run(data, arrays)[0]

    def _new_route(self, key: Key, arrays: list[Any]) -> Route:
        if (detour := self.detours.get(form := without_sizes(key), ...)) is ...:
            library = library_of(type(arrays[0])) if arrays else None
            detour = self.detours.keep(form, library.detour(self, arrays) if library else None)
        return self.routes.keep(key, Route(key, detour))

    def packed(self, outputs: Sequence[Any]) -> Any:
        return outputs[0] if len(self.output_names) == 1 else self.Outputs(*outputs)

    def with_outs(self, values: Sequence[Any]) -> Sequence[Any]:
        *arguments, out = values
        if len(self.out_names) == 1:
            return values
        return *arguments, *self.per_output((None,) * len(self.out_names) if out is None else out, "out")

    def per_output(self, value: Any, label: str) -> Sequence[Any]:
        if len(self.out_names) == 1:
            return (value,)
        if not (is_sequence := isinstance(value, tuple | list)) or len(value) != len(self.out_names):
            wanted = f"a tuple with one member for each of {', '.join(self.output_names)}"
            raise (ValueError if is_sequence else TypeError)(f"{self.spec.name}: {label} must be {wanted}")
        return value

    def _outputs(self, results: Iterator[Any], prepared: Prepared) -> Any:
        return self.packed(regrouped(results, prepared.loaded.program.graph.outputs.values()))

    def default_wrt(self, arguments: Mapping[str, Any]) -> tuple[str, ...]:
        """The floating data arrays that were passed; where there is none, the other data arrays."""
        given = {name: _first_dtype(arguments[name]) for name in self.data_inputs if arguments[name] is not None}
        return tuple([name for name, dtype in given.items() if dtypes.is_float(dtype)] or given)

    def forward(self, values: Sequence[Any]) -> tuple[Any, dict[str, Any]]:
        """The outputs, and by name all that `backward` needs."""
        saved = dict(zip(self.names, values))  # noqa: B905 (`out` is left over)
        for name in self.list_names:
            saved[name] = saved[name].copy() if type(saved[name]) is list else saved[name]
        key, data, arrays = reading(values := self.with_outs(values))
        if not (saving := self.savings.get(key)):
            routine = self.routine(Forward(self.default_wrt(saved)), self.out_names)
            saving = self.savings.keep(key, _saving(routine, routine.find(values, key, data, arrays), saved))
        prepared = saving.routine.find(values, key, data, arrays)
        results = prepared.run(data, arrays)
        for name, standins in saving.standins:
            is_list = type(standins) is list
            saved[name] = [a or b for a, b in zip(standins, saved[name], strict=True)] if is_list else standins
        for name, at in saving.results:
            saved[name] = results[at]
        return results[0] if self.is_simple else self._outputs(iter(results), prepared), saved

    def check_differentiable(self, leaf: str, arguments: Mapping[str, Any]) -> None:
        name = leaf.partition("[")[0]
        if name not in self.data_inputs:
            has = f"only {', '.join(self.data_inputs)} can" if self.data_inputs else "no input can"
            raise ValueError(f"{self.spec.name}: {name!r} has no gradient: {has}{did_you_mean(name, self.data_inputs)}")
        if arguments[name] is None:
            raise ValueError(f"{self.spec.name}: {name} was not passed, so it has no gradient")
        if leaf != name and leaf not in dict(_members(name, arguments[name])):
            raise ValueError(f"{self.spec.name}: there is no {leaf}")


def op_of(function: Callable[..., Any]) -> Op:
    if not isinstance(op := getattr(function, "__opgen__", None), Op):
        raise TypeError(f"expected an op from `opgen.ops`, `opgen.load` or `opgen build`, not {function!r}")
    return op


def _members(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    return members(name, list(value) if type(value) is tuple else value)


def standin(array: Any) -> Standin:
    if isinstance(array, Layout):
        return Standin(array.dtype, array.shape)
    library = library_of(type(array))
    assert library is not None
    return Standin(library.dtype(array), tuple(array.shape))


def _first_dtype(value: Any) -> str:
    """Nothing for a value that is no array; running the op says what is wrong with it."""
    first = next((member for _, member in _members("", value)), None)
    return standin(first).dtype if isinstance(first, Layout) or library_of(type(first)) else ""

"""Makes up calls that a spec accepts, for building and testing it without a caller."""

import ast
import itertools
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from opgen import dtypes
from opgen.errors import Problem, SpecError
from opgen.gradient.derive import seed_name
from opgen.graph.arguments import Layout, leaves_of
from opgen.graph.interpreter import MISUSE, is_assertion, place_of
from opgen.graph.node import shown
from opgen.limits import TooLarge
from opgen.program import tracing
from opgen.spec.model import ArrayType, Literal, Parameter, ScalarType, Spec
from opgen.tasks import Forward

ATTEMPTS = 300
MOST_CASES = 256
# Distinct, so that sizes which merely happen to agree show up, and whole vectors in any dtype.
PLAIN_SIZES = (128, 192, 64, 96, 160, 224, 32, 256)


@dataclass(frozen=True)
class Case:
    """The part of a call that picks the formula: types, choices, and the optional arguments given."""

    types: Mapping[str, str]
    choices: Mapping[str, Literal] = field(default_factory=dict)
    given: frozenset[str] = frozenset()
    fixed: Mapping[str, Any] = field(default_factory=dict)  # named sizes, scalars, and shapes of arrays

    def __str__(self) -> str:
        parts = [f"{name}={value}" for name, value in {**self.types, **self.choices}.items()]
        return ", ".join([*parts, *(f"with {name}" for name in sorted(self.given))])


class Refused(Exception):
    """The spec's own assertions rule a case out."""


def type_choices(spec: Spec) -> list[dict[str, str]]:
    return [dict(zip(spec.dtypes, each, strict=True)) for each in itertools.product(*spec.dtypes.values())]


def usual_types(spec: Spec) -> dict[str, str]:
    return {name: "float32" if "float32" in allowed else allowed[0] for name, allowed in spec.dtypes.items()}


def optional_names(spec: Spec) -> list[str]:
    return [
        each.name
        for each in spec.parameters
        if not each.required and each.python_default is None and each.name not in spec.choices
    ]


def usual_optionals(spec: Spec) -> frozenset[str]:
    return frozenset(name for name in optional_names(spec) if name in spec.arrays and spec.arrays[name].is_index)


def formula_cases(spec: Spec) -> Iterator[Case]:
    """Every combination of choices and optional arguments, or a fixed sample of them if there are many."""
    optional = optional_names(spec)
    axes: list[Sequence[Any]] = [*spec.choices.values(), *([(False, True)] * len(optional))]
    combinations: Any = itertools.product(*axes)
    if math.prod(map(len, axes)) > MOST_CASES:
        rng = random.Random(0)
        combinations = [
            [axis[0] for axis in axes],
            *([rng.choice(axis) for axis in axes] for _ in range(MOST_CASES)),
        ]
    for values in combinations:
        given = itertools.compress(optional, values[len(spec.choices) :])
        yield Case(usual_types(spec), dict(zip(spec.choices, values, strict=False)), frozenset(given))


class _Draw:
    """One attempt. The first tries the most likely call, and later ones stray further."""

    def __init__(self, spec: Spec, case: Case, sizes: Sequence[int], rng: random.Random, attempt: int) -> None:
        self.spec, self.case, self.rng = spec, case, rng
        self.strays = attempt > 3
        pool = [*sizes, *_numbers_in(spec)] if attempt > ATTEMPTS // 3 else list(sizes)
        self.pool = itertools.cycle(rng.sample(pool, len(pool)) if attempt else pool)
        self.named: dict[Any, Any] = {}
        has_named_axes = any(... in each.dims and len(each.dims) > 1 for each in self.declared_arrays() if each.dims)
        likeliest = (1, 2, 3, 4) if has_named_axes else (2, 1, 3, 4)
        self.rank = rng.choice((0, 1, 1, 2, 2, 3, 4)) if self.strays else likeliest[attempt]
        self.common = tuple(next(self.pool) if axis < 2 else rng.choice((2, 3)) for axis in range(self.rank))[::-1]
        self.named |= case.fixed
        for name, shape in case.fixed.items():
            self.adopt(spec.arrays[name].dims if name in spec.arrays and name != spec.rows_input else (), shape)
        self.length = 3 if not self.strays else rng.randint(1, 4)

    def adopt(self, dims: Any, shape: tuple[int, ...]) -> None:
        """Makes the other arrays fit one whose shape is given."""
        dims = [...] if dims is None else [*dims]
        if ... in dims:
            at = dims.index(...)
            self.common = shape[at : len(shape) - (len(dims) - at - 1)]
            dims[at : at + 1] = self.common
        self.named |= dict(zip(dims, shape if dims else (), strict=False))

    def arguments(self) -> dict[str, Any]:
        return {each.name: self.value(each) for each in self.spec.parameters}

    def value(self, parameter: Parameter) -> Any:
        name, declared = parameter.name, parameter.type
        if not isinstance(declared, ArrayType | ScalarType):
            return self.case.choices.get(name, parameter.default)
        if name in optional_names(self.spec) and name not in self.case.given:
            return None
        if isinstance(declared, ArrayType) and declared.is_rows:
            (count, *_), (_, *others) = self.case.fixed.get(name) or [next(self.pool)], declared.dims or ()
            sizes = (dim if isinstance(dim, int) else self.size(dim) for dim in others)
            return [Layout("int64", (count,)), Layout("float32", (count, *sizes))]
        make = self.array if isinstance(declared, ArrayType) else self.scalar
        return [make(parameter) for _ in range(self.length)] if declared.is_list else make(parameter)

    def size(self, name: Any) -> int:
        if name not in self.named:
            low, high = self.spec.size_bounds.get(name, (0, math.inf))
            drawn = next(self.pool)
            self.named[name] = drawn if low <= drawn <= high else self.rng.randint(low, int(min(high, low + 64)))
        return int(self.named[name])

    def array(self, parameter: Parameter) -> Layout:
        declared = parameter.type
        assert isinstance(declared, ArrayType)
        dtype = "int64" if declared.is_index else self.case.types.get(declared.element, declared.element)
        if parameter.name in self.case.fixed:
            return Layout(dtype, self.case.fixed[parameter.name])
        if declared.dims is None:
            return Layout(dtype, self.free_shape())
        parts = [
            self.common if dim is ... else (dim if isinstance(dim, int) else self.size(dim),) for dim in declared.dims
        ]
        return Layout(dtype, tuple(itertools.chain(*parts)))

    def free_shape(self) -> tuple[int, ...]:
        common, rng = self.common, self.rng
        if not self.strays or rng.random() < 0.5:
            return common
        axis = rng.randrange(len(common) or 1)
        named = [dim for each in self.spec.arrays.values() for dim in each.dims or () if isinstance(dim, str)]
        other = self.size(rng.choice(named)) if named and rng.random() < 0.7 else next(self.pool)
        changed = [(*common[:axis], *middle, *common[axis + 1 :]) for middle in ((), (1,), *[(other,)] * 4)]
        return rng.choice([*changed, common[:1], common[-1:], common[:-1], (other,)])

    def scalar(self, parameter: Parameter) -> Any:
        name, rng = parameter.name, self.rng
        assert isinstance(parameter.type, ScalarType)
        element = parameter.type.element
        if name in self.case.fixed:
            return self.case.fixed[name]
        if name in self.spec.size_bounds or any(name in (each.dims or ()) for each in self.declared_arrays()):
            return self.size(name)
        bounds = self.spec.value_bounds.get(name)
        keeps_default = not (self.strays and rng.random() < 0.5)
        if (
            parameter.default is not None
            and keeps_default
            and (not bounds or bounds[0] <= float(parameter.default) <= bounds[1])
        ):
            return parameter.default
        if element == "bool":
            return rng.random() < 0.5
        if element == "int":
            low, high = bounds or ((-3, 8) if self.strays else (2, 8))
            return rng.randint(math.ceil(low), math.floor(high))
        if bounds is None and parameter.default is not None:
            return float(parameter.default) * rng.choice((0.5, 0.75)) or 0.25
        return rng.uniform(*(bounds or (0.25, 1.0)))

    def declared_arrays(self) -> list[ArrayType]:
        return [*self.spec.arrays.values(), *(output.type for output in self.spec.outputs)]


def _numbers_in(spec: Spec) -> list[int]:
    """Sizes that a formula may insist on, such as the 7 in `reshape(-1, 7)`, and their multiples."""
    nodes = (node for statement in spec.compute.statements for node in ast.walk(statement))
    found = [node.value for node in nodes if isinstance(node, ast.Constant)] + [p.default for p in spec.parameters]
    whole = sorted({each for each in found if type(each) is int and 1 < each <= 4096})
    return [number * factor for number in whole for factor in (1, 2)]


def find_arguments(
    spec: Spec, case: Case, sizes: Sequence[int] = PLAIN_SIZES, seed: int = 0, first_attempt: int = 0
) -> dict[str, Any]:
    """Layouts and scalars that the formula and its gradient accept."""
    rng = random.Random(seed)
    failures: list[Exception] = []
    for attempt in range(first_attempt, first_attempt + ATTEMPTS):
        arguments = _Draw(spec, case, sizes, rng, attempt).arguments()
        try:
            with tracing(spec, arguments) as graph:
                Forward(differentiable_inputs(spec, arguments)).goal(graph)
            return arguments
        except TooLarge as error:
            raise SpecError([Problem(place_of(error) or spec.place, vars(error)["cause"])]) from error
        except MISUSE as error:
            failures.append(error)
            vars(error).update(arguments=arguments)

    def progress(error: Exception) -> tuple[bool, int]:
        place = place_of(error)
        return place is not None, place.line if place else 0

    farthest = max(failures, key=progress)
    if is_assertion(farthest):
        raise Refused(vars(farthest)["cause"])
    raise SpecError([_problem(spec, case, farthest)])


def _problem(spec: Spec, case: Case, error: Exception) -> Problem:
    message = vars(error)["cause"]
    if not isinstance(error, TypeError):
        leaves = leaves_of(vars(error)["arguments"])
        shapes = ", ".join(f"{leaf} {each.shape}" for leaf, each in leaves.items() if isinstance(each, Layout))
        message += f" (tried {shapes}, among others). If the spec is right but needs certain sizes, give them under"
        message += " `tests: sizes:`, as `N: [8, 8]`, or after `show` and `bench`, as `N=8`"
    return Problem(place_of(error) or spec.place, message)


def differentiable_inputs(spec: Spec, arguments: Mapping[str, Any]) -> tuple[str, ...]:
    """The floating data inputs, unless the op updates an input in place."""
    if any(output.in_place for output in spec.outputs):
        return ()
    names = (name for name, declared in spec.arrays.items() if not declared.is_index and arguments[name] is not None)
    return tuple(n for n in names if all(dtypes.is_float(each.dtype) for each in leaves_of({n: arguments[n]}).values()))


def backward_arguments(spec: Spec, arguments: Mapping[str, Any], wrt: tuple[str, ...]) -> dict[str, Any]:
    """What a backward call that follows a forward one receives."""
    with tracing(spec, arguments) as graph:
        goal = Forward(wrt).goal(graph)
        layouts = {each.name: Layout(each.dtype, shown(each.node.shape)) for each in goal.results}
        seeds = {seed_name(leaf): layouts[leaf] for leaf in graph.output_leaves}
    return {
        **arguments,
        **{name: each for name, each in layouts.items() if name in goal.needed_later},
        **seeds,
    }


def check_formulas(spec: Spec) -> list[Case]:
    """The cases that the spec accepts. Raises the problems of those that fail for any other reason."""
    accepted, refusals = [], []
    problems: dict[Any, Problem] = {}
    cases = [
        *formula_cases(spec),
        *(Case(types, given=usual_optionals(spec)) for types in type_choices(spec)[:MOST_CASES]),
    ]
    for case in cases:
        try:
            find_arguments(spec, case)
            accepted.append(case)
        except Refused as refusal:
            refusals.append(str(refusal))
        except SpecError as error:
            if isinstance(error.__cause__, TooLarge):
                raise
            problems.setdefault(error.problems[0].place, error.problems[0])
    if not accepted and not problems:
        hint = "bound its sizes and scalars under `tests:`"
        problems[None] = Problem(spec.place, f"every call that opgen tried failed an assertion ({refusals[0]}); {hint}")
    if problems:
        raise SpecError(problems.values())
    return accepted

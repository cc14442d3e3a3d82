"""The calls that `opgen test` makes."""

import itertools
import random
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from opgen import api, dtypes
from opgen.errors import Problem, SpecError
from opgen.spec.model import Example, Spec
from opgen.testing import compare
from opgen.testing.calls import VIEWS, Call, NoValidValues, filled
from opgen.testing.compare import Mismatch
from opgen.testing.devices import Host
from opgen.tools import samples
from opgen.tools.samples import Case

SMALL = (3, 5, 2, 7, 6, 9)
WHOLE_VECTORS = (16, 24, 8, 32, 40)
LARGE = (132, 515, 37, 260, 1030)
DRAWS = 12


class Failure(AssertionError):
    """An op gave a wrong result, or none."""


@dataclass
class Summary:
    calls: int = 0
    examples: int = 0
    devices: list[str] = field(default_factory=list)
    # Inputs whose written gradient is meant to differ, and was compared with its own formula.
    surrogates: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class Trial:
    about: str
    case: Case
    sizes: Sequence[int]
    strays: bool = False  # from the likeliest ranks and scalars
    strided: bool = False
    special_values: bool = False
    differences: bool = False


def _spread(spec: Spec, cases: list[Case], most: int) -> list[Case]:
    """Cases that between them have every pair of choices and optional arguments, as far as `most` allows."""

    def pairs(case: Case) -> set[Any]:
        given = ((name, name in case.given) for name in samples.optional_names(spec))
        return set(itertools.combinations_with_replacement([*case.choices.items(), *given], 2))

    chosen, seen = cases[:1], pairs(cases[0])
    while len(chosen) < most and (new := pairs(best := max(cases, key=lambda case: len(pairs(case) - seen))) - seen):
        chosen.append(best)
        seen |= new
    return chosen


def trials(spec: Spec) -> Iterator[Trial]:
    accepted = [case for case in samples.check_formulas(spec) if case.choices.keys() == spec.choices.keys()]
    usual = [case for case in accepted if case.types == samples.usual_types(spec)]
    cases = _spread(spec, usual or accepted or samples.check_formulas(spec), 32)
    for case in cases:
        yield Trial("odd sizes", case, SMALL, differences=True)
    turns = itertools.cycle(cases)
    for types in samples.type_choices(spec):
        yield Trial("whole vectors", replace(next(turns), types=types), WHOLE_VECTORS)
    modes = {case.choices.get("mode"): case for case in reversed(cases)}
    for case in modes.values():
        yield Trial("NaN, infinity and ties", case, SMALL, special_values=True)
    yield Trial("strided arrays", next(turns), SMALL, strided=True)
    yield Trial("other ranks and scalars", next(turns), (*SMALL, 1), strays=True, differences=True)
    yield Trial("empty arrays", next(turns), (0, 3, 0, 2))
    yield Trial("empty arrays", next(turns), (3, 0, 2, 0), strays=True)
    yield Trial("large sizes", next(turns), LARGE)


class _Suite:
    def __init__(self, spec: Spec, devices: Sequence[Host], seed: int) -> None:
        self.spec, self.devices, self.seed = spec, devices, seed
        self.op = api.function_of(spec)
        self.summary = Summary(devices=[device.name for device in devices])

    def draw(self, trial: Trial, number: int) -> Call | None:
        """None if the spec accepts no such call."""
        cause = None
        for attempt in range(DRAWS):
            seed = (self.seed * 1000 + number) * DRAWS + attempt
            try:
                first_attempt = 4 if trial.strays or attempt > 3 else attempt
                layouts = samples.find_arguments(self.spec, trial.case, trial.sizes, seed, first_attempt)
            except (samples.Refused, SpecError):
                return None
            try:
                call = filled(self.spec, layouts, np.random.default_rng(seed), trial.special_values)
            except NoValidValues as error:
                cause = error
                continue
            rng = random.Random(seed)
            return replace(call, views={name: rng.choice(list(VIEWS)[1:]) for name in layouts if trial.strided})
        if cause and trial.sizes is SMALL:
            message = f"opgen could not make valid test inputs ({cause}); bound them under `tests: values:`"
            raise SpecError([Problem(self.spec.place, message)])
        return None

    def fault(self, call: Call, differences: bool) -> str | None:
        for device in self.devices:
            rng = np.random.default_rng([self.seed, 1])
            outcome = None
            try:
                outcome = compare.run(self.op, call, device, compare.random_seeds(rng))
                compare.against_oracle(call, outcome)
                if differences and device is self.devices[0]:
                    self.summary.surrogates.update(compare.against_differences(call, outcome, rng))
            except Exception as error:
                cause = str(error) if isinstance(error, Mismatch) else f"{type(error).__name__}: {error}"
                seeds = [call.text("", each) for each in outcome.seeds.values()] if outcome else []
                ending = f"\ngradients = pullback({seeds[0]})" if len(seeds) == len(self.spec.outputs) == 1 else ""
                ending = ending or "".join(f"\n# dy: {each}" for each in seeds)
                return f"on the {device.name}, {cause}\n\n{textwrap.indent(call.script() + ending, '    ')}"
        return None

    def run_trial(self, trial: Trial, number: int) -> None:
        if (call := self.draw(trial, number)) is None:
            return
        self.summary.calls += 1
        if (fault := self.fault(call, trial.differences)) is None:
            return
        # The same fault on less data is easier to read.
        for sizes in ((2, 1, 2), (2, 3), SMALL, (8, 2)):
            smaller = self.draw(replace(trial, sizes=list(sizes)), number)
            if smaller and smaller.size < call.size and (found := self.fault(smaller, trial.differences)):
                fault = found
                break
        raise Failure(f"{self.spec.name} ({trial.case}; {trial.about}; seed {self.seed}): {fault}")

    def run_example(self, example: Example) -> None:
        try:
            values = {each.name: each.python_default for each in self.spec.parameters if not each.required}
            call = Call(
                self.spec, values | {name: self.argument(name, value) for name, value in example.inputs.items()}
            )
            for device in self.devices:
                outcome = compare.run(self.op, call, device, lambda each: np.ones(each.shape, dtypes.NUMPY[each.dtype]))
                for name, expected in example.outputs.items():
                    compare.against_numbers("", outcome.outputs, name, expected)
                for name, expected in example.gradients.items():
                    compare.against_numbers("the gradient of ", outcome.gradients, name, expected)
        except Exception as error:
            raise Failure(f"{example.place}: this example of {self.spec.name} fails: {error}") from None
        self.summary.examples += 1

    def argument(self, name: str, value: Any) -> Any:
        declared = self.spec.arrays.get(name)
        if declared is None or value is None:
            return value
        dtype = "int64" if declared.is_index else samples.usual_types(self.spec).get(declared.element, declared.element)

        def array(numbers: Any, dtype: str = dtype) -> Any:
            written = np.array(numbers)
            if written.dtype.kind not in "biuf" or (
                not dtypes.is_float(dtype) and (written != written.astype(dtype)).any()
            ):
                raise ValueError(f"{name} must hold numbers that fit {dtype}; write infinity and NaN as .inf and .nan")
            return written.astype(dtypes.NUMPY[dtype])

        if declared.is_rows:
            return list(map(array, value, ("int64", "float32")))
        return [array(each) for each in value] if declared.is_list else array(value)


def run_suite(
    spec: Spec, devices: Sequence[Host], seed: int, track: Callable[[list[Trial]], Iterable[Trial]] = iter
) -> Summary:
    suite = _Suite(spec, devices, seed)
    planned = list(trials(spec))
    for example in spec.examples:
        suite.run_example(example)
    for number, trial in enumerate(track(planned)):
        suite.run_trial(trial, number)
    if not suite.summary.calls:
        raise SpecError([Problem(spec.place, "opgen found no call to test; bound the inputs under `tests:`")])
    return suite.summary

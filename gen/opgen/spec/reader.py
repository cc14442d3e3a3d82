"""Reads a spec, and reports all of its problems at once."""

import ast
import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

from opgen import dtypes, limits
from opgen.errors import Place, Problem, SpecError, did_you_mean
from opgen.spec import formulas, syntax
from opgen.spec.document import Document
from opgen.spec.model import ArrayType, Choice, Example, Formula, Literal, Output, Parameter, ScalarType, Spec
from opgen.spec.types import ELEMENTS, SCALARS, Declaration, read_declaration


def read_file(path: Path) -> Spec:
    start = Place(str(path), 1, 1, "")
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(limits.CHARACTERS + 1)
    except UnicodeDecodeError:
        raise SpecError([Problem(start, "the file is not UTF-8 text; save it as UTF-8")]) from None
    except OSError as error:
        raise SpecError([Problem(start, f"cannot read the file: {error.strerror}")]) from None
    return read_text(text, str(path))


def read_text(text: str, file: str) -> Spec:
    return _Reader(Document(text, file)).spec(text)


class _Reader:
    def __init__(self, document: Document) -> None:
        self.document = document
        self.data = document.data
        self.problems: list[Problem] = []
        self.parameters: dict[str, Parameter] = {}
        self.constants: dict[str, Literal] = {}
        self.names: set[str] = set()
        self.dtypes = self.read_dtypes()

    def spec(self, text: str) -> Spec:
        data, document = self.data, self.document
        if fault := syntax.name_fault(data.name):
            self.report(document.value("name"), fault)
        self.check_counts()
        self.read_parameters()
        outputs = tuple(self.read_outputs())
        self.check_type_variables(outputs)
        types_are_known = not self.problems
        compute = self.read_compute(types_are_known)
        gradients = dict(self.read_gradients(types_are_known)) if compute else {}
        examples = tuple(self.read_examples())
        self.check_bounds()
        if self.problems or compute is None:
            raise SpecError(self.problems)
        return Spec(
            name=data.name,
            doc=data.doc.strip(),
            text=text,
            place=document.value("name"),
            dtypes=self.dtypes,
            parameters=tuple(self.parameters.values()),
            constants=self.constants,
            outputs=outputs,
            compute=compute,
            gradients=gradients,
            examples=examples,
            size_bounds={name: (low, high) for name, (low, high) in data.tests.sizes.items()},
            value_bounds={name: (low, high) for name, (low, high) in data.tests.values.items()},
            surrogate_gradients=frozenset(data.tests.surrogate_gradients),
        )

    def check_counts(self) -> None:
        data, key = self.data, self.document.key
        if len(data.inputs) + len(data.options) + len(data.outputs) > limits.PARAMETERS:
            raise SpecError(
                [Problem(key("inputs"), f"a spec may have at most {limits.PARAMETERS} arguments and outputs")]
            )
        choices = [
            each for each in (*self.dtypes.values(), data.mode, data.index_base) if isinstance(each, list | tuple)
        ]
        if math.prod(map(len, choices)) > limits.VARIANTS:
            message = f"dtypes, modes and index bases may make at most {limits.VARIANTS} variants"
            raise SpecError([Problem(key("dtypes"), message)])

    def report(self, place: Place, message: str) -> None:
        self.problems.append(Problem(place, message))

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        try:
            yield
        except SpecError as error:
            self.problems += error.problems

    def declare(self, name: str, place: Place) -> None:
        if fault := syntax.name_fault(name):
            self.report(place, fault)
        elif name == "out":
            self.report(place, "every op has an `out` argument already; choose another name")
        elif name in self.names:
            self.report(place, f"the name `{name}` is taken")
        self.names.add(name)

    def read_dtypes(self) -> dict[str, tuple[str, ...]]:
        written = self.data.dtypes
        variables = written if isinstance(written, dict) else {"T": written}
        for variable, names in variables.items():
            place = self.document.key("dtypes", variable)
            self.declare(variable, place)
            if variable in (*ELEMENTS, *SCALARS, "list"):
                self.report(place, f"`{variable}` is a type already; call the variable `T` or `U`")
            for position, name in enumerate(names):
                if name not in dtypes.ALL:
                    place = self.document.value("dtypes", variable, position)
                    self.report(place, f"unknown dtype `{name}`{did_you_mean(name, dtypes.ALL)}")
        return {variable: tuple(dict.fromkeys(names)) for variable, names in variables.items()}

    def read_parameters(self) -> None:
        data = self.data
        self.names.add("index_base")
        for name, text in data.inputs.items():
            self.add_typed(name, text, "inputs")
        if data.mode is not None:
            self.declare("mode", self.document.key("mode"))
            self.add_choice("mode", data.mode, self.document.key("mode"))
        for name, option in data.options.items():
            if isinstance(option, str):
                self.add_typed(name, option, "options")
            else:
                self.declare(name, self.document.key("options", name))
                self.add_choice(name, option, self.document.key("options", name))
        self.add_choice("index_base", data.index_base, self.document.key("index_base"))
        for parameter in self.parameters.values():
            self.declare_sizes(parameter)
        if not self.problems and not any(isinstance(p.type, ArrayType) for p in self.parameters.values()):
            self.report(self.document.key("inputs"), "an op needs an array input, to tell where it runs")

    def add_choice(self, name: str, values: object, place: Place) -> None:
        if isinstance(values, list):
            written = " | ".join(map(repr, values))
            self.parameters[name] = Parameter(name, Choice(tuple(values)), written, place, False, values[0], True)
            if any(isinstance(value, float) for value in values):
                self.report(place, "choices are words, whole numbers or bools; use a `float` option")
        else:
            assert isinstance(values, str | int)
            self.constants[name] = values

    def declaration(self, section: str, name: str, text: str) -> Declaration:
        return read_declaration(text, self.document.value(section, name), self.dtypes)

    def add_typed(self, name: str, text: str, section: str) -> None:
        place = self.document.key(section, name)
        self.declare(name, place)
        with self.collecting():
            declared = self.declaration(section, name, text)
            is_option = section == "options"
            if is_option and isinstance(declared.type, ArrayType):
                self.report(place, "an option is a list of choices or a scalar; arrays go under `inputs`")
            if getattr(declared.type, "is_rows", False):
                earlier = [each.type for each in self.parameters.values() if isinstance(each.type, ArrayType)]
                if not declared.required or any(each.is_rows for each in earlier):
                    self.report(place, "a spec has at most one `rows` input, and it has no default")
            if not is_option and declared.required and not all(p.required for p in self.parameters.values()):
                self.report(place, f"`{name}` needs a default, since an earlier input has one")
            self.parameters[name] = Parameter(
                name, declared.type, text, place, declared.required, declared.default, is_option
            )

    def declare_sizes(self, parameter: Parameter) -> None:
        dims = parameter.type.dims if isinstance(parameter.type, ArrayType) else None
        for dim in dims or ():
            if isinstance(dim, str):
                namesake = self.parameters.get(dim)
                is_int = namesake and getattr(namesake.type, "element", None) == "int"
                if (namesake and not is_int) or dim in self.dtypes or dim in self.constants:
                    self.report(parameter.place, f"the size `{dim}` has the name of something else")
                self.names.add(dim)

    def read_outputs(self) -> Iterator[Output]:
        for name, text in self.data.outputs.items():
            place = self.document.key("outputs", name)
            updated = self.parameters.get(name)
            if name not in self.data.inputs and (fault := syntax.name_fault(name)):
                self.report(place, fault)
            with self.collecting():
                declared = self.declaration("outputs", name, text)
                result = ArrayType("bool", None) if declared.type == ScalarType("bool") else declared.type
                if not isinstance(result, ArrayType) or not declared.required:
                    self.report(place, "an output is an array with no default; a single number is `T[()]`")
                    continue
                if result.is_rows:
                    self.report(place, "only an input can be `rows`")
                if updated and not (
                    isinstance(updated.type, ArrayType)
                    and updated.required
                    and (updated.type.element, updated.type.is_list) == (result.element, result.is_list)
                ):
                    self.report(place, f"to be updated in place, `{name}` must be a required input of this type")
                yield Output(name, result, text, place, updated is not None)

    def check_type_variables(self, outputs: tuple[Output, ...]) -> None:
        given = {each.type.element for each in self.parameters.values() if isinstance(each.type, ArrayType)}
        for output in outputs if not self.problems else ():
            variable = output.type.element
            if len(self.dtypes.get(variable, ())) > 1 and variable not in given:
                self.report(output.place, f"no input tells what `{variable}` is; name a dtype instead")

    def formula(self, text: str, *path: str) -> Formula:
        try:
            formula = syntax.parse(text, self.document.line_starts(text, *path))
        except SpecError as error:
            if not self.document.is_folded(*path):
                raise
            advice = f"YAML joins these lines into one; start them with `{path[-1]}: |`"
            raise SpecError([Problem(self.document.value(*path), advice)]) from error
        choices = {name: each.type.values for name, each in self.parameters.items() if isinstance(each.type, Choice)}
        self.problems += formulas.choice_problems(formula, choices)
        return formula

    def read_compute(self, types_are_known: bool) -> Formula | None:
        with self.collecting():
            compute = self.formula(self.data.compute, "compute")
            self.add_formula_problems(formulas.compute_problems(compute, self.names), types_are_known)
            assigned = {
                node.id
                for statement in compute.statements
                for node in ast.walk(statement)
                if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
            }
            for name in self.data.outputs.keys() - assigned:
                self.report(self.document.key("outputs", name), f"`compute` never assigns `{name}`")
            return compute
        return None

    def add_formula_problems(self, problems: Iterator[Problem], types_are_known: bool) -> None:
        """A type that could not be read hides its sizes, whose names would then look unknown."""
        types = " ".join(self.data.inputs.values())
        for problem in problems:
            is_unknown = problem.message.startswith("unknown name")
            if types_are_known or not is_unknown or problem.message.split("`")[1] not in types:
                self.problems.append(problem)

    def read_gradients(self, types_are_known: bool) -> Iterator[tuple[str, Formula]]:
        seeds = {f"d{name}" for name in self.data.outputs}
        for name in seeds & self.names if self.data.gradients else ():
            self.report(self.document.key("gradients"), f"`{name}` means a gradient here; rename the other")
        for name, text in self.data.gradients.items():
            parameter = self.parameters.get(name)
            place = self.document.key("gradients", name)
            if name not in self.data.inputs:
                self.report(place, f"`{name}` is not an input{did_you_mean(name, self.data.inputs)}")
            elif parameter and (not isinstance(parameter.type, ArrayType) or parameter.type.is_index):
                self.report(place, f"`{name}` has no gradient: only data arrays do")
            with self.collecting():
                formula = self.formula(str(text), "gradients", name)
                self.add_formula_problems(formulas.gradient_problems(formula, self.names | seeds), types_are_known)
                yield name, formula

    def check_names(self, given: dict[str, object], known: set[str], *path: str | int) -> None:
        for name in given.keys() - known:
            self.report(self.document.key(*path, name), f"unknown name `{name}`{did_you_mean(name, known)}")

    def read_examples(self) -> Iterator[Example]:
        arguments = {*self.data.inputs, *self.parameters}
        for position, entry in enumerate(self.data.examples):
            place = self.document.key("examples", position)
            self.check_names(entry.inputs, arguments, "examples", position, "inputs")
            self.check_names(entry.outputs, set(self.data.outputs), "examples", position, "outputs")
            self.check_names(entry.gradients, set(self.data.inputs), "examples", position, "gradients")
            if not entry.outputs and not entry.gradients:
                self.report(place, "an example needs `outputs` or `gradients` to compare with")
            yield Example(entry.inputs, entry.outputs, entry.gradients, place)

    def check_bounds(self) -> None:
        tests = self.data.tests
        self.check_names(dict(tests.sizes), self.names, "tests", "sizes")
        self.check_names(dict(tests.values), {*self.data.inputs, *self.parameters}, "tests", "values")
        surrogates = dict.fromkeys(tests.surrogate_gradients)
        self.check_names(surrogates, set(self.data.gradients), "tests", "surrogate_gradients")
        for section, bounds in (("sizes", tests.sizes), ("values", tests.values)):
            for name, (low, high) in bounds.items():
                if not -math.inf < low <= high < math.inf or (section == "sizes" and low < 0):
                    self.report(self.document.value("tests", section, name), "write `[lowest, highest]`")

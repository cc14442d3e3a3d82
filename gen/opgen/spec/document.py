"""YAML text as checked data, with the place of every key and value."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.events import CollectionEndEvent, CollectionStartEvent
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from opgen import limits
from opgen.errors import Place, Problem, SpecError, did_you_mean
from opgen.spec.schema import ExampleEntry, SpecFile, TestBounds

_KEYS = (*SpecFile.model_fields, *ExampleEntry.model_fields, *TestBounds.model_fields)
_EXPECTED = {
    "dtypes": "a list of dtypes, or one such list for each type variable",
    "mode": "a word or a list of words",
    "index_base": "0, 1 or a list of them",
    "inputs": "a type for each name, such as `x: T[N, D]`",
    "outputs": "a type for each name, such as `y: T`",
    "options": "a list of choices or a scalar type for each name",
    "compute": "formulas as text; start them with `compute: |`",
    "gradients": "a formula for each name",
    "tests": "`sizes:` and `values:`, with `[lowest, highest]` for each name, and a list `surrogate_gradients:`",
}

type KeyPath = Sequence[str | int]


class Document:
    def __init__(self, text: str, file: str) -> None:
        self.file = file
        self.lines = text.split("\n")
        if len(text) > limits.CHARACTERS:
            raise self._error(0, 0, f"a spec may hold at most {limits.CHARACTERS} characters")
        try:
            self._check_depth(text)
            self.root: Node | None = YAML(typ="safe", pure=True).compose(text)
            if not isinstance(self.root, MappingNode):
                raise self._error(0, 0, "a spec needs the keys `name`, `inputs`, `outputs` and `compute`")
            self._inspect(self.root)
            data = YAML(typ="safe", pure=True).load(text)
        except SpecError:
            raise
        except MarkedYAMLError as error:
            raise self._syntax_error(error) from None
        except (YAMLError, ValueError, TypeError, RecursionError) as error:
            raise self._error(0, 0, f"not valid YAML: {str(error).splitlines()[0]}") from None
        try:
            self.data = SpecFile.model_validate(data)
        except ValidationError as error:
            raise SpecError(self._schema_problems(error)) from None

    def key(self, *path: str | int) -> Place:
        return self._start(self._find(path)[0])

    def value(self, *path: str | int) -> Place:
        return self._start(self._find(path)[1])

    def line_starts(self, text: str, *path: str | int) -> tuple[Place, ...]:
        """Where each line of the text at `path` begins in the file."""
        node = self._find(path)[1]
        starts = []
        is_block = getattr(node, "style", None) in ("|", ">")
        for number, line in enumerate(text.split("\n"), node.start_mark.line + is_block):
            written = self.lines[number] if number < len(self.lines) else ""
            column = written.find(line, 0 if is_block else node.start_mark.column)
            starts.append(self._place(number, column) if column >= 0 else self._start(node))
        return tuple(starts)

    def is_folded(self, *path: str | int) -> bool:
        """Whether a value has several lines, which YAML has joined."""
        node = self._find(path)[1]
        return bool(node.style != "|" and node.end_mark.line - node.start_mark.line > (node.style == ">"))

    def _find(self, path: KeyPath) -> tuple[Any, Any]:
        """The key and value nodes at the longest prefix of `path` that exists."""
        key = value = self.root
        for step in path:
            if isinstance(value, MappingNode):
                key, value = next((pair for pair in value.value if pair[0].value == step), (key, value))
            elif isinstance(value, SequenceNode) and isinstance(step, int) and step < len(value.value):
                key = value = value.value[step]
        return key, value

    def _place(self, line: int, column: int) -> Place:
        line = min(line, len(self.lines) - 1)
        return Place(self.file, line + 1, column + 1, self.lines[line][:200])

    def _start(self, node: Node) -> Place:
        return self._place(node.start_mark.line, node.start_mark.column)

    def _error(self, line: int, column: int, message: str) -> SpecError:
        return SpecError([Problem(self._place(line, column), message)])

    def _check_depth(self, text: str) -> None:
        depth = 0
        for event in YAML(typ="safe", pure=True).parse(text):
            depth += isinstance(event, CollectionStartEvent) - isinstance(event, CollectionEndEvent)
            if depth > limits.YAML_DEPTH:
                mark = event.start_mark
                raise self._error(mark.line, mark.column, f"YAML may be nested at most {limits.YAML_DEPTH} deep")

    def _inspect(self, root: Node) -> None:
        """Catches what loading would hide or choke on: repeated keys, split formulas, alias bombs."""
        pending = [root]
        for _ in range(limits.YAML_VALUES):
            if not pending:
                return
            node = pending.pop()
            if isinstance(node, SequenceNode):
                pending += node.value
            elif isinstance(node, MappingNode):
                if problems := list(self._key_problems(node)):
                    raise SpecError(problems)
                pending += [part for pair in node.value for part in pair]
        raise self._error(0, 0, f"a spec may hold at most {limits.YAML_VALUES} values, counting each use of an alias")

    def _key_problems(self, mapping: MappingNode) -> Iterator[Problem]:
        seen: dict[str, int] = {}
        for key, value in mapping.value:
            name, place = str(key.value), self._start(key)
            if name in seen:
                yield Problem(place, f"the key `{name}` is repeated; it is first on line {seen[name]}")
            elif mapping.flow_style and value.value == "" and not value.style:
                yield Problem(place, "a comma inside `{ }` ends the value; put the value in quotes")
            seen.setdefault(name, place.line)

    def _syntax_error(self, error: MarkedYAMLError) -> SpecError:
        mark = error.problem_mark or error.context_mark
        line, column = (mark.line, mark.column) if mark else (0, 0)
        if "\t" in self._place(line, column).text:
            return self._error(line, column, "YAML does not allow a tab here; use spaces")
        if self._place(line, column).text.startswith("```"):
            return self._error(line, column, "this line is a Markdown fence, not YAML; delete it")
        for number, text in enumerate(self.lines[: line + 1]):
            if found := re.match(r"[ \w-]*:?(\xa0)", text):
                return self._error(number, found.start(1), "this is a non-breaking space; YAML needs a plain one")
        message = " ".join(filter(None, (error.context, error.problem)))
        if "mapping values are not allowed" in message:
            message += "; check the indentation, and quote a value that holds `: `"
        elif "flow" in message:
            message += "; inside `{ }` or `[ ]`, quote a value that holds commas or brackets"
        return self._error(line, column, f"not valid YAML: {message}")

    def _schema_problems(self, error: ValidationError) -> Iterator[Problem]:
        reported: set[Place] = set()
        # A union reports once per alternative; the deepest location is the most telling.
        for each in sorted(error.errors(), key=lambda each: -len(each["loc"])):
            path = each["loc"]
            section = str(path[0]) if path else "the spec"
            if each["type"] in ("extra_forbidden", "invalid_key"):
                name = str(path[-1])
                yield Problem(self.key(*path), f"unknown key `{name}`{did_you_mean(name, _KEYS)}")
            elif each["type"] == "missing":
                yield Problem(self.key(*path), f"the key `{path[-1]}` is missing")
            elif each["input"] is None:
                yield Problem(self.key(*path), f"`{self._find(path)[0].value}` has no value")
            elif (place := self.value(*path)) not in reported:
                reported.add(place)
                cause = f" takes {_EXPECTED[section]}" if section in _EXPECTED else f": {each['msg'].lower()}"
                yield Problem(place, f"`{section}`{cause}")

"""The errors that are opgen's own. Bad arguments raise the built-in ones."""

from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches


@dataclass(frozen=True, order=True)
class Place:
    """A position in a spec; lines and columns count from 1."""

    file: str
    line: int
    column: int
    text: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"


@dataclass(frozen=True, order=True)
class Problem:
    place: Place
    message: str

    def __str__(self) -> str:
        heading = f"{self.place}: {self.message}"
        if not self.place.text.strip():
            return heading
        return f"{heading}\n    {self.place.text}\n    {' ' * (self.place.column - 1)}^"


class OpgenError(Exception):
    """A failure whose message is all that a user needs."""


class SpecError(OpgenError, ValueError):
    """A spec is wrong. `problems` holds every cause found, in file order."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = sorted(set(problems))
        super().__init__(self.problems)

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


class SetupError(OpgenError, RuntimeError):
    """This machine lacks something that the call needs."""


class CompileError(OpgenError, RuntimeError):
    """A compiler refused a generated kernel."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A hint to append to a message about `name`, or nothing."""
    matches = get_close_matches(name, sorted(known), n=1, cutoff=0.7)
    return f"; did you mean `{matches[0]}`?" if matches else ""

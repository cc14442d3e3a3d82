"""Python's parser as the reader of types and formulas. Nothing parsed here is ever executed."""

import ast
import keyword
import warnings

from opgen import limits
from opgen.errors import Place, Problem, SpecError
from opgen.spec.model import Formula


def parse(text: str, line_starts: tuple[Place, ...]) -> Formula:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
    except SyntaxError as error:
        start = line_starts[min((error.lineno or 1), len(line_starts)) - 1]
        place = Place(start.file, start.line, start.column + max(error.offset or 1, 1) - 1, start.text)
        raise SpecError([Problem(place, error.msg)]) from None
    except (ValueError, RecursionError, MemoryError):
        raise SpecError([Problem(line_starts[0], "this text is too deeply nested to read")]) from None
    level: list[ast.AST] = [tree]
    count = depth = 0
    while level := [child for node in level for child in ast.iter_child_nodes(node)]:
        count, depth = count + len(level), depth + 1
    if count > limits.FORMULA_PARTS or depth > limits.FORMULA_DEPTH:
        limit = f"a formula may have {limits.FORMULA_PARTS} parts, nested {limits.FORMULA_DEPTH} deep"
        raise SpecError([Problem(line_starts[0], f"this formula is too large: {limit}")])
    return Formula(tuple(tree.body), line_starts)


def name_fault(name: str) -> str | None:
    """Why `name` cannot appear in generated Python, CUDA and file names, if it cannot."""
    if not (name.isascii() and name.isidentifier() and name[0] != "_" and len(name) <= 64):
        return f"{name!r} is not a name: use up to 64 ASCII letters, digits and `_`, starting with a letter"
    if keyword.iskeyword(name):
        return f"`{name}` is a Python keyword; choose another name"
    return None

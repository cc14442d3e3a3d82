"""The Python function that users call: an op's real signature, type hints and docstring."""

import math
from dataclasses import dataclass

from opgen.render.environment import environment
from opgen.spec.model import ArrayType, Choice, Literal, Parameter, ScalarType, Spec

# Raised when a shim's call into opgen changes. Every earlier number must keep working.
SHIM_FORMAT = 1


@dataclass(frozen=True)
class _Function:
    name: str
    parameters: list[str]
    arguments: list[str]
    returns: str
    doc: list[str]


def _python(value: Literal) -> str:
    return repr(value).replace("inf", "1e999") if value in (math.inf, -math.inf) else repr(value)


def _hint(declared: ArrayType | ScalarType | Choice) -> str:
    if isinstance(declared, Choice):
        if all(isinstance(value, bool) for value in declared.values):
            return "bool"
        return f"_t.Literal[{', '.join(map(repr, declared.values))}]"
    if isinstance(declared, ArrayType) and declared.is_rows:
        return "tuple[_opgen.Array, _opgen.Array]"
    member = "_opgen.Array" if isinstance(declared, ArrayType) else declared.element
    return f"_t.Sequence[{member}]" if declared.is_list else member


def _declaration(parameter: Parameter) -> str:
    hint = _hint(parameter.type)
    if parameter.required:
        return f"{parameter.name}: {hint}"
    is_optional = parameter.python_default is None and not isinstance(parameter.type, Choice)
    return f"{parameter.name}: {hint}{' | None' * is_optional} = {_python(parameter.python_default)}"


def _escaped(line: str) -> str:
    """A line of a docstring that is text whatever it holds."""
    return "".join(c if c.isprintable() and c != "\\" else repr(c)[1:-1] for c in line).replace('"', '\\"')


def _doc(spec: Spec) -> list[str]:
    lines = [*(spec.doc or spec.name).split("\n"), "", "Args:"]
    lines += [f"    {each.name}: {each.written}" for each in spec.parameters]
    lines += ["    out: where to write the result", "", "Returns:"]
    lines += [f"    {each.name}: {each.written}{', updated in place' * each.in_place}" for each in spec.outputs]
    lines += [
        "",
        *(f"{variable} is one of {', '.join(allowed)}." for variable, allowed in spec.dtypes.items()),
    ]
    return [_escaped(line) for line in lines]


def _function(spec: Spec) -> _Function:
    positional = [_declaration(each) for each in spec.parameters if not each.keyword_only]
    keywords = [_declaration(each) for each in spec.parameters if each.keyword_only]
    results = [_hint(output.type).replace("_t.Sequence", "list") for output in spec.outputs]
    if len(results) == 1:
        returns, out = results[0], _hint(spec.outputs[0].type)
    else:
        returns, out = f"_{spec.name}_outputs", "_t.Sequence[_t.Any]"
    parameters = [*positional, "*", *keywords, f"out: {out} | None = None"]
    return _Function(spec.name, parameters, [*(each.name for each in spec.parameters), "out"], returns, _doc(spec))


def _fields(spec: Spec) -> list[str]:
    if len(spec.outputs) == 1:
        return []
    return [f"{output.name}: {_hint(output.type).replace('_t.Sequence', 'list')}" for output in spec.outputs]


def shim(spec: Spec, carries_spec: bool = True) -> str:
    """A shim that does not carry its spec expects it in `_SPEC`."""
    lines = [repr(line) for line in spec.text.splitlines(keepends=True) if carries_spec]
    template = environment().get_template("python/shim.py.j2")
    return template.render(function=_function(spec), fields=_fields(spec), spec_lines=lines, format=SHIM_FORMAT)


def package_init(specs: list[Spec]) -> str:
    return environment().get_template("python/init.py.j2").render(names=sorted(spec.name for spec in specs))


def stub(specs: list[Spec]) -> str:
    """Signatures for editors, of ops that are loaded on first use."""
    ops = [{"function": _function(spec), "fields": _fields(spec)} for spec in specs]
    return environment().get_template("python/stub.pyi.j2").render(ops=ops)

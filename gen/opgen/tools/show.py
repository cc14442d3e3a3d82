"""`opgen show`: what opgen makes of a spec, for one call."""

import ast
import re
from collections.abc import Iterator, Sequence
from typing import Any

from rich.console import RenderableType
from rich.syntax import Syntax
from rich.text import Text

from opgen.errors import OpgenError, did_you_mean
from opgen.graph.arguments import Layout, leaves_of
from opgen.graph.assumptions import assuming, peek
from opgen.graph.interpreter import MISUSE
from opgen.plan.kernels import Kernel
from opgen.plan.memory import Buffer, on_device
from opgen.program import Program
from opgen.render.cuda import Rendered
from opgen.runtime import nvrtc
from opgen.spec.model import Spec
from opgen.tasks import full_gradients
from opgen.tools import package, samples
from opgen.tools.printing import Printer


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text.capitalize() if text in ("true", "false") else text)
    except (ValueError, SyntaxError):
        return text


def arguments_for(spec: Spec, settings: Sequence[str]) -> dict[str, Any]:
    """A plain call, changed by settings such as `T=float16`, `mode=max`, `D=64`, `x=8,100` or `bias`."""
    given: dict[str, Any] = {
        name: _literal(value) if value else ... for name, _, value in (each.partition("=") for each in settings)
    }
    sizes = {dim for each in spec.arrays.values() for dim in each.dims or () if isinstance(dim, str)}
    known = {*spec.dtypes, *sizes, *(each.name for each in spec.parameters)}
    allowed = {**spec.dtypes, **spec.choices}
    for name, value in given.items():
        if name not in known:
            hint = did_you_mean(name, known) or f"; it has {', '.join(sorted(known))}"
            raise OpgenError(f"{spec.name} has no dtype, size or argument `{name}`{hint}")
        if name in allowed and value not in allowed[name]:
            raise OpgenError(f"{name} must be one of {', '.join(map(str, allowed[name]))}")
        numbers = value if isinstance(value, tuple) and name in spec.arrays else [value]
        is_size = name in sizes or name in spec.arrays
        fits = all(type(each) is int and each >= 0 if is_size else isinstance(each, int | float) for each in numbers)
        if name not in allowed and not fits and (name in sizes or value not in (..., None)):
            example = f", as in {name}=8,100" * (name in spec.arrays)
            wanted = f"whole numbers from 0 up{example}" if is_size else "a number"
            raise OpgenError(f"{name} takes {wanted}, not {value!r}")
    optional = {name for name in samples.optional_names(spec) if given.get(name) is not None}
    fixed = {
        name: (value,) if name in spec.arrays and not isinstance(value, tuple) else value
        for name, value in given.items()
        if name not in allowed and value not in (..., None)
    }
    case = samples.Case(
        samples.usual_types(spec) | {name: given[name] for name in spec.dtypes if name in given},
        {name: given[name] for name in spec.choices if name in given},
        frozenset(optional | samples.usual_optionals(spec) - given.keys()),
        fixed,
    )
    return samples.find_arguments(spec, case)


def describe_call(spec: Spec, arguments: dict[str, Any]) -> str:
    def shown(value: Any) -> str:
        return f"{value.dtype}{list(value.shape)}" if isinstance(value, Layout) else repr(value)

    parts = (f"{leaf}={shown(value)}" for leaf, value in leaves_of(arguments).items() if value is not None)
    return f"{spec.name}({', '.join(parts)})"


def _accesses(kernel: Rendered) -> str:
    work = kernel.step.work
    written = [store.buffer for store in work.stores] if isinstance(work, Kernel) else []
    loaded = {each.attr for each in on_device(work.formulas())} if isinstance(work, Kernel) else set()
    used = [member.value for member in kernel.members if isinstance(member.value, Buffer)]
    read = [each for each in used if each in loaded or not (each in written or each.name.startswith("work#"))]

    def names(buffers: list[Buffer]) -> str:
        return ", ".join(each.name.removesuffix("#result").replace("d:", "d") for each in buffers)

    return (
        "; ".join(f"{verb} {names(each)}" for verb, each in (("reads", read), ("writes", written)) if each)
        or "sizes only"
    )


def _resources(kernel: Rendered, arch: str) -> dict[str, str]:
    found = re.findall(
        r"entry function '(\w+)'.*?(\d+) bytes spill stores.*?Used (\d+) registers",
        nvrtc.resource_report(kernel.source, arch),
        re.DOTALL,
    )
    return {entry: f"; {registers} registers, {spilled} bytes spilled" for entry, spilled, registers in found}


def _plan(program: Program, arch: str | None) -> Iterator[str]:
    with assuming(program.assumptions):
        for number, kernel in enumerate(program.kernels, 1):
            yield f"  {number}. {kernel.step.template}: {_accesses(kernel)}"
            resources = _resources(kernel, arch) if arch else {}
            for launch in kernel.step.launches:
                entry = f"{program.graph.spec.name}_{launch.entry}"
                yield f"       {entry}: {peek(launch.blocks)} x {launch.threads} threads{resources.get(entry, '')}"
        yield f"  scratch memory: {sum(map(peek, program.plan.scratch.values()))} bytes"


def report(spec: Spec, settings: Sequence[str], arch: str | None, with_cuda: bool) -> Iterator[RenderableType]:
    try:
        arguments = arguments_for(spec, settings)
        programs = package.programs(spec, arguments)
    except (samples.Refused, *MISUSE) as error:
        raise OpgenError(str(error)) from None
    yield Text(describe_call(spec, arguments), "bold")
    for name, program in programs.items():
        yield Text(f"\n{name.replace('_saving', ', saving for the gradient').capitalize()}", "bold")
        yield "\n".join(_plan(program, arch))
    yield f"\nRegisters are for {arch}." if arch else "\nRegisters and spills need NVRTC; see `opgen doctor`."
    if backward := programs.get("backward"):
        yield Text("\nGradient, without reshapes and broadcasts", "bold")
        with assuming(backward.assumptions):
            gradients, _ = full_gradients(backward.graph, samples.differentiable_inputs(spec, arguments))
        results = {f"d{leaf}": node for leaf, node in gradients.items()}
        yield "\n".join(f"  {line}" for line in Printer(backward.graph.labels).lines(results))
    for name, program in programs.items() if with_cuda else ():
        for number, kernel in enumerate(program.kernels, 1):
            yield Text(f"\n// {name}_{number}_{kernel.step.template}.cu, after the shared helpers", "bold")
            own = kernel.source.text[kernel.source.text.index("struct Kernel {") :]
            # As text, since a `Syntax` is cut at the terminal's width.
            yield Syntax(own, "cuda", background_color="default").highlight(own)

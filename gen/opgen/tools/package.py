"""What `opgen build` writes for a spec: its shim, and the CUDA of its plain calls."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import PurePosixPath

from opgen.graph.arguments import Arguments
from opgen.program import Program, generate
from opgen.render.cuda import Source
from opgen.spec.model import Spec
from opgen.tasks import Backward, Forward
from opgen.tools import samples
from opgen.tools.samples import Case


def declared_cases(spec: Spec) -> Iterator[Case]:
    """Dtypes x modes x index bases, with the other options at their defaults."""
    varied = {name: values for name, values in spec.choices.items() if name in ("mode", "index_base")}
    for types, *values in itertools.product(samples.type_choices(spec), *varied.values()):
        yield Case(types, dict(zip(varied, values, strict=True)), samples.usual_optionals(spec))  # type: ignore[arg-type]


def programs(spec: Spec, arguments: Arguments) -> dict[str, Program]:
    """By name: the plain call, the forward pass of `vjp` if that does more, and the backward pass."""
    found = {"forward": generate(spec, Forward(), arguments)}
    if wrt := samples.differentiable_inputs(spec, arguments):
        saving = generate(spec, Forward(wrt), arguments)
        if len(saving.goal.results) > len(found["forward"].goal.results):
            found["forward_saving"] = saving
        found["backward"] = generate(spec, Backward(wrt), samples.backward_arguments(spec, arguments, wrt))
    return found


def _folder_name(spec: Spec, case: Case) -> str:
    parts = list(case.types.values())
    for name, value in case.choices.items():
        # A mode is any text, and only a checked name may become part of a path.
        is_word = str(value).isascii() and str(value).isalnum() and len(str(value)) < 32
        parts.append(
            f"base{value}"
            if name == "index_base"
            else str(value)
            if is_word
            else f"mode{spec.choices[name].index(value)}"
        )
    return "_".join(parts)


def kernel_files(spec: Spec, case: Case) -> dict[PurePosixPath, Source]:
    folder = PurePosixPath("kernels", spec.name, _folder_name(spec, case))
    with contextlib.suppress(samples.Refused):
        return {
            folder / f"{name}_{number}_{kernel.step.template}.cu": kernel.source
            for name, program in programs(spec, samples.find_arguments(spec, case)).items()
            for number, kernel in enumerate(program.kernels, 1)
        }
    return {}

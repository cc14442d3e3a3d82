"""The `opgen` command."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import track
from rich.table import Table

from opgen.errors import OpgenError
from opgen.tools import build as building
from opgen.tools.specs import read_specs

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
# Specs' text is printed, and must not be read as Rich's markup.
console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
error_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

Specs = Annotated[
    list[Path] | None,
    typer.Argument(
        metavar="[SPEC_OR_DIR]...",
        help="Spec files, folders of them, or bundled ops. By default ./specs, or else all bundled ops.",
        show_default=False,
    ),
]


@app.callback()
def main() -> None:
    """CUDA kernels, gradients and tests for an operator, from a short YAML spec."""


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except (OpgenError, OSError) as error:
        error_console.print(str(error), style="red")
        raise typer.Exit(1) from None


def _track(items: Iterable[Any], total: int, caption: str) -> Iterable[Any]:
    return track(items, caption, total, console=console, transient=True, disable=not console.is_terminal)


@app.command()
def build(
    specs: Specs = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The package's folder.")] = Path("build/ops"),
    arch: Annotated[
        list[str] | None,
        typer.Option(help="Compile-check for this architecture; may be repeated.", show_default="the GPU's, or sm_90"),
    ] = None,
    check: Annotated[bool, typer.Option(help="Compile-check the kernels where NVRTC is installed.")] = True,
) -> None:
    """Write an importable package: a typed function and readable CUDA files for each spec."""
    with _plain_errors():
        found = read_specs(specs or [])
        built = building.build(found, output, building.architectures(arch or []) if check else [], _track)
    table = Table("op", "dtypes", ".cu files", box=None)
    for spec in found:
        types = " ".join(dict.fromkeys(dtype for allowed in spec.dtypes.values() for dtype in allowed))
        table.add_row(spec.name, types, str(built.kernel_counts[spec.name]))
    console.print(table)
    unchecked = (
        "Not compile-checked: NVRTC is not installed (see the `cuda13` extra)." if check else "Not compile-checked."
    )
    console.print(f"\nCompile-checked for {', '.join(built.checked_for)}." if built.checked_for else f"\n{unchecked}")
    console.print(f"Wrote {output}. With {output.parent} on the import path (PYTHONPATH={output.parent}):\n")
    console.print(f"    from {output.resolve().name} import {found[0].name}", style="bold")

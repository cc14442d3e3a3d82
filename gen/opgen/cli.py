"""The `opgen` command."""

import contextlib
import importlib.metadata
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from rich.console import Console
from rich.progress import track
from rich.table import Column, Table

from opgen import resources
from opgen.errors import OpgenError
from opgen.graph.interpreter import MISUSE
from opgen.runtime import cache as kernel_cache
from opgen.spec import reader
from opgen.spec.schema import SpecFile
from opgen.testing.devices import choose_devices
from opgen.testing.suite import Failure, run_suite
from opgen.tools import bench as benchmarking
from opgen.tools import build as building
from opgen.tools import doctor as diagnosis
from opgen.tools import show as showing
from opgen.tools import starters
from opgen.tools.samples import Refused
from opgen.tools.specs import read_specs

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
# Specs' text is printed, and must not be read as Rich's markup.
console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
error_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

Settings = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[NAME=VALUE]...", help="Dtypes, options, sizes and shapes: T=float16 mode=max D=64 x=8,100"
    ),
]
Specs = Annotated[
    list[Path] | None,
    typer.Argument(
        metavar="[SPEC_OR_DIR]...",
        help="Spec files, folders of them, or bundled ops. By default ./specs, or else all bundled ops.",
        show_default=False,
    ),
]


def _print_version(asked: bool) -> None:
    if asked:
        console.print(f"opgen {importlib.metadata.version('opgen')}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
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
    folder = output.resolve()
    console.print(f"Wrote {folder}. With its parent on the import path (PYTHONPATH={folder.parent}):\n")
    console.print(f"    from {folder.name} import {found[0].name}", style="bold")


@app.command()
def new(
    name: Annotated[str, typer.Argument(help="The op's name.")],
    kind: Annotated[starters.Kind, typer.Option(help="What to start from.")] = "elementwise",
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write to.")] = Path("specs"),
) -> None:
    """Start a working spec."""
    with _plain_errors():
        path = starters.write(name, kind, output)
    console.print(f"Wrote {path}. Edit it, and then run:\n\n    opgen test {path}")


@app.command("list")
def list_ops() -> None:
    """Show the bundled ops."""
    table = Table(Column("op", no_wrap=True), "inputs", "what it gives", box=None)
    for spec in map(reader.read_file, resources.bundled_specs().values()):
        inputs = ", ".join(each.name for each in spec.parameters if not each.keyword_only)
        table.add_row(spec.name, inputs, spec.doc.partition("\n")[0])
    console.print(table)


@app.command()
def check(specs: Specs = None) -> None:
    """List every mistake in specs, without compiling anything."""
    with _plain_errors():
        for spec in read_specs(specs or []):
            console.print(f"{spec.place.file}: ok")


@app.command()
def schema() -> None:
    """Print the JSON Schema of spec files, for editors."""
    typer.echo(json.dumps(SpecFile.model_json_schema(), indent=2))


@app.command()
def test(
    specs: Specs = None,
    device: Annotated[Literal["host", "gpu"] | None, typer.Option(show_default="all that work here")] = None,
    seed: Annotated[int, typer.Option(min=0, help="Another seed draws other inputs.")] = 0,
) -> None:
    """Compare ops with their examples, a float64 oracle and finite differences."""
    failed = False
    with _plain_errors():
        devices = choose_devices(device)
        for spec in read_specs(specs or []):
            try:
                summary = run_suite(spec, devices, seed, lambda trials: _track(trials, len(trials), "Testing"))
            except (Failure, OpgenError) as failure:
                console.print(f"FAILED {failure}\n", style="red")
                failed = True
                continue
            where = " and the ".join(summary.devices)
            console.print(
                f"ok {spec.name}: {summary.examples} example(s) and {summary.calls} generated calls on the {where}"
            )
            for name in sorted(summary.surrogates):
                console.print(f"   the written gradient of {name} was compared with its own formula, as it may differ")
    raise typer.Exit(failed)


@app.command()
def show(
    spec: Annotated[Path, typer.Argument(help="A spec file or a bundled op.")],
    settings: Settings = None,
    cuda: Annotated[bool, typer.Option(help="Print each kernel's own CUDA.")] = True,
    arch: Annotated[
        str | None, typer.Option(help="Count registers for this.", show_default="the GPU's, or sm_90")
    ] = None,
) -> None:
    """Show the kernels planned for a call, the derived gradient, the CUDA, registers and spills."""
    with _plain_errors():
        archs = building.architectures([arch] if arch else [])
        for found in read_specs([spec]):
            for part in showing.report(found, settings or [], archs[0] if archs else None, cuda):
                console.print(part)


@app.command()
def bench(
    spec: Annotated[Path, typer.Argument(help="A spec file or a bundled op.")],
    settings: Settings = None,
    device: Annotated[Literal["host", "gpu"] | None, typer.Option(show_default="the GPU if there is one")] = None,
) -> None:
    """Time an op forward and backward, and plot its rate beside that of a plain copy."""
    with _plain_errors():
        chosen = choose_devices(device)[-1]
        for found in read_specs([spec]):
            try:
                calls = benchmarking.calls_to_time(found, settings or [], chosen)
                tracked = _track(calls, len(calls), "Timing")
                timings = [each for call in tracked for each in benchmarking.timings(found, call, chosen)]
            except (Refused, MemoryError, *MISUSE) as error:
                raise OpgenError(str(error)) from None
            console.print(f"{showing.describe_call(found, calls[0])}, on the {chosen.name}")
            console.print("The rate counts every array once, and a table in full.\n")
            console.print(benchmarking.table(timings, benchmarking.memory_rate(chosen)), soft_wrap=False)


@app.command()
def doctor() -> None:
    """Say which runtimes work here, and what to install."""
    findings = list(diagnosis.examine())
    for finding in findings:
        console.print(f"{'ok     ' if finding.works else 'missing'} {finding.subject}: {finding.detail}")
    raise typer.Exit(not any(finding.works and finding.runs_ops for finding in findings))


@app.command()
def cache(clear: Annotated[bool, typer.Option("--clear", help="Delete the compiled kernels.")] = False) -> None:
    """Show or clear the cache of compiled kernels."""
    with _plain_errors():
        entries = kernel_cache.entries()
        size = sum(entry.stat().st_size for entry in entries)
        for entry in entries if clear else ():
            entry.unlink(missing_ok=True)
    console.print(f"{'Deleted ' * clear}{len(entries)} kernels, {size / 1e6:.1f} MB, in {kernel_cache.folder()}")

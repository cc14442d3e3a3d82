"""Finds the specs that a command was pointed at."""

from collections.abc import Sequence
from pathlib import Path

from opgen import resources
from opgen.errors import OpgenError, Problem, SpecError, did_you_mean
from opgen.spec import reader
from opgen.spec.model import Spec
from opgen.tools import samples


def spec_files(named: Sequence[Path]) -> list[Path]:
    """Files, folders and names of bundled ops. With nothing named: ./specs, or else all bundled ones."""
    bundled = resources.bundled_specs()
    files: list[Path] = []
    for path in named or [Path("specs") if Path("specs").is_dir() else resources.SPECS]:
        if path.is_dir():
            found = [each for each in sorted(path.iterdir()) if each.suffix.lower() in (".yaml", ".yml")]
            # Editors and archivers leave hidden companions such as ._op.yaml.
            found = [each for each in found if not each.name.startswith(".")]
            if not found:
                raise OpgenError(f"{path} holds no .yaml or .yml file")
            files += found
        elif path.exists() or str(path) in bundled:
            files.append(path if path.exists() else bundled[str(path)])
        else:
            own = Path("specs", f"{path.name}.yaml")
            hint = f"; did you mean `{own}`?" if own.is_file() else did_you_mean(str(path), bundled)
            raise OpgenError(f"{path} is no file, folder or bundled op{hint}")
    return list({file.resolve(): file for file in files}.values())


def read_specs(named: Sequence[Path]) -> list[Spec]:
    """The specs, once all of them are right; or else the problems of all of them."""
    specs: dict[str, Spec] = {}
    problems: list[Problem] = []
    for file in spec_files(named):
        try:
            spec = reader.read_file(file)
            samples.check_formulas(spec)
        except SpecError as error:
            problems += error.problems
            continue
        # Without case, since file systems may ignore it.
        if (first := specs.setdefault(spec.name.lower(), spec)) is not spec:
            problems.append(Problem(spec.place, f"the name `{spec.name}` is already used by {first.place.file}"))
    if problems:
        raise SpecError(problems)
    return list(specs.values())

"""`opgen new`: a working spec to start from."""

from pathlib import Path
from typing import Literal

from opgen.errors import OpgenError
from opgen.render.environment import environment
from opgen.spec import syntax

Kind = Literal["elementwise", "rows", "lookup", "bag", "scatter"]


def write(name: str, kind: Kind, folder: Path) -> Path:
    if fault := syntax.name_fault(name):
        raise OpgenError(fault)
    written = f'"{name}"' if name.lower() in ("null", "true", "false") else name
    text = environment().get_template(f"starters/{kind}.yaml.j2").render(name=written)
    path = folder / f"{name}.yaml"
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise OpgenError(f"{path} exists already; choose another name") from None
    return path

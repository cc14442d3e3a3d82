"""Rewrites the files in this repository that are made from the bundled specs."""

import inspect
from pathlib import Path

from opgen import api, resources
from opgen.render import shim
from opgen.spec import reader
from opgen.spec.model import Spec

ROOT = Path(__file__).resolve().parents[1]


def reference_entry(spec: Spec) -> str:
    arguments = inspect.signature(api.function_of(spec)).parameters.values()
    signature = inspect.Signature([each.replace(annotation=each.empty) for each in arguments])
    rows = [f"| `{each.name}` | `{each.written.replace('|', chr(92) + '|')}` |" for each in spec.parameters]
    rows += [f"| gives `{each.name}` | `{each.written}` |" for each in spec.outputs]
    used = {each.element for each in (*spec.arrays.values(), *(output.type for output in spec.outputs))}
    types = "; ".join(f"`{name}` is {', '.join(allowed)}" for name, allowed in spec.dtypes.items() if name in used)
    source = f"[specs/{spec.name}.yaml](../specs/{spec.name}.yaml)"
    parts = [
        f"## {spec.name}",
        f"`{spec.name}{signature}`",
        spec.doc,
        "\n".join(["| Name | Type |", "|---|---|", *rows]),
    ]
    return "\n\n".join([*parts, f"{types}{'. ' * bool(types)}The formula is in {source}."])


def generated_files() -> dict[Path, str]:
    specs = [reader.read_file(path) for path in resources.bundled_specs().values()]
    heading = "# Bundled ops\n\nAll are in `opgen.ops`. This page is generated from the specs by `make generated`."
    contents = ", ".join(f"[{spec.name}](#{spec.name})" for spec in specs)
    return {
        ROOT / "gen/opgen/ops/__init__.pyi": shim.stub(specs),
        ROOT / "docs/ops.md": "\n\n".join([heading, contents, *map(reference_entry, specs)]) + "\n",
    }


if __name__ == "__main__":
    for path, text in generated_files().items():
        path.write_text(text, encoding="utf-8")

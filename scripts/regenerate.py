"""Rewrites the files in this repository that are made from the bundled specs."""

from pathlib import Path

from opgen import resources
from opgen.render import shim
from opgen.spec import reader

ROOT = Path(__file__).resolve().parents[1]

specs = [reader.read_file(path) for path in resources.bundled_specs().values()]
(ROOT / "gen/opgen/ops/__init__.pyi").write_text(shim.stub(specs), encoding="utf-8")

"""Where the templates and the bundled specs are."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
# A wheel holds both folders inside the package; a checkout holds them at its root.
_ROOT = _PACKAGE if (_PACKAGE / "templates").is_dir() else _PACKAGE.parents[1]

TEMPLATES = _ROOT / "templates"
SPECS = _ROOT / "specs"


def bundled_specs() -> dict[str, Path]:
    return {path.stem: path for path in sorted(SPECS.glob("*.yaml"))}

"""The docs' examples run, and the generated pages are current."""

import re
import runpy
import shlex

import pytest
from typer.testing import CliRunner

from helpers import ROOT, run_python
from opgen.cli import app
from opgen.spec.formulas import CALLABLES
from opgen.testing import check_op

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_can_be_followed(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "specs").mkdir()
    code = ["import sys; sys.path.insert(0, 'build')"]
    for language, block in re.findall(r"```(\w*)\n(.*?)```", page.read_text(), re.DOTALL):
        if language == "yaml":
            named = re.match(r"# (\S+)\n", block)
            path = tmp_path / (named[1] if named else "unnamed.yaml")
            path.write_text(block)
            if not named:
                check_op(path, device="host")
        code += [block] * (language == "python")
        for command in re.findall(r"^opgen (.*)", block, re.MULTILINE) if language == "sh" else ():
            # Compiling every variant with NVRTC has tests of its own.
            arguments = shlex.split(command, comments=True) + ["--no-check"] * command.startswith("build")
            result = CliRunner().invoke(app, arguments, catch_exceptions=False)
            assert result.exit_code == 0, result.output
    run_python("\n".join(code), cwd=tmp_path)
    for target in re.findall(r"\]\(([^)#]+)", page.read_text()):
        assert (page.parent / target).exists()


def test_generated_files_are_current():
    for path, text in runpy.run_path(str(ROOT / "scripts/regenerate.py"))["generated_files"]().items():
        assert path.read_text() == text, "run `make generated`"


def test_the_reference_names_every_function():
    words = set(re.findall(r"\w+", (ROOT / "docs/specs.md").read_text()))
    assert set(CALLABLES) <= words

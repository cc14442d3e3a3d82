import numpy as np
import pytest
from typer.testing import CliRunner

from helpers import ROOT, normal, run_python
from opgen import ops, resources
from opgen.cli import app
from opgen.op import op_of
from opgen.runtime.host import host_runtime
from opgen.tools.specs import read_specs

SPEC = """
    name: doubled
    dtypes: [float32]
    inputs: {x: T}
    outputs: {y: T}
    compute: y = 2 * x
"""


def build(*arguments, succeeds=True):
    result = CliRunner().invoke(app, ["build", "--no-check", *map(str, arguments)], catch_exceptions=False)
    assert (result.exit_code == 0) == succeeds, result.output
    return result.output


def snapshot(folder):
    return {
        path: (path.read_bytes(), path.stat().st_mtime_ns)
        for path in folder.rglob("*.*")
        if path.is_file() and path.name[0] != "."
    }


def test_a_built_package_imports_and_runs(tmp_path, spec_file, monkeypatch):
    spec_file(SPEC, "specs/any name.yml")
    monkeypatch.chdir(tmp_path)
    assert "from ops import doubled" in build()
    code = """
        import numpy as np, opgen
        from ops import doubled
        y, pullback = opgen.vjp(doubled, np.float32([1, 2]))
        print(y, pullback(y))
    """
    assert "[2. 4.] {'x': array([4., 8.]" in run_python(code, cwd=tmp_path / "build")


def test_the_import_hint_holds_for_the_current_folder(tmp_path, spec_file, monkeypatch):
    monkeypatch.chdir(spec_file(SPEC, "here/op.yaml").parent)
    output = build("op.yaml", "-o", ".")
    assert f"PYTHONPATH={tmp_path.resolve()})" in output and "from here import doubled" in output


def test_built_files_are_what_a_plain_call_compiles(tmp_path):
    build("embedding_bag", "-o", tmp_path / "ops")
    folder = tmp_path / "ops/kernels/embedding_bag/float32_mean_base1"
    op = op_of(ops.embedding_bag)
    values = op.bind(normal((9, 32)), np.ones(50, np.int64), np.array([1, 4, 9]), mode="mean", index_base=1)
    y, saved = op.forward(values)
    op.call(*values)
    op.backward(saved, y)
    compiled = {kernel.source.text for kernel in op.plain.run(values)[1].loaded.program.kernels}
    assert compiled == {path.read_text() for path in folder.glob("forward_*")}
    backward = {path.read_text() for path in folder.glob("backward_*")}
    assert backward
    assert backward <= {source.text for source in host_runtime().modules}


def test_a_specs_text_stays_text(tmp_path, spec_file):
    doc = '""" + __import__("os").abort() + """ */ {{ 7 * 7 }} [bold] \\N{x} \\'
    mode = '../a"\\n*/'
    path = spec_file(SPEC + f"    doc: '{doc}'\n    mode: ['{mode}']\n")
    build(path, "-o", tmp_path / "ops")
    output = run_python(
        "from ops import doubled; print(doubled.__doc__, *doubled.__kwdefaults__.values())", cwd=tmp_path
    )
    assert doc in output
    assert f"{mode} None" in output
    assert [folder.name for folder in (tmp_path / "ops/kernels/doubled").iterdir()] == ["float32_mode0"]


def test_building_again_changes_nothing(tmp_path, spec_file):
    path = spec_file(SPEC)
    build(path, "-o", tmp_path / "ops")
    before = snapshot(tmp_path / "ops")
    build(path, "-o", tmp_path / "ops")
    assert snapshot(tmp_path / "ops") == before


@pytest.mark.parametrize("built_before", [False, True])
def test_a_users_file_is_never_overwritten(tmp_path, spec_file, built_before):
    folder = tmp_path / "ops"
    folder.mkdir()
    if built_before:
        build(spec_file(SPEC), "-o", folder)
    with (folder / "doubled.py").open("a") as file:
        file.write("mine = 1\n")
    before = snapshot(folder)
    assert "doubled.py was not written by opgen" in build(
        spec_file(SPEC.replace("2 *", "3 *")), "-o", folder, succeeds=False
    )
    assert snapshot(folder) == before


def test_only_opgens_own_stale_files_are_removed(tmp_path, spec_file):
    folder = tmp_path / "ops"
    build(spec_file(SPEC), "-o", folder)
    (folder / "copy.py").write_text((folder / "doubled.py").read_text())
    build(spec_file(SPEC.replace("doubled", "twice")), "-o", folder)
    assert sorted(path.name for path in folder.glob("*.py")) == ["__init__.py", "copy.py", "twice.py"]
    assert [path.name for path in (folder / "kernels").iterdir()] == ["twice"]


def test_a_bad_spec_leaves_the_previous_output_whole(tmp_path, spec_file):
    build(spec_file(SPEC), "-o", tmp_path / "ops")
    before = snapshot(tmp_path / "ops")
    output = build(spec_file(SPEC.replace("2 * x", "2 * z")), "-o", tmp_path / "ops", succeeds=False)
    assert "op.yaml:5:18: unknown name `z`" in output
    assert snapshot(tmp_path / "ops") == before


def test_other_mistakes_get_a_message(tmp_path, spec_file):
    assert "no file, folder or bundled op" in build(tmp_path / "missing.yaml", succeeds=False)
    assert "cannot be 'my-ops'" in build(spec_file(SPEC), "-o", tmp_path / "my-ops", succeeds=False)
    assert "already used" in build(spec_file(SPEC), spec_file(SPEC, "twin.yaml"), succeeds=False)


def test_without_any_compiler_build_works_and_a_call_says_what_to_install(tmp_path, spec_file):
    code = f"""
        import sys
        sys.modules["cupy"] = None
        import numpy as np, opgen
        from opgen.cli import app
        app(["build", {str(spec_file(SPEC))!r}, "-o", "ops"], standalone_mode=False)
        from ops import doubled
        try:
            doubled(np.float32([1]))
        except opgen.SetupError as error:
            print(error)
    """
    output = run_python(code, cwd=tmp_path, PATH="", CXX="")
    assert "NVRTC is not installed" in output
    assert "Install g++" in output


def test_no_bundled_op_is_special_to_the_generator():
    names = [
        spec.name
        for spec in read_specs(
            [resources.SPECS / f"{name}.yaml" for name in ("eltwise", "hard_sigmoid", "embedding_bag")]
        )
    ]
    files = [*(ROOT / "templates").rglob("*.*"), *(ROOT / "gen/opgen").rglob("*.py")]
    generator = [path for path in files if "torch" not in path.parts]
    assert not [(path.name, name) for path in generator for name in names if name in path.read_text()]


def test_a_package_from_the_first_release_still_works():
    code = """
        import numpy as np, opgen
        from built_by_format_1 import weighted_bag

        y, pullback = opgen.vjp(weighted_bag, np.eye(2), np.array([1, 1, 0]), np.array([0, 2]), mode="mean")
        print(y.tolist(), pullback(y)["weight"].tolist())
    """
    assert run_python(code, cwd=ROOT / "tests/fixtures") == "[[0.0, 1.0], [1.0, 0.0]] [[1.0, 0.0], [0.0, 1.0]]\n"

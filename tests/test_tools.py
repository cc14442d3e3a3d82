"""The commands for writing, testing and inspecting specs."""

import json
import re
import shutil
import typing

import pytest
from ruamel.yaml import YAML
from typer.testing import CliRunner

from helpers import ROOT, run_python
from opgen import resources
from opgen.cli import app
from opgen.testing import Failure, check_op
from opgen.tools import starters

SQUARE = """
name: square
dtypes: [float32]
inputs:
  x: T
outputs:
  y: T
compute: |
  y = x * x
"""


def opgen(*arguments, succeeds=True):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert (result.exit_code == 0) == succeeds, result.output
    return result.output


@pytest.mark.parametrize("kind", typing.get_args(starters.Kind))
def test_a_new_spec_works(tmp_path, kind):
    opgen("new", "mine", "--kind", kind, "-o", tmp_path)
    path = tmp_path / "mine.yaml"
    path.write_text(path.read_text() + "dtypes: [float32]\n")
    assert "ok mine: 1 example" in opgen("test", path, "--device", "host")


def test_new_never_overwrites_and_checks_the_name(tmp_path):
    (tmp_path / "mine.yaml").write_text("precious")
    assert "exists already" in opgen("new", "mine", "-o", tmp_path, succeeds=False)
    assert (tmp_path / "mine.yaml").read_text() == "precious"
    assert "is not a name" in opgen("new", "../x", "-o", tmp_path, succeeds=False)


def test_list_shows_every_bundled_op():
    output = opgen("list")
    assert all(name in output for name in resources.bundled_specs())


def test_check_shows_the_line_and_a_hint(spec_file):
    path = spec_file(SQUARE.replace("x * x", "x * sigmod(x)"))
    expected = (
        f"{path}:8:11: unknown function `sigmod`; did you mean `sigmoid`?\n      y = x * sigmod(x)\n{' ' * 14}^\n"
    )
    assert opgen("check", path, succeeds=False) == expected


def test_the_schema_accepts_the_bundled_specs_and_refuses_a_misspelt_key():
    jsonschema = pytest.importorskip("jsonschema")
    validator = jsonschema.Draft202012Validator(json.loads(opgen("schema")))
    for path in resources.bundled_specs().values():
        validator.validate(YAML(typ="safe").load(path))
    assert not validator.is_valid(YAML(typ="safe").load(SQUARE.replace("dtypes", "dtype")))


def test_a_wrong_gradient_fails_with_a_small_call_that_repeats_it(spec_file):
    output = opgen("test", spec_file(SQUARE + "gradients:\n  x: x * dy\n"), succeeds=False)
    assert "finite differences give" in output
    script = output[output.index("    import numpy") :]
    assert len(script) < 700
    assert run_python(script + "\n    print(gradients['x'].size)").strip() in "1234"


@pytest.mark.parametrize(
    "ending",
    [
        "  y = round(x)\ngradients:\n  x: dy",
        "gradients:\n  x: clip(grad(x), -1, 1)",
        "gradients:\n  x: dy\ntests:\n  surrogate_gradients: [x]",
    ],
    ids=["straight-through", "from-derived", "declared"],
)
def test_a_gradient_that_is_meant_to_differ_passes(spec_file, ending):
    assert check_op(spec_file(SQUARE + ending), device="host").surrogates == {"x"}


def test_stopped_values_are_held_fixed(spec_file):
    assert check_op(spec_file(SQUARE + "  y = x + stop_gradient(y - x)"), device="host").calls


def test_a_wrong_example_fails_at_its_line(spec_file):
    with pytest.raises(Failure, match=r"op.yaml:10:\d+: .* y\[1\] is 9.0, but should be 9.01"):
        check_op(spec_file(SQUARE + "examples:\n  - {inputs: {x: [2, 3]}, outputs: {y: [4, 9.01]}}"))


@pytest.mark.parametrize(
    ("template", "old", "new", "op"),
    [
        ("map.cu.j2", "if (blockIdx.x == 0 &&", "if (blockIdx.x == 1 &&", "gelu"),
        ("shared/row_lanes.cuh.j2", "SIDE * SHARERS)", "SIDE * SHARERS / 2)", "rms_norm"),
        ("shared/tile.cuh.j2", "collect(current, group + 1);", "", "index_add"),
        ("shared/types.cuh", "0xfff + (bits >> 13 & 1)) >> 13", "0x3fff) >> 13", "silu"),
        ("map.cu.j2", "constexpr int THREADS", "constexpr THREADS", "relu"),
    ],
)
def test_a_broken_template_fails(tmp_path, template, old, new, op):
    for folder in ("gen", "templates", "specs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    path = tmp_path / "templates" / template
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    code = f"from opgen.cli import app; print(app(['test', {op!r}, '--device', 'host'], standalone_mode=False))"
    assert f"FAILED {op}" in run_python(code, cwd=tmp_path / "gen").replace("this example of ", "FAILED ")


def test_show_prints_the_plan_the_gradient_and_the_cuda():
    output = opgen("show", "embedding", "T=float16", "D=64", "bias")
    assert "weight=float16[" in output
    assert "map: reads indices, weight, bias; writes y" in output
    assert "dweight = scatter_reduce(dy, indices, V, 'sum')" in output
    assert "dbias = sum(dy, axis=0)" in output
    assert "registers, 0 bytes spilled" in output
    assert "struct Kernel {" in output


def test_show_says_who_reads_the_scratch_memory_that_a_step_writes():
    output = opgen("show", "rms_norm", "T=float32", "x=1025,8201", "weight")
    assert "writes work#0" in output
    assert re.search("segments: reads [^;]*work#0", output)


@pytest.mark.parametrize("setting", ["Q=1", "T=int8", "D=wide", "weight=5"])
def test_show_explains_a_bad_setting(setting):
    assert setting.partition("=")[0] in opgen("show", "embedding", setting, succeeds=False)


def test_doctor_tries_the_runtimes():
    assert "ok      Host" in opgen("doctor")


def test_cache_clears_only_kernels(tmp_path, monkeypatch):
    monkeypatch.setenv("OPGEN_CACHE_DIR", str(tmp_path))
    for name in ("0" * 64 + ".kernel", "notes.kernel"):
        (tmp_path / name).write_bytes(b"x")
    assert opgen("cache").startswith("1 kernels")
    opgen("cache", "--clear")
    assert [path.name for path in tmp_path.iterdir()] == ["notes.kernel"]


def test_bench_times_both_directions_beside_a_copy():
    result = CliRunner().invoke(app, ["bench", "embedding_bag", "D=16", "--device", "host"], env={"COLUMNS": "200"})
    assert result.exit_code == 0, result.output
    assert result.output.count("forward") == result.output.count("backward") == 3
    assert "a plain copy" in result.output and "█" in result.output


def test_bench_says_how_to_keep_a_computed_index_in_range(spec_file):
    text = "name: f\ninputs:\n  t: T[V]\n  at: T[N]\noutputs: {y: T}\ncompute: y = t[floor(at).astype(int64)]\n"
    assert "`tests: values:`" in opgen("bench", spec_file(text), "at=50", "--device", "host", succeeds=False)
    assert "backward" in opgen("bench", spec_file(text + "tests: {values: {at: [0, 1]}}"), "at=50", "--device", "host")


def test_the_gradient_that_is_shown_uses_each_of_its_lines():
    output = opgen("show", "softmax_bag", "--no-cuda").partition("Gradient, without")[2]
    names = re.findall(r"\bt\d+\b", output)
    assert names and all(names.count(name) > 1 for name in names)

"""Every bundled and example spec passes `opgen test`, and the planner fuses what it should."""

import numpy as np
import pytest

import opgen
from helpers import ROOT, normal
from opgen import ops, resources
from opgen.graph.assumptions import assuming, peek
from opgen.op import op_of
from opgen.plan.kernels import Kernel
from opgen.plan.memory import on_device
from opgen.program import generate
from opgen.tasks import Forward
from opgen.testing import check_op
from opgen.tools.show import arguments_for

SPECS = [*resources.bundled_specs().values(), *sorted((ROOT / "examples/specs").glob("*.yaml"))]


@pytest.mark.parametrize("path", SPECS, ids=lambda path: path.stem)
def test_a_spec_passes_its_generated_tests(on, path):
    summary = check_op(path, device=on.name)
    assert summary.examples >= 1
    assert summary.calls >= 7


def forward(name, settings):
    spec = op_of(getattr(ops, name)).spec
    return generate(spec, Forward(), arguments_for(spec, settings.split()))


def passes_over(program, buffer):
    """How many times the kernels' loops load from `buffer`."""
    readers = [
        kernel
        for kernel in program.kernels
        if isinstance(kernel.step.work, Kernel)
        and any(
            each.op in ("load", "pack") and each.attr.name == buffer for each in on_device(kernel.step.work.formulas())
        )
    ]
    return sum(
        kernel.source.text.count(f"({buffer} + ") + kernel.source.text.count(f" {buffer}[") for kernel in readers
    )


@pytest.mark.parametrize("width", [3, 64, 1000, 8192])
@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp", "layer_norm", "rms_norm", "add_rms_norm"])
def test_rows_that_fit_on_chip_are_read_once(name, width):
    program = forward(name, f"T=float16 x=500,{width}")
    assert len(program.kernels) == 1
    assert passes_over(program, "x") == 1


def test_pooling_reads_scores_and_rows_once():
    program = forward("softmax_bag", "N=100000")
    assert (passes_over(program, "scores"), passes_over(program, "weight")) == (1, 1)


def test_the_maximum_and_sum_of_a_long_row_share_a_pass():
    assert passes_over(forward("logsumexp", "x=500,128256"), "x") == 1


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("embedding_layer_norm", "D=256 P=1000 tokens=100,1000 positions=None"),
        ("message_passing", "D=256 E=100000 edge_weights mode=mean"),
        ("softmax_bag", "D=256 N=100000"),
        ("quantized_bag", "D=256 N=100000"),
    ],
)
def test_fusions_write_no_row_per_entry(name, settings):
    program = forward(name, settings)
    with assuming(program.assumptions):
        assert sum(map(peek, program.plan.scratch.values())) < 100000 * 256 * 4 / 20


@pytest.mark.parametrize("op", [ops.softmax, ops.log_softmax])
@pytest.mark.parametrize(("dtype", "kept"), [("float32", "y"), ("float64", "y"), ("float16", "x"), ("bfloat16", "x")])
def test_a_softmax_keeps_its_result_unless_that_is_rounded(op, dtype, kept):
    saved = opgen.forward(op, normal((3, 20), dtype))[1]
    assert [name for name in "xy" if isinstance(saved.get(name), np.ndarray)] == [kept]

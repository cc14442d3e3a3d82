"""How a row kernel spends its threads and registers."""

import numpy as np
import pytest

from helpers import assert_close, fresh, integers, last_steps, normal, wide
from opgen import ops
from opgen.graph.arguments import Layout
from opgen.op import op_of
from opgen.plan.patterns import rows
from opgen.program import generate
from opgen.tasks import Forward


def softmax(x):
    powers = np.exp(wide(x))
    return powers / powers.sum(-1, keepdims=True)


@pytest.mark.parametrize(("width", "dtype"), [(2, "float16"), (3, "float16"), (2, "float32")])
@pytest.mark.parametrize("count", [1, 256, 257, 1024, 3001])
def test_a_thread_takes_several_tiny_rows(on, monkeypatch, width, dtype, count):
    monkeypatch.setattr(rows, "RESIDENT_THREADS", 256)
    op, x, dy = fresh("softmax"), normal((count, width), dtype), normal((count, width), dtype, 1)
    y, pull_back = on.vjp(op, x)
    shares = softmax(x)
    assert_close(y, shares)
    assert_close(pull_back(dy)["x"], shares * (dy - (shares * dy).sum(1, keepdims=True)), np.abs(dy).sum(1)[:, None])
    assert "row_step" in last_steps(op)[0].sizes


def test_a_bad_index_is_found_in_a_threads_last_tiny_row(on, monkeypatch):
    monkeypatch.setattr(rows, "RESIDENT_THREADS", 256)
    op, x, labels = fresh("cross_entropy"), normal((3001, 2)), integers(2, 3001)
    losses = -np.log(softmax(x))[np.arange(3001), labels]
    assert_close(on(op, x, labels, reduction="none"), losses, 1 + np.abs(x).sum(1))
    labels[-1] = 2
    with pytest.raises(IndexError):
        on(op, x, labels, reduction="none")


@pytest.mark.parametrize(("width", "dtype"), [(64, "float16"), (1000, "float32"), (8, "float64"), (101, "float64")])
def test_a_row_in_registers_has_one_exponential_for_each_element(width, dtype):
    (kernel,) = generate(op_of(ops.softmax).spec, Forward(), {"x": Layout(dtype, (500, width)), "axis": -1}).kernels
    assert kernel.source.text.partition("struct Kernel {")[2].count("exp(") == 1


@pytest.mark.parametrize(("width", "dtype"), [(100, "float32"), (101, "float64"), (1036, "float64")])
def test_a_kept_value_may_choose_what_a_later_phase_reads(on, define, width, dtype):
    op = define("""
        name: graded
        inputs: {x: "T[N, D]", table: "T[K]"}
        outputs: {y: T}
        compute: |
          grown = exp2(x)
          y = table[astype(grown, int64) - 1] / sum(grown, 1, keepdims=True)
    """)
    x, table = integers(4, (37, width)).astype(dtype), normal(8, dtype)
    assert_close(on(op, x, table), table[2 ** x.astype(int) - 1] / (2 ** wide(x)).sum(1, keepdims=True))
    assert [step.template for step in last_steps(op)][-1] == "rows"

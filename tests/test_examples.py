import re

import pytest

from helpers import ROOT, run_python


def output_of(script):
    code = f"import runpy; runpy.run_path({script!r}, run_name='__main__')"
    return run_python(code, cwd=ROOT / "examples", CUDA_VISIBLE_DEVICES="")


@pytest.mark.parametrize("script", ["recommender.py", "graph_network.py"])
def test_a_model_learns_and_reaches_pytorchs_loss(script):
    lines = re.findall(r"^ +\d+((?: +[\d.]+)+)$", output_of(script), re.MULTILINE)
    first, *_, (expected, *last) = ([float(each) for each in line.split()] for line in lines)
    assert last and all(end < 0.8 * start for start, end in zip(first[1:], last, strict=True))
    assert last == pytest.approx([expected] * len(last), rel=1e-3)


def test_the_loop_without_pytorch_learns():
    losses = [float(each) for each in re.findall(r"loss ([\d.]+)", output_of("cupy_training.py"))]
    assert losses[-1] < losses[0] / 4

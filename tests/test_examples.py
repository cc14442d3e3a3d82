import re

import pytest

from helpers import ROOT, run_python


def output_of(script):
    code = f"import runpy; runpy.run_path({script!r}, run_name='__main__')"
    return run_python(code, cwd=ROOT / "examples", CUDA_VISIBLE_DEVICES="")


@pytest.mark.parametrize("script", ["recommender.py", "graph_network.py"])
def test_a_model_learns_and_reaches_pytorchs_loss(script):
    rows = [
        (float(a), float(b)) for a, b in re.findall(r"^ +\d+ +([\d.]+) +([\d.]+)$", output_of(script), re.MULTILINE)
    ]
    assert rows[-1][1] < 0.8 * rows[0][1]
    assert rows[-1][1] == pytest.approx(rows[-1][0], rel=1e-3)


def test_the_loop_without_pytorch_learns():
    losses = [float(each) for each in re.findall(r"loss ([\d.]+)", output_of("cupy_training.py"))]
    assert losses[-1] < losses[0] / 4

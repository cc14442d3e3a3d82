import subprocess
import sys
import zipfile

from helpers import ROOT, run_python


def test_a_wheel_works_away_from_the_checkout(tmp_path):
    command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", str(tmp_path)]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    code = """
        import numpy as np, opgen
        from opgen.cli import app
        from opgen.ops import hard_sigmoid
        app(["build", "hard_sigmoid", "--no-check"], standalone_mode=False)
        print(opgen.resources.TEMPLATES, hard_sigmoid(np.zeros(1)))
    """
    assert f"{tmp_path}/site/opgen/templates [0.5]" in run_python(code, cwd=tmp_path / "site")
    assert (tmp_path / "site/build/ops/hard_sigmoid.py").exists()

"""The benchmarks still run and check their results. Their times are not judged here."""

import json
import subprocess
import sys

from helpers import ROOT


def test_a_part_of_the_sweeps_gives_json_a_table_and_a_chart(tmp_path):
    options = ["--only", "bag mean|layer_norm", "--largest", "2000", "--seconds", "0.0001", "--workers", "2"]
    command = [sys.executable, ROOT / "bench/run.py", "lookup-sweep", "dense-sweep", *options, "--out", tmp_path]
    subprocess.run(command, check=True)
    first = json.loads((tmp_path / "results.json").read_text())["results"]
    assert len(first) == 16 and "layer_norm" in (tmp_path / "results.md").read_text()
    assert (tmp_path / "speed.png").stat().st_size > 1000
    subprocess.run([*command, "--peers", tmp_path / "results.json"], check=True)
    second = json.loads((tmp_path / "results.json").read_text())["results"]
    assert [each["peers"] for each in second] == [each["peers"] for each in first]

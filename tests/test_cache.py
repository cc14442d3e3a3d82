import shutil
import stat

from helpers import ROOT, output_of, run_python, start_python
from opgen.runtime import cache

# Prints how many kernels it compiled.
COUNTING = """
    import subprocess, numpy as np
    from opgen.ops import hard_sigmoid
    compiles, run = [], subprocess.run
    subprocess.run = lambda command, **options: compiles.append(command) or run(command, **options)
    for length in range(1, {longest} + 1):
        assert (hard_sigmoid(np.zeros(length, np.float32)) == 0.5).all()
    print(len(compiles))
"""


def compiles(cache, longest=1, **options):
    return int(run_python(COUNTING.format(longest=longest), OPGEN_CACHE_DIR=cache, **options))


def test_every_length_shares_a_few_kernels_and_a_second_process_compiles_none(tmp_path):
    assert 1 <= compiles(tmp_path / "cache", 2000) <= 3
    assert compiles(tmp_path / "cache", 2000) == 0
    assert stat.S_IMODE((tmp_path / "cache").stat().st_mode) == 0o700


def test_processes_may_share_an_empty_cache(tmp_path):
    processes = [start_python(COUNTING.format(longest=1), OPGEN_CACHE_DIR=tmp_path) for _ in range(8)]
    assert sum(int(output_of(process)) for process in processes) >= 1
    assert len(list(tmp_path.iterdir())) == 1


def test_a_truncated_entry_is_compiled_again(tmp_path):
    compiles(tmp_path)
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-100])
    assert compiles(tmp_path) == 1
    assert compiles(tmp_path) == 0


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path):
    # A file in the way stops even the superuser, which a read-only folder would not.
    (tmp_path / "file").touch()
    assert compiles(tmp_path / "file/cache") == 1


def test_an_edited_template_is_compiled_again(tmp_path):
    for folder in ("gen", "templates", "specs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    options = {"cache": tmp_path / "cache", "cwd": tmp_path / "gen"}
    assert compiles(**options) == 1
    with (tmp_path / "templates/shared/types.cuh").open("a") as file:
        file.write("// edited\n")
    assert compiles(**options) == 1


def test_the_cache_is_private_to_its_user(tmp_path):
    run_python(
        "import os, numpy, opgen.ops; os.umask(0); opgen.ops.relu(numpy.ones(2))", OPGEN_CACHE_DIR=tmp_path / "new"
    )
    paths = [tmp_path / "new", *(tmp_path / "new").iterdir()]
    assert len(paths) > 1 and not any(path.stat().st_mode & 0o077 for path in paths)


def test_an_entry_that_others_could_have_written_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setenv("OPGEN_CACHE_DIR", str(tmp_path))
    assert cache.cached("kernel", lambda: b"first") == cache.cached("kernel", lambda: b"second") == b"first"
    cache.entries()[0].chmod(0o666)
    assert cache.cached("kernel", lambda: b"second") == b"second"

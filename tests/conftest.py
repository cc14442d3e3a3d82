import functools
import os
import tempfile
import textwrap

import pytest

import opgen
from helpers import Gpu, Host


def pytest_configure(config):
    # A folder of the suite's own, shared by its workers, so that every run compiles for real.
    if "OPGEN_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="opgen-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["OPGEN_CACHE_DIR"] = folder.name


@functools.cache
def has_gpu():
    try:
        import cupy

        return cupy.cuda.runtime.getDeviceCount() > 0
    except (ImportError, RuntimeError):
        return False


@pytest.fixture
def gpu():
    if not has_gpu():
        pytest.skip("no GPU")
    return Gpu()


@pytest.fixture(params=["host", "gpu"] if has_gpu() else ["host"])
def on(request):
    """Each runtime that this machine has."""
    return Host() if request.param == "host" else Gpu()


@pytest.fixture
def spec_file(tmp_path):
    def write(text, name="op.yaml"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
        return path

    return write


@pytest.fixture
def define(spec_file):
    """Loads an op from YAML text."""
    return lambda text: opgen.load(spec_file(text))


@pytest.fixture(params=["cpu", "cuda"] if has_gpu() else ["cpu"])
def device(request):
    """Each of PyTorch's devices that this machine has."""
    return request.param

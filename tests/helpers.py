import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

import opgen
from opgen import dtypes, oracle, resources
from opgen.op import op_of
from opgen.testing import devices

ROOT = Path(__file__).resolve().parents[1]
FLOATS = dtypes.FLOATS


class Calls:
    """Runs ops on NumPy arguments on one device, and gives NumPy results."""

    def __call__(self, op, *args, **kwargs):
        return self.get(op(*self.put(args), **self.put(kwargs)))

    def vjp(self, op, *args, **kwargs):
        y, pullback = opgen.vjp(op, *self.put(args), **self.put(kwargs))
        return self.get(y), lambda dy, **more: self.get(pullback(self.put(dy), **self.put(more)))

    def gradients(self, op, *args, **kwargs):
        """The output, and the gradients for a `dy` of ones."""
        y, pullback = self.vjp(op, *args, **kwargs)
        return y, pullback(np.ones_like(y))


class Host(devices.Host, Calls):
    pass


class Gpu(devices.Gpu, Calls):
    pass


def fresh(name):
    """A bundled op that has not been called yet."""
    return opgen.load(resources.SPECS / f"{name}.yaml")


def last_steps(op):
    """The plan of the op's one backward call, or else of its one forward call."""
    routines = [routine for routine, _ in op_of(op).backward.requests.values()] or [op_of(op).plain]
    (prepared,) = routines[0].prepared.values()
    return [kernel.step for kernel in prepared.loaded.program.kernels]


def normal(shape, dtype="float32", seed=0):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape)).astype(dtypes.NUMPY[dtype])


def integers(high, shape, seed=0):
    return np.random.default_rng(seed).integers(high, size=shape)


def f32(values):
    return np.array(values, np.float32)


def wide(array):
    return np.asarray(array).astype(np.float64)


def assert_close(actual, expected, magnitude=None):
    """The suite's one bound: an ulp of the result, and a few of the sum of the terms' magnitudes."""
    expected = wide(expected)
    assert actual.shape == expected.shape
    working = "float64" if actual.dtype == np.float64 else "float32"
    magnitude = np.abs(expected) if magnitude is None else magnitude
    bound = oracle.ulp(expected, actual.dtype.name) + oracle.SUM_ULPS * oracle.ulp(magnitude, working)
    with np.errstate(invalid="ignore"):
        right = (np.abs(wide(actual) - expected) <= bound) & np.isfinite(expected)
    right |= (wide(actual) == expected) | (np.isnan(wide(actual)) & np.isnan(expected))
    assert right.all(), f"at {np.argwhere(~right)[0]}: {wide(actual)[~right][0]} is not {expected[~right][0]}"


def assert_equal(actual, expected):
    np.testing.assert_array_equal(wide(actual), wide(expected), strict=True)


def finite_differences(function, x, dy, step=1e-6):
    gradient = np.zeros_like(x)
    for at in np.ndindex(x.shape):
        above, below = x.copy(), x.copy()
        above[at] += step
        below[at] -= step
        gradient[at] = ((function(above) - function(below)) * dy).sum() / (2 * step)
    return gradient


def start_python(code, *, cwd=None, under=(), **environment):
    path = os.pathsep.join([str(ROOT / "gen"), str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": path} | {name: str(value) for name, value in environment.items()}
    command = [*under, sys.executable, "-c", textwrap.dedent(code)]
    return subprocess.Popen(
        command, cwd=cwd, env=environment, encoding="utf-8", stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )


def output_of(process):
    output = process.communicate(timeout=500)[0]
    assert process.returncode == 0, output
    return output


def run_python(code, **options):
    return output_of(start_python(code, **options))

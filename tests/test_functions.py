"""Every row of the function table: its CUDA, its NumPy function and its derivative."""

import itertools

import mpmath
import numpy as np
import pytest

from opgen import api, dtypes, ops, oracle
from opgen.functions import FUNCTIONS
from opgen.spec import reader
from opgen.testing import compare
from opgen.testing.calls import Call

PUBLIC = {name: row for name, row in FUNCTIONS.items() if not name.startswith("_") and name != "where"}


def call_of(names, dtype, columns):
    """One op with an output for each function."""
    kinds = {name: "bool" if FUNCTIONS[name].typing in ("compare", "test") else "T" for name in names}
    lines = ["name: table", f"dtypes: [{dtype}]", "inputs: {a: T, b: T, c: T}", "outputs:"]
    lines += [f"  y_{name}: {kind}" for name, kind in kinds.items()] + ["compute: |"]
    lines += [f"  y_{name} = {name}({', '.join('abc'[: FUNCTIONS[name].arity])})" for name in names]
    values = {name: np.array(column, dtype) for name, column in zip("abc", columns, strict=True)}
    return Call(reader.read_text("\n".join(lines), "table.yaml"), values)


def outcome_of(call, on):
    outcome = compare.run(api.function_of(call.spec), call, on, compare.random_seeds(np.random.default_rng(0)))
    compare.against_oracle(call, outcome)
    return outcome


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_floats_including_special_values(on, dtype):
    numbers = [0.0, -0.0, 1, -1, 0.5, 2.5, -3.25, 1e-30, 100, -100, np.inf, -np.inf, np.nan]
    names = [name for name, row in PUBLIC.items() if row.typing != "bits"]
    assert outcome_of(
        call_of(names, dtype, zip(*itertools.product(numbers, numbers, [1, -2]), strict=True)), on
    ).outputs


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64", "uint64"])
def test_integers_including_the_extremes(on, dtype):
    limits = np.iinfo(dtype)
    numbers = sorted({0, 1, 2, 7, 64, limits.max, limits.min, *(n for n in (-1, -7) if limits.min)})
    names = [name for name, row in PUBLIC.items() if row.typing in ("number", "bits", "compare") and name != "power"]
    assert outcome_of(call_of(names, dtype, zip(*itertools.product(numbers, numbers, [3]), strict=True)), on).outputs


def test_integer_powers(on, define):
    op = define(
        "{name: f, inputs: {n: int64, k: int}, outputs: {a: int64, b: float32}, compute: 'a, b = 3 ** n, 2 ** k'}"
    )
    a, b = on(op, np.array([0, 5, 41]), -2)
    assert (a.tolist(), b.tolist()) == ((3 ** np.array([0, 5, 41])).tolist(), 0.25)
    with pytest.raises(ValueError, match=r"n\[1\] gives the exponent -1"):
        on(op, np.array([0, -1]), 2)


@pytest.mark.parametrize("name", [name for name, row in PUBLIC.items() if any(row.partials)])
def test_a_derivative_matches_finite_differences(name):
    rng = np.random.default_rng(1)
    call = call_of([name], "float64", rng.uniform(0.1, 0.9, (3, 8)))
    outcome = compare.Outcome({}, {f"y_{name}": rng.standard_normal(8)}, dict.fromkeys("abc"))
    assert not list(compare.against_differences(call, outcome, rng))


@pytest.mark.parametrize("dtype", dtypes.HALVES)
def test_erfc_of_every_half_is_rounded_from_within_nine_float32_ulps(on, dtype):
    numbers = np.arange(2**16, dtype="uint16").view(dtypes.NUMPY[dtype])
    numbers = numbers[np.arange(2**16) % 2**15 <= np.array(np.inf, numbers.dtype).view("uint16")]
    found = outcome_of(call_of(["erfc"], dtype, [numbers] * 3), on).outputs["y_erfc"]
    exact = FUNCTIONS["erfc"].numpy(numbers.astype("float64"))
    ends = [dtypes.convert(exact + ulps * oracle.ulp(exact, "float32"), dtype) for ulps in (-9, 9)]
    assert ((found == ends[0]) | (found == ends[1])).all()


def test_softplus_in_float64_is_within_three_ulps(on):
    x = np.concatenate([np.linspace(-5, 5, 100001), np.linspace(-745, 20, 10001)])
    exact = np.logaddexp(0, x.astype(np.longdouble))
    assert (np.abs(on(ops.softplus, x) - exact) <= 3 * np.spacing(exact.astype(float))).all()


def test_erfc_in_float64_is_within_five_ulps(on):
    x = np.concatenate([np.linspace(-6, 6, 4001), np.linspace(6, 28, 2001), np.geomspace(1e-20, 1, 200), [1e200]])
    found = outcome_of(call_of(["erfc"], "float64", [x] * 3), on).outputs["y_erfc"]
    with mpmath.workdps(30):
        exact = np.array([mpmath.erfc(min(each, 30)) for each in x])
        assert (abs(exact - found) <= 5 * np.spacing(exact.astype(float))).all()


def test_erfc_in_float64_stays_so_in_an_op_on_halves(on, define):
    op = define("{name: tail, inputs: {x: T}, outputs: {y: T}, compute: y = log(erfc(x.astype(float64)))}")
    assert on(op, np.array([11, 20], "float16")).tolist() == [-124, -403.5]

"""Any well-typed spec works. OPGEN_RANDOM_SPECS=2000 makes this a long run."""

import contextlib
import os

import numpy as np
import pytest

import opgen
from opgen import api
from opgen.oracle import Oracle
from opgen.program import tracing
from opgen.testing import compare
from random_specs import RandomSpec

FIRST_SEED = int(os.environ.get("OPGEN_FIRST_SEED", "0"))
# A single number that a map reads under several guards, a scatter of one entry beside a segment, and offsets
# whose empty segments nothing reads.
ODD_SEEDS = 1056, 1378, 20008
SEEDS = sorted({*range(FIRST_SEED, FIRST_SEED + int(os.environ.get("OPGEN_RANDOM_SPECS", "24"))), *ODD_SEEDS})


@pytest.mark.parametrize("seed", SEEDS)
def test_the_oracle_means_what_numpy_means(seed):
    drawn = RandomSpec(seed)
    call = drawn.call("float64")
    with tracing(call.spec, call.layouts) as graph:
        for name, source in drawn.outputs.items():
            value, error = Oracle(call.arrays)(graph.outputs[name])
            assert value.shape == drawn.values[source].shape, drawn.text()
            assert (np.abs(value - drawn.values[source]) <= 2 * error).all(), drawn.text()


@pytest.mark.parametrize("seed", SEEDS)
def test_kernels_and_gradients_match_the_oracle(on, seed):
    drawn, rng = RandomSpec(seed), np.random.default_rng(seed)
    print(drawn.text())
    call = drawn.call(("float32", "float16", "float64", "bfloat16")[seed % 4])
    outcome = compare.run(api.function_of(call.spec), call, on, compare.random_seeds(rng))
    compare.against_oracle(call, outcome)
    if seed % 2 == 0:
        assert not list(compare.against_differences(call, outcome, rng))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_deferred_call_finds_every_bad_index_that_a_plain_one_finds(on, seed):
    call = RandomSpec(seed).call("float32")
    op = api.function_of(call.spec)

    def is_refused(values, checks):
        try:
            with checks():
                on(op, **values)
        except (IndexError, ValueError):
            return True
        return False

    assert not is_refused(call.values, opgen.deferred_checks)
    for name in (name for name, declared in call.spec.arrays.items() if declared.is_index):
        for position in range(min(call.values[name].size, 12)):
            values = call.values | {name: call.values[name].copy()}
            values[name].flat[position] = 1000
            assert is_refused(values, opgen.deferred_checks) == is_refused(values, contextlib.nullcontext)

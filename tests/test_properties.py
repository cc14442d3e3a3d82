"""Calls of any shape, stride, alignment, dtype and spread of indices agree with the oracle.

Calls come in families that share most of their kernels. OPGEN_FAMILIES and OPGEN_DRAWS make this a long run.
"""

import os
import random
from dataclasses import replace

import numpy as np
import pytest

from helpers import ROOT
from opgen import SpecError, api, resources
from opgen.graph.assumptions import peek
from opgen.graph.dag import walk
from opgen.program import tracing
from opgen.spec import reader
from opgen.testing import compare
from opgen.testing.calls import VIEWS, NoValidValues, filled
from opgen.tools import samples

FIRST = int(os.environ.get("OPGEN_FIRST_SEED", "0"))
FAMILIES, DRAWS = int(os.environ.get("OPGEN_FAMILIES", "12")), int(os.environ.get("OPGEN_DRAWS", "3"))
PATHS = [*resources.bundled_specs().values(), *sorted((ROOT / "examples/specs").glob("*.yaml"))]
SIZES = [0, 1, 2, 3, 4, 5, 8, 12, 17, 32, 33, 64, 100, 130, 256, 1000, 5000, 20000]
USUAL_ELEMENTS = 20000  # larger families get fewer draws
SPREADS = [
    lambda values, rng: values,
    lambda values, rng: np.sort(values),
    lambda values, rng: np.resize(values[:1], values.shape),
    lambda values, rng: values[rng.zipf(1.3, values.shape) % max(1, values.size)],
]


def family(seed):
    """A spec and its case, sizes that they accept, and how many calls to draw."""
    rng = random.Random(seed)
    specs = [reader.read_file(path) for path in rng.sample(PATHS, 2)]
    # Indices make for more kinds of kernel, so such ops come up more often.
    spec = max(specs, key=lambda spec: any(each.is_index or each.is_rows for each in spec.arrays.values()))
    while True:
        case = replace(rng.choice(list(samples.formula_cases(spec))), types=rng.choice(samples.type_choices(spec)))
        sizes = rng.choices(SIZES, k=4)
        try:
            layouts = samples.find_arguments(spec, case, sizes, seed)
            filled(spec, layouts, np.random.default_rng(0), False)
            with tracing(spec, layouts) as graph:
                elements = max(peek(node.size) for node in walk(graph.output_leaves.values()))
            return spec, case, sizes, min(DRAWS, 1 + DRAWS * USUAL_ELEMENTS // (1 + elements))
        except (samples.Refused, SpecError, NoValidValues):
            continue


@pytest.mark.parametrize("seed", range(FIRST, FIRST + FAMILIES))
def test_a_family_of_calls_matches_the_oracle(on, seed, record_property):
    spec, case, sizes, draws = family(seed)
    op, choose, rng = api.function_of(spec), random.Random(seed).choice, np.random.default_rng(seed)
    views = {name: choose(["{}", choose(list(VIEWS))]) for name in spec.arrays}
    index_dtype, calls = choose(["int64", "int32", "uint32", "uint64"]), 0
    for draw in range(draws):
        varied = [size + 8 * int(rng.integers(size // 24 + 1)) * bool(draw) for size in sizes]
        try:
            call = filled(spec, samples.find_arguments(spec, case, varied, seed), rng, special_values=draw % 5 == 4)
        except (samples.Refused, SpecError, NoValidValues):
            continue
        for name, declared in spec.arrays.items():
            if declared.is_index and (values := call.values[name]) is not None:
                spread = choose(SPREADS) if declared.element == "index" else SPREADS[0]
                values = spread(values.ravel(), rng).reshape(values.shape)
                call.values[name] = values.astype(index_dtype) if (values >= 0).all() else values
        call = replace(call, views=views)
        try:
            outcome = compare.run(op, call, on, compare.random_seeds(rng))
            compare.against_oracle(call, outcome)
        except Exception as error:
            error.add_note(f"draw {draw} of {case}:\n{call.script()}")
            raise
        calls += 3 if outcome.gradients else 1
    assert calls
    record_property("calls", calls)

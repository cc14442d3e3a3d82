"""The real compiler accepts the kernels, GPU or not."""

import re

import pytest

from opgen import SetupError, ops
from opgen.graph.arguments import Layout
from opgen.op import op_of
from opgen.program import generate
from opgen.runtime import nvrtc
from opgen.spec import reader
from opgen.tasks import Forward
from opgen.tools import package, samples

CORE = ["eltwise", "embedding", "embedding_bag", "gather", "hard_sigmoid"]


@pytest.fixture(autouse=True)
def _needs_nvrtc():
    try:
        nvrtc.version()
    except SetupError as error:
        pytest.skip(str(error))


def sources(name, cases):
    spec = op_of(getattr(ops, name)).spec
    found = {source for case in cases(spec) for source in package.kernel_files(spec, case).values()}
    assert found
    return found


def half_case(spec):
    types = {name: "bfloat16" if "bfloat16" in allowed else allowed[0] for name, allowed in spec.dtypes.items()}
    return [samples.Case(types, given=samples.usual_optionals(spec))]


@pytest.mark.parametrize("name", CORE)
def test_every_dtype_mode_and_base_compiles(name):
    for source in sources(name, package.declared_cases):
        assert nvrtc.compile_cubin(source, "sm_90").startswith(b"\x7fELF")


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_100"])
def test_other_architectures_compile_without_warnings_or_spills(arch):
    if arch not in nvrtc.architectures():
        pytest.skip("this NVRTC is older than that architecture")
    for source in sources("embedding_bag", half_case) | sources("hard_sigmoid", half_case):
        report = nvrtc.resource_report(source, arch)
        assert "warning" not in report
        assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}


def test_accumulators_of_mixed_sizes_fit_in_shared_memory():
    lines = [f"  y{n} = scatter_reduce(x + {n}, at, 9) * scatter_reduce(x > {n}, at, 9, 'any')" for n in range(14)]
    text = "name: many\ninputs:\n  x: int64[N]\n  at: index[N]\noutputs:\n  y: int64\ncompute: |\n"
    text += "\n".join(lines) + "\n  y = " + " + ".join(f"y{n}" for n in range(14))
    arguments = dict.fromkeys(["x", "at"], Layout("int64", (5000,)))
    for kernel in generate(reader.read_text(text, "many.yaml"), Forward(), arguments).kernels:
        assert nvrtc.compile_cubin(kernel.source, "sm_90")

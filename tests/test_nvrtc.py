"""The real compiler accepts the kernels, GPU or not."""

import re
import shutil
import sysconfig
from pathlib import Path

import pytest

import machine_code
from opgen import SetupError, ops
from opgen.graph.arguments import Layout
from opgen.op import op_of
from opgen.program import generate
from opgen.runtime import nvrtc
from opgen.runtime.cuda import one_entry
from opgen.spec import reader
from opgen.tasks import Backward, Forward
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


@pytest.mark.parametrize(("dtype", "width"), [("float32", 32768), ("float64", 12000), ("float64", 30000)])
def test_a_long_row_and_its_weights_are_read_again_rather_than_spilled(dtype, width):
    arguments = {"x": Layout(dtype, (2048, width)), "weight": Layout(dtype, (width,))}
    spec = op_of(ops.rms_norm).spec
    arguments = {each.name: arguments.get(each.name) or each.python_default for each in spec.parameters}
    (kernel,) = generate(spec, Forward(), arguments).kernels
    assert set(re.findall(r"(\d+) bytes spill", nvrtc.resource_report(kernel.source, "sm_90"))) == {"0"}


def test_a_long_row_is_not_held_together_with_a_costly_value_of_it():
    text = "name: gated\ninputs: {x: T}\noutputs: {y: T}\ncompute: |\n  g = x * sigmoid(x)\n"
    spec = reader.read_text(text + "  y = g * rsqrt(mean(g * g, 1, keepdims=True))", "gated.yaml")
    (kernel,) = generate(spec, Forward(), {"x": Layout("float32", (2048, 32768))}).kernels
    assert set(re.findall(r"(\d+) bytes spill", nvrtc.resource_report(kernel.source, "sm_90"))) == {"0"}


def test_accumulators_of_mixed_sizes_fit_in_shared_memory():
    lines = [f"  y{n} = scatter_reduce(x + {n}, at, 9) * scatter_reduce(x > {n}, at, 9, 'any')" for n in range(14)]
    text = "name: many\ninputs:\n  x: int64[N]\n  at: index[N]\noutputs:\n  y: int64\ncompute: |\n"
    text += "\n".join(lines) + "\n  y = " + " + ".join(f"y{n}" for n in range(14))
    arguments = dict.fromkeys(["x", "at"], Layout("int64", (5000,)))
    for kernel in generate(reader.read_text(text, "many.yaml"), Forward(), arguments).kernels:
        assert nvrtc.compile_cubin(kernel.source, "sm_90")


@pytest.mark.parametrize(("dtype", "rows", "columns"), [("float64", 5000, 8), ("float16", 1480, 50257)])
def test_the_tiles_of_many_transposed_operands_fit_in_shared_memory(dtype, rows, columns):
    spec = op_of(ops.eltwise).spec
    xs = [Layout(dtype, (rows, columns)), *[Layout(dtype, (rows, columns), (1, rows))] * 9]
    arguments = {each.name: each.python_default for each in spec.parameters} | {"xs": xs}
    (kernel,) = generate(spec, Forward(), arguments).kernels
    assert kernel.step.template == "map2d"
    assert "warning" not in nvrtc.resource_report(kernel.source, "sm_90")


@pytest.mark.parametrize(("dtype", "width"), [("float32", 3), ("float64", 8), ("float16", 50257), ("float64", 9000)])
def test_the_assembler_waits_for_every_load(tmp_path, dtype, width):
    wheels = Path(sysconfig.get_path("purelib"), "nvidia")
    if not (nvdisasm := next(wheels.glob("*/bin/nvdisasm"), None) or shutil.which("nvdisasm")):
        pytest.skip("nvdisasm is not installed")
    table, offsets = Layout(dtype, (2**15, width)), Layout("int64", (1000,))
    calls = {
        "embedding_bag": {"weight": table, "indices": Layout("int64", (2**20,)), "offsets": offsets},
        "segment_softmax": {"x": table, "offsets": offsets},
    }
    for name, given in calls.items():
        spec, wrt = op_of(getattr(ops, name)).spec, (next(iter(given)),)
        arguments = {each.name: given.get(each.name) or each.python_default for each in spec.parameters}
        forward = generate(spec, Forward(), arguments)
        backward = generate(spec, Backward(wrt), samples.backward_arguments(spec, arguments, wrt))
        for kernel in (*forward.kernels, *backward.kernels):
            for entry in {launch.entry for launch in kernel.step.launches}:
                (tmp_path / "cubin").write_bytes(nvrtc.compile_cubin(one_entry(kernel.source, entry), "sm_90"))
                code, labels = machine_code.disassembled(nvdisasm, tmp_path / "cubin")
                assert not machine_code.early_reads(code, labels), f"{name}_{entry}"
    assert machine_code.early_reads([each._replace(waits=0) for each in code[:300]], dict.fromkeys(labels, 0))

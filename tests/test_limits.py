"""A spec is data: whatever it holds gives an op or a located message, and soon."""

import os
import random
import re

import numpy as np
import pytest

import opgen
import opgen.ops
from helpers import f32, run_python
from opgen import SpecError, resources
from opgen.spec import reader
from opgen.tools import package

HEAD = "name: op\ninputs:\n  x: T[N]\noutputs:\n  y: T\n"


def computing(*lines):
    return HEAD + "compute: |\n" + "".join(f"  {line}\n" for line in lines)


TOO_LARGE = {
    "file": "# " + "x" * 10**7,
    "flow nesting": HEAD + "doc: " + "[" * 50000,
    "block nesting": HEAD + "examples:\n" + "- " * 50000 + "1",
    "aliases": "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40)),
    "merges": "a0: &a0 {x: 1}\n" + "".join(f"a{n}: &a{n} {{<<: [*a{n - 1}, *a{n - 1}]}}\n" for n in range(1, 40)),
    "cycle": "name: &a [*a]",
    "inputs": "name: op\ninputs:\n" + "".join(f"  x{n}: T\n" for n in range(300)) + "outputs: {y: T}\ncompute: y = x0",
    "variants": "dtypes:\n" + "".join(f"  T{n}: [float16, float32]\n" for n in range(40)) + computing("y = x"),
    "formula": computing("y = x", *["y = y + x"] * 5000),
    "brackets": computing("y = " + "(" * 5000 + "x" + ")" * 5000),
    "sum": computing("y = x" + " + x" * 20000),
    "list": computing("a = [x]", *["a = [*a, *a]"] * 40, "y = fold(a)"),
    "nested lists": computing("a = [x]", *["a = [a, a]"] * 40, "y = (a + 1)[0]"),
    "work on lists": computing("a = [x]", *["a = [*a, *a]"] * 10, *["a = exp(a) + a"] * 300, "y = fold(a)"),
    "axes": computing("y = x", *["y = y.reshape(y.shape + (1,) * 9)"] * 9),
    "degree": computing("n = N", *["n = n * n"] * 40, "y = x * n"),
    "terms": computing("n = N + N // 2 + N // 3 + N // 5", *["n = n * n"] * 5, "y = x * n"),
    "number": computing("n = N * 99", *["n = n * 4611686018427387904"] * 300, "y = x * n"),
    "views": computing("y = x", *["y = y + roll(y, 1, 0)"] * 40),
}


def test_what_is_past_a_limit_is_refused_with_little_work_and_memory(tmp_path):
    for name, text in TOO_LARGE.items():
        (tmp_path / f"{name}.yaml").write_text(text)
    # A cap on processor time stands in for a clock, so a busy machine cannot fail this.
    output = run_python(f"""
        import pathlib, resource, time
        from opgen import SpecError
        from opgen.spec import reader
        from opgen.tools import package, samples

        room = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + 2**28
        resource.setrlimit(resource.RLIMIT_AS, (room, room))
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
        for path in pathlib.Path({str(tmp_path)!r}).iterdir():
            start = time.process_time()
            try:
                spec = reader.read_file(path)
                package.kernel_files(spec, samples.check_formulas(spec)[0])
            except SpecError as error:
                print(f"{{time.process_time() - start:.2f}} s", str(error).partition("\\n")[0])
    """)
    print(output)
    for name in TOO_LARGE:
        assert re.search(rf"/{name}.yaml:\d+:\d+: .*(at most|too large|too many|too deeply)", output), name


def test_a_list_argument_has_a_limit():
    with pytest.raises(ValueError, match="at most 1024 members"):
        opgen.ops.eltwise([f32([1])] * 1025)


PIECES = [
    *"()[]{},:.*-+/%<>=!~&|@#'\"\\\t\n\0é",
    *["...", "None", "-1", "0", "1e999", "2**63", "9" * 30, "x", "T", "N", "D", " if ", " else ", " not ", " in "],
    *["lambda:", "[0]", "[::0]", "[None]", ".T", ".shape", ".astype(", "list[", "rows[", "index", "float", "sum("],
    *["*", "**", "axis=", "where=", "f'{x}'", "t'{x}'", "b''", "1j", "(yield)", ":=", "True", "'sum'", "[]"],
    *["()", "int64"],
]


def mutated(text, rng):
    """A spec with a few of the words of its types and formulas changed."""
    start = text.index("inputs:")
    stop = min(at for at in (text.find("\nexamples:"), text.find("\ntests:"), len(text)) if at > 0)
    words = re.findall(r"\w+|\W", text[start:stop])
    for _ in range(rng.randint(1, 3)):
        at = rng.choice([at for at, word in enumerate(words) if word.strip()])
        other = rng.choice(words if rng.random() < 0.5 else PIECES)
        words[at] = rng.choice(["", other, other, words[at] + other, other + words[at]])
    return text[:start] + "".join(words) + text[stop:]


@pytest.mark.parametrize("path", resources.bundled_specs().values(), ids=lambda path: path.stem)
def test_a_garbled_spec_works_or_gets_a_located_message(path):
    """OPGEN_GARBLED_SPECS=1000 makes this a long run."""
    for seed in range(int(os.environ.get("OPGEN_GARBLED_SPECS", "8"))):
        text = mutated(path.read_text(), random.Random(f"{path.stem} {seed}"))
        try:
            spec = reader.read_text(text, "garbled.yaml")
            sources = package.kernel_files(spec, next(package.declared_cases(spec)))
            assert all("struct Kernel" in each.text for each in sources.values())
        except SpecError as error:
            assert re.match(r"garbled.yaml:\d+:\d+: ", str(error)), text
        except Exception as error:
            error.add_note(text)
            raise


@pytest.mark.parametrize(
    "formula",
    [
        *["__import__('os').getcwd()", "open('op.yaml')", "x.__class__", "(lambda: x)()"],
        *["[a for a in x]", "[*a for a in x]", "f'{x}'", "t'{x}'"],
    ],
)
def test_a_formula_cannot_run_python(formula):
    with pytest.raises(SpecError, match=r"op.yaml:7:"):
        reader.read_text(computing(f"y = {formula}"), "op.yaml")


def test_yaml_cannot_make_objects():
    with pytest.raises(SpecError, match="not valid YAML"):
        reader.read_text("doc: !!python/object/apply:os.getcwd []\n" + computing("y = x"), "op.yaml")


def test_an_array_may_have_many_axes():
    x = np.ones((1, 2) * 10, np.float32)
    assert opgen.ops.softmax(x).shape == x.shape

"""A bad spec gets a file, a line and a cause."""

import re

import pytest

import opgen
from helpers import f32
from opgen.tools.specs import read_specs

GOOD = """\
name: scaled
doc: Scales.
dtypes: [float32]
inputs:
  x: T[N, D]
  alpha: float = 1e-5
outputs:
  y: T[N, D]
compute: |
  z = alpha * x
  y = z + 1
"""


def problems_of(path):
    with pytest.raises(opgen.SpecError) as caught:
        read_specs([path])
    return caught.value.problems


@pytest.mark.parametrize(
    ("old", "new", "line", "column", "message"),
    [
        ("z + 1", "sigmod(z)", 11, 7, "unknown function `sigmod`; did you mean `sigmoid`?"),
        ("alpha * x", "alpa * x", 10, 7, "unknown name `alpa`; did you mean `alpha`?"),
        ("z + 1", "z +* 1", 11, 10, "invalid syntax"),
        ("z + 1", "np.exp(z)", 11, 7, "without `np.`"),
        ("z + 1", "z.__class__", 11, 7, "unknown attribute"),
        ("z + 1", "[a for a in z]", 11, 7, "do not allow this syntax"),
        ("z + 1", "open('f')", 11, 7, "unknown function `open`"),
        ("y = z + 1", "import os", 11, 3, "each line is"),
        ("y = z + 1", "w = z", 8, 3, "never assigns `y`"),
        ("z + 1", "z + z.T", 11, 7, "do not broadcast"),
        ("z + 1", "sum(z, axis=1)", 8, 3, "but is declared T[N, D]"),
        ("z + 1", "sum(z, along=1)", 11, 7, "unexpected keyword argument 'along'"),
        ("z + 1", "z if z > 0 else 0", 11, 7, "use `where`"),
        ("z + 1", "z[z]", 11, 7, "an index must have an integer dtype"),
        ("z + 1", "z ^ 2", 11, 7, "a power is `**`"),
        ("z + 1", "sum(z, dim=0)", 11, 14, "write `axis=` for `dim=`"),
        ("z + 1", "relu(z)", 11, 7, "write `maximum(0, x)`"),
        ("z + 1", "z if mode == 'b' else -z\nmode: [a, c]", 11, 20, "`mode` is never 'b'"),
        ("compute: |", "compute:", 10, 3, "start them with `compute: |`"),
        ("inputs:", "input:", 4, 1, "unknown key `input`; did you mean `inputs`?"),
        ("doc: Scales.", "name: again", 2, 1, "`name` is repeated"),
        ("[float32]", "[flaot32]", 3, 10, "did you mean `float32`?"),
        ("[float32]", "float32", 3, 9, "takes a list of dtypes"),
        ("x: T[N, D]", "x: U[N, D]", 5, 6, "unknown type `U`"),
        ("x: T[N, D]", "x: T[N, D] = None\n  w: T", 6, 3, "needs a default"),
        ("  alpha", "\talpha", 6, 1, "tab"),
        ("name: scaled", "name: ../x", 1, 7, "is not a name"),
        ("  alpha: float", "  class: float", 6, 3, "Python keyword"),
        ("= 1e-5", "= fast", 6, 10, "a default is a number"),
        ("compute:", "gradients: {x: maximum(dy, 0)}\ncompute:", 9, 28, "a comma inside `{ }`"),
        ("  y = z + 1", "  assert all(x > 0), 'positive'\n  y = z + 1", 11, 3, "not the elements of an array"),
        ("compute:", "gradients:\n  x: dy.T\ncompute:", 10, 6, "this gradient has shape"),
        ("compute:", "gradients:\n  alpha: dy\ncompute:", 10, 3, "has no gradient"),
        ("doc: Scales.", "doc: !!python/object/apply:os.getcwd []", 2, 6, "not valid YAML"),
        (GOOD, "", 1, 1, "a spec needs the keys"),
    ],
)
def test_a_mistake_is_located(spec_file, old, new, line, column, message):
    path = spec_file(GOOD.replace(old, new))
    found = [
        (each.place.file, each.place.line, each.place.column) for each in problems_of(path) if message in each.message
    ]
    assert found == [(str(path), line, column)], problems_of(path)


def test_all_mistakes_are_listed_at_once(spec_file):
    text = GOOD.replace("alpha * x", "beta * x").replace("z + 1", "expp(z)").replace("[float32]", "[half]")
    assert [each.place.line for each in problems_of(spec_file(text))] == [3, 10, 11]


@pytest.mark.parametrize(
    "saved",
    [
        GOOD.replace("\n", "\r\n").encode(),
        GOOD.encode("utf-8-sig"),
        f"---\n# a comment\n{GOOD}\n\n".encode(),
        GOOD.replace("Scales.", "Mise à l'échelle").encode(),
        GOOD.replace("alpha", "no").replace(" x", " on").encode(),
        GOOD.replace("x: T[N, D]", "x: &same T[N, D]").replace("y: T[N, D]", "y: *same").encode(),
    ],
    ids=["crlf", "bom", "marker", "accents", "no-and-on", "anchor"],
)
def test_specs_as_people_save_them(tmp_path, saved):
    path = tmp_path / "op.yml"
    path.write_bytes(saved)
    assert opgen.load(path)(f32([[1e5, 3e5]])).tolist() == [[2, 4]]


def test_another_encoding_is_named_as_the_cause(tmp_path):
    path = tmp_path / "op.yaml"
    path.write_bytes(GOOD.encode("utf-16"))
    assert "save it as UTF-8" in problems_of(path)[0].message


def test_an_alias_bomb_is_refused(spec_file):
    layers = "".join(f"k{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12))
    assert "at most" in problems_of(spec_file(f"k0: &a0 [x]\n{layers}"))[0].message


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"```yaml\n{GOOD}```\n", "Markdown fence"),
        (GOOD.replace("name: ", "name:\xa0"), "non-breaking space"),
        (re.sub("name: .*", "name:", GOOD), "`name` has no value"),
    ],
    ids=["fence", "nbsp", "empty"],
)
def test_text_pasted_from_elsewhere_is_named_as_the_cause(spec_file, text, cause):
    (problem,) = problems_of(spec_file(text))
    assert cause in problem.message and problem.place.line == 1

"""Bounds far above real use, so that no spec can take up the machine."""

from opgen.errors import OpgenError

CHARACTERS = 200_000
YAML_VALUES = 100_000
YAML_DEPTH = 50
PARAMETERS = 256
VARIANTS = 4096  # dtypes x modes x index bases
FORMULA_PARTS = 5000
FORMULA_DEPTH = 100
LIST_MEMBERS = 1024
AXES = 32
# Once lists are written out: the steps of a formula, and those behind one element of a result.
STEPS = 40_000
STEPS_PER_ELEMENT = 10_000
# Of a polynomial in sizes and positions.
TERMS, DEGREE, COEFFICIENT_BITS = 512, 64, 256


class TooLarge(OpgenError, ValueError):
    """No other sizes or options would help."""

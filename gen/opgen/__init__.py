"""CUDA kernels, gradients and tests for an operator, from a short YAML spec."""

from typing import Any

from opgen.api import backward, forward, load, shim_entry, vjp
from opgen.errors import CompileError, OpgenError, SetupError, SpecError
from opgen.gradients import Rows
from opgen.runtime.faults import deferred_checks, synchronize

# An array of any supported library. Results are of the library and device of the inputs.
type Array = Any

__all__ = [
    "Array",
    "CompileError",
    "OpgenError",
    "Rows",
    "SetupError",
    "SpecError",
    "backward",
    "deferred_checks",
    "forward",
    "load",
    "shim_entry",
    "synchronize",
    "vjp",
]

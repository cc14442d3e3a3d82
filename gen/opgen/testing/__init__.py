"""Tests any op with no test code. This is `opgen test` as a function, for your own pytest suite."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from opgen.op import op_of
from opgen.spec import reader
from opgen.testing.devices import choose_devices
from opgen.testing.suite import Failure, Summary, run_suite

__all__ = ["Failure", "Summary", "check_op"]


def check_op(
    op: Callable[..., Any] | str | os.PathLike[str], *, device: Literal["host", "gpu"] | None = None, seed: int = 0
) -> Summary:
    """Compares an op, or the spec at a path, with its examples, the oracle and finite differences.

    Raises `Failure`, an `AssertionError`, with a small call that repeats it. By default every device that
    this machine has is tested.
    """
    spec = op_of(op).spec if callable(op) else reader.read_file(Path(op))
    return run_suite(spec, choose_devices(device), seed)

"""Keeps `torch.compile` from following a call into its launches, with tensors that have no memory."""

import sys
from collections.abc import Callable
from typing import Any

_modules = sys.modules


def is_compiling() -> bool:
    return (torch := _modules.get("torch")) is not None and torch.compiler.is_dynamo_compiling()


def outside_graph[F: Callable[..., Any]](function: F) -> F:
    return _modules["torch"].compiler.disable(function)  # type: ignore[no-any-return]

"""The functions that the package exports."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol

from opgen.errors import SetupError
from opgen.op import Op, op_of
from opgen.render.shim import SHIM_FORMAT, shim
from opgen.runtime.dynamo import is_compiling, outside_graph
from opgen.spec import reader
from opgen.spec.model import Spec


class Pullback(Protocol):
    def __call__(
        self,
        dy: Any,
        *,
        wrt: Iterable[str] | None = None,
        into: Mapping[str, Any] | None = None,
        scale: float | None = None,
        sparse: Iterable[str] = (),
        update: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]: ...


def shim_entry(spec: str | Spec, *, format: int) -> Op:
    """What generated shims call. Its meaning for each `format` never changes."""
    if format > SHIM_FORMAT:
        raise SetupError("this package was built by a newer opgen; upgrade opgen, or run `opgen build` again")
    return Op(spec if isinstance(spec, Spec) else reader.read_text(spec, "<spec>"))


def function_of(spec: Spec, module: str = "opgen.loaded") -> Callable[..., Any]:
    """The function that `opgen build` would write for `spec`."""
    namespace: dict[str, Any] = {"_SPEC": spec}
    exec(compile(shim(spec, carries_spec=False), f"<shim of {spec.name}>", "exec"), namespace)
    # Set afterwards: with a `__name__` in its globals, `torch.compile` would look for them in that module.
    namespace[spec.name].__module__ = module
    return namespace[spec.name]  # type: ignore[no-any-return]


def load(path: str | os.PathLike[str]) -> Callable[..., Any]:
    """The op that a YAML file describes. Its kernels are generated and compiled on first use."""
    return function_of(reader.read_file(Path(path)))


def forward(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
    """Calls `op`, and also gives by name what `backward` needs. Arrays that it does not need are not kept."""
    if is_compiling():
        return outside_graph(forward)(op, *args, **kwargs)
    inner = op_of(op)
    return inner.forward(inner.bind(*args, **kwargs))


def backward(
    op: Callable[..., Any],
    saved: Mapping[str, Any],
    dy: Any,
    *,
    wrt: Iterable[str] | None = None,
    into: Mapping[str, Any] | None = None,
    scale: float | None = None,
    sparse: Iterable[str] = (),
    update: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """The gradients of the inputs by name, given the gradient `dy` of the output.

    Args:
        saved: from `forward`, or simply the op's arguments by name.
        dy: for several outputs a tuple, which may hold None.
        wrt: the inputs whose gradients to compute; by default every floating array that was passed.
        into: arrays to add gradients to, by input name. Only elements with a gradient are touched.
        scale: a factor on every gradient.
        sparse: tables whose gradients come as `Rows`.
        update: by table, a `functools.partial` of an optimizer, which gets the gradient in place of the caller.
    """
    return op_of(op).backward(saved, dy, wrt, into, scale, sparse, update)


def vjp(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Any, Pullback]:
    """Calls `op`, and also gives a function that takes `dy` and the options of `backward`."""
    outputs, saved = forward(op, *args, **kwargs)
    inner = op_of(op)

    def pullback(
        dy: Any,
        *,
        wrt: Iterable[str] | None = None,
        into: Mapping[str, Any] | None = None,
        scale: float | None = None,
        sparse: Iterable[str] = (),
        update: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        return inner.backward(saved, dy, wrt, into, scale, sparse, update)

    return outputs, pullback

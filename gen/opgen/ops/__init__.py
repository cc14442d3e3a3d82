"""The bundled ops. Each is read from its spec on first use; editors get the signatures from the stub."""

from collections.abc import Callable
from typing import Any

from opgen import api, resources
from opgen.errors import did_you_mean
from opgen.spec import reader

_SPECS = resources.bundled_specs()
__all__ = list(_SPECS)


def __getattr__(name: str) -> Callable[..., Any]:
    if name not in _SPECS:
        raise AttributeError(f"opgen.ops has no op {name!r}{did_you_mean(name, _SPECS)}")
    return globals().setdefault(name, api.function_of(reader.read_file(_SPECS[name]), __name__))  # type: ignore[no-any-return]


def __dir__() -> list[str]:
    return __all__

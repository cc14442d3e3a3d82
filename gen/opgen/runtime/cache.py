"""Compiled kernels on disk, named by a hash of everything that went into them."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

_CHECKSUM_BYTES = 32
SUFFIX = ".kernel"


def folder() -> Path:
    if chosen := os.environ.get("OPGEN_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "opgen"


def entries() -> list[Path]:
    return sorted(folder().glob(f"{'[0-9a-f]' * 64}{SUFFIX}"))


def _checksum(key: str, binary: bytes) -> bytes:
    return hashlib.sha256(key.encode() + binary).digest()


def cached(ingredients: object, compile_: Callable[[], bytes]) -> bytes:
    """A damaged entry is compiled again, and a folder that cannot be written only costs time."""
    key = hashlib.sha256(repr(ingredients).encode()).hexdigest()
    path = folder() / f"{key}{SUFFIX}"
    with contextlib.suppress(OSError), path.open("rb") as file:
        # An entry is code that will run, so it counts only if no other user could have written it.
        status = os.fstat(file.fileno())
        stored = file.read() if status.st_uid == os.getuid() and not status.st_mode & 0o022 else b""
        if stored[:_CHECKSUM_BYTES] == _checksum(key, stored[_CHECKSUM_BYTES:]):
            return stored[_CHECKSUM_BYTES:]
    binary = compile_()
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as private:
            draft = Path(private, "draft")
            draft.touch(mode=0o600)
            draft.write_bytes(_checksum(key, binary) + binary)
            draft.replace(path)
    return binary

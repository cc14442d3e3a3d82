"""Writes a built package without ever harming a file that opgen did not write."""

import contextlib
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from opgen.errors import OpgenError

# For each file that opgen wrote, the hashes of what it may hold. A file that differs is the user's.
MANIFEST = ".opgen-manifest.json"


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _replace(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _write_manifest(folder: Path, hashes: Mapping[str, list[str]]) -> None:
    _replace(folder / MANIFEST, json.dumps({"format": 1, "files": hashes}, indent=1, sort_keys=True).encode())


def _own_files(folder: Path) -> dict[str, str]:
    """The hashes of the files that are as opgen left them."""
    if not (folder / MANIFEST).exists():
        return {}
    try:
        recorded = dict(json.loads((folder / MANIFEST).read_bytes())["files"])
    except (ValueError, KeyError, TypeError):
        raise OpgenError(f"{folder / MANIFEST} is damaged; build into an empty folder") from None
    present = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    hashes = {name: _hash((folder / name).read_bytes()) for name in present if name in recorded}
    return {name: found for name, found in hashes.items() if found in recorded[name]}


def write_package(folder: Path, texts: Mapping[PurePosixPath, str]) -> None:
    """Makes opgen's files in `folder` be `texts`. Unchanged files keep their times."""
    contents = {str(name): text.encode() for name, text in texts.items()}
    own = _own_files(folder)
    changed = {}
    for name, content in contents.items():
        path = folder / name
        if path.is_file() and path.read_bytes() == content:
            continue
        in_the_way = [each for each in path.parents if each.exists() and not each.is_dir()]
        if in_the_way or (os.path.lexists(path) and name not in own):
            raise OpgenError(
                f"{[*in_the_way, path][0]} was not written by opgen, or has been changed since. "
                "Move it away, or choose another folder with -o. Nothing was written."
            )
        changed[name] = content
    hashes = {name: [_hash(content)] for name, content in contents.items()}
    # Should this be interrupted, the next build still knows both the old and the new files as its own.
    _write_manifest(folder, hashes | {name: [*hashes.get(name, []), found] for name, found in own.items()})
    for name, content in changed.items():
        _replace(folder / name, content)
    for name in own.keys() - contents.keys():
        (folder / name).unlink()
        for parent in PurePosixPath(name).parents[:-1]:
            with contextlib.suppress(OSError):
                (folder / parent).rmdir()
    _write_manifest(folder, hashes)

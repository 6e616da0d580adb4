"""Atomic writes, and JSON files that carry their format version."""

import os
import shutil
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import msgspec

from wsipipe.errors import WsipipeError
from wsipipe.names import name_as_text

FORMAT_VERSION = 2
_DISCARDED = ".discarded.tmp"


class Stored(msgspec.Struct, kw_only=True, frozen=True):
    """The base of all that is kept as JSON."""

    format_version: int = FORMAT_VERSION


T = TypeVar("T", bound=Stored)


def _hidden_sibling(path: Path) -> Path:
    return path.with_name(f".{_owner(path)}-{uuid.uuid4().hex}.tmp")


def _owner(path: Path) -> str:
    return f"{zlib.crc32(os.fsencode(path.name)):08x}"


def leftovers(*paths: Path) -> list[Path]:
    """What commands that were killed, or are still at work, have half written in place of these paths."""
    owners = {(path.parent, _owner(path)) for path in paths}
    hidden = (one for folder in {path.parent for path in paths} for one in folder.glob(".*-*.tmp"))
    return [one for one in hidden if (one.parent, one.name[1:].partition("-")[0]) in owners]


def remove(path: Path) -> None:
    """Delete a file or a folder, if it is there."""
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    elif path.exists():
        path.unlink(missing_ok=True)


def discard(path: Path) -> None:
    """As `remove`, but a folder is never seen half deleted, and a link goes without what it points to."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
    else:
        shutil.rmtree(path.rename(_hidden_sibling(path).with_suffix(_DISCARDED)))


def finish_discarding(root: Path) -> None:
    """Delete the folders under `root` that `discard` was killed in the middle of."""
    for path in list(root.rglob(f".*{_DISCARDED}")):
        remove(path)


def replace_folder(new: Path, path: Path) -> None:
    """Rename `new` to `path`, and delete what was there."""
    old = _hidden_sibling(path)
    if path.exists():
        path.rename(old)
    new.rename(path)
    remove(old)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a hidden name for a new file or folder, which becomes `path` only if the block ends well."""
    temporary = _hidden_sibling(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        if temporary.is_dir():
            replace_folder(temporary, path)
        else:
            temporary.replace(path)
    except OSError as error:
        raise WsipipeError(
            f"Cannot write {path}: {error.strerror or error}. Free some space or choose another --workspace, "
            "then run the command again; finished work is kept."
        ) from error
    finally:
        remove(temporary)


def write_bytes(path: Path, content: bytes) -> None:
    """Write the file whole or not at all."""
    with atomic(path) as temporary:
        temporary.write_bytes(content)


def write_json(path: Path, value: object) -> None:
    """Write a Struct as indented JSON, whole or not at all."""
    write_bytes(path, msgspec.json.format(msgspec.json.encode(value), indent=1))


def decode(content: bytes, kind: type[T], path: Path) -> T | None:
    """None if the content is damaged, so that it is made again."""
    try:
        if (version := msgspec.json.decode(content, type=Stored).format_version) > FORMAT_VERSION:
            raise WsipipeError(f"{path} has format {version}, from a newer wsipipe. Upgrade wsipipe to read it.")
        return msgspec.json.decode(content, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


def read_json(path: Path, kind: type[T]) -> T | None:
    """None if the file is missing or damaged. One from a newer format is an error."""
    try:
        with path.open("rb", buffering=0) as file:
            return decode(file.read(), kind, path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def stems(folder: Path, suffix: str) -> list[str]:
    """The sorted names, less the suffix, of a folder's files that end in it."""
    names = os.listdir(folder) if folder.is_dir() else []  # noqa: PTH208 - far quicker than Path objects
    wanted = (name for name in names if name.endswith(suffix) and not name.startswith("._"))
    return sorted(name_as_text(name.removesuffix(suffix)) for name in wanted)

"""HDF5 files of per-slide arrays.

Each starts with a JSON header in HDF5's user block, which other readers skip. Freshness can then be checked
with one small read: 0.01 ms, against 0.12 ms for an HDF5 attribute, which is 2 s in each rerun on 20,000 slides.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
from xxhash import xxh3_64_hexdigest

from wsipipe.errors import SlideError
from wsipipe.workspace.files import Stored, atomic, decode

if TYPE_CHECKING:
    import numpy as np

INTACT_NOTES = ".intact"
_MAGIC = b"wsipipe "
_SIZE_DIGITS = 16
_BLOCK_BYTES = 2048


class Header(Stored, kw_only=True, frozen=True):
    """What every file of arrays says of itself. `key` identifies the input that it was made from."""

    key: str
    patch_count: int
    patch_size_level0: int | None
    # Of each array by its name, and of each file that goes with this one by its suffix. Format 1 has none.
    checksums: dict[str, str] = {}


H = TypeVar("H", bound=Header)


def checksum(array: "np.ndarray") -> str:
    """Of the array's bytes, whatever its shape."""
    return xxh3_64_hexdigest(array.reshape(-1).view("u1").data)


def write_arrays(path: Path, header: Header, arrays: Mapping[str, "np.ndarray"]) -> None:
    """Write the file whole or not at all, with each array's checksum added to the header."""
    import h5py

    checksums = header.checksums | {name: checksum(array) for name, array in arrays.items()}
    header = msgspec.structs.replace(header, checksums=checksums)
    text = msgspec.json.encode(header)
    block_bytes = max(_BLOCK_BYTES, 1 << (len(_MAGIC) + _SIZE_DIGITS + len(text)).bit_length())
    # Through a Python file, HDF5 takes no locks, which some network file systems lack.
    with atomic(path) as temporary, temporary.open("w+b") as output:
        with h5py.File(output, "w", userblock_size=block_bytes) as file:
            file.attrs.update(format_version=header.format_version, key=header.key)
            file.update(arrays)
            if "coords" in arrays and header.patch_size_level0:
                file["coords"].attrs["patch_size_level0"] = header.patch_size_level0
        size_bytes = output.seek(0, os.SEEK_END)
        output.seek(0)
        output.write(b"%s%0*d%s" % (_MAGIC, _SIZE_DIGITS, size_bytes, text))
        output.flush()
        os.fsync(output.fileno())


def read_header(path: Path, kind: type[H], key: str | None = None) -> H | None:
    """None unless the file is whole and, where `key` is given, was made from that input."""
    try:
        with path.open("rb", buffering=0) as file:
            block, size_bytes = file.read(_BLOCK_BYTES), os.fstat(file.fileno()).st_size
            while block.startswith(_MAGIC) and b"\0" not in block and (more := file.read(len(block))):
                block += more
    except FileNotFoundError:
        return None
    end = len(_MAGIC) + _SIZE_DIGITS
    stated_size = block[len(_MAGIC) : end]
    if not (block.startswith(_MAGIC) and stated_size.isdigit()) or size_bytes < int(stated_size):
        return None
    header = decode(block[end:].partition(b"\0")[0], kind, path)
    return header if header and key in (None, header.key) else None


def read_arrays(path: Path, *names: str, header: Header | None = None) -> dict[str, "np.ndarray"]:
    """Those of the named arrays that the file holds, checked against its `header`, which is read if not given."""
    with _opened(path) as file:
        arrays = {name: file[name][()] for name in names if name in file}
    header = header or read_header(path, Header)
    expected = header.checksums if header else {}
    for name in expected.keys() & names:
        if name not in arrays or checksum(arrays[name]) != expected[name]:
            raise damaged(path)
    return arrays


def intact_note(path: Path) -> Path:
    """Where it is noted that the file, as it then was, matched its checksums."""
    return path.parent / INTACT_NOTES / path.name


def damaged(path: Path) -> SlideError:
    """The error for a damaged file. The file also loses its note, so that its command makes it again."""
    with suppress(OSError):
        intact_note(path).unlink()
    return SlideError(f"{path} is damaged. Run the command that made it again; if that keeps it, delete it first.")


def array_offset(path: Path, name: str) -> int:
    """Where an array's bytes start in the file. They are contiguous."""
    with _opened(path) as file:
        return int(file[name].id.get_offset())


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import h5py

    try:
        with h5py.File(path, locking=False) as file:
            yield file
    except (OSError, KeyError, ValueError, TypeError, RuntimeError) as error:
        raise damaged(path) from error

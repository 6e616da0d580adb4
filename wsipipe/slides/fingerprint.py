"""Three ways to know a file, from the cheapest to the surest: its stamp, its fingerprint and its hash."""

import os
import stat
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path

from xxhash import xxh3_128

from wsipipe.slides.discovery import has_other_files, member_files
from wsipipe.user_files import Watchdog, changed_while_read, regular_file_status

_WHOLE_FILE_BYTES = 1 << 19
_END_BYTES = 1 << 15  # headers and tile indexes lie at one end or the other
_SAMPLES, _SAMPLE_BYTES = 32, 1 << 12
_SAMPLED_FILES = 16
_GOLDEN_RATIO = 0.6180339887498949  # spreads samples without falling in step with image rows
_CHUNK_BYTES = 1 << 19
_CHUNKS_IN_A_READ = 64

# The size in bytes, and the latest times at which the content and the directory entry changed, in nanoseconds
Stamp = tuple[int, int, int]


def unguarded_stamp(path: Path) -> Stamp:
    """As `stamp`, but it waits on a stalled mount for ever, and raises OSError."""
    # `cp -p` and rsync restore a file's date, and nothing can restore that of its directory entry.
    status = path.stat()
    if stat.S_ISREG(status.st_mode) and not has_other_files(path):
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns
    statuses = [regular_file_status(file) for file in member_files(path)]
    return (
        sum(status.st_size for status in statuses),
        max(status.st_mtime_ns for status in statuses),
        max(status.st_ctime_ns for status in statuses),
    )


def stamp(path: Path) -> Stamp:
    """While this stays the same, so does the content. It needs no read."""
    return Watchdog(path).read(lambda: unguarded_stamp(path))


def require_stamp(path: Path, before: Stamp) -> None:
    """Call it after the last read: what was read while the file was being replaced is worth nothing."""
    if stamp(path) != before:
        raise changed_while_read(path)


def _by_size(path: Path) -> list[tuple[int, Path]]:
    return sorted((regular_file_status(file).st_size, file) for file in member_files(path))


def _sampled_bytes(path: Path, size: int) -> bytes:
    extents = [(0, size)]
    if size > _WHOLE_FILE_BYTES:
        inside = sorted((int(i * _GOLDEN_RATIO % 1 * size), _SAMPLE_BYTES) for i in range(1, _SAMPLES + 1))
        extents = [(0, _END_BYTES), *inside, (size - _END_BYTES, _END_BYTES)]
    with path.open("rb", buffering=0) as file:
        return b"".join(os.pread(file.fileno(), count, offset) for offset, count in extents)


def fingerprint(path: Path) -> str:
    """Recognises a scan under any name, from its size and sampled bytes. It can miss a small change."""

    def sample() -> str:
        files = _by_size(path)
        state = sha256(repr([size for size, _ in files]).encode())
        for size, file in files[:: -max(1, len(files) // _SAMPLED_FILES)]:
            state.update(_sampled_bytes(file, size))
        return state.hexdigest()[:32]

    return Watchdog(path).read(sample)


def _chunks(path: Path) -> Iterator[memoryview]:
    """Each overwrites the last, in a buffer that stays in the processor's cache."""
    buffer = memoryview(bytearray(_CHUNK_BYTES))
    for _, member in _by_size(path):
        with member.open("rb", buffering=0) as file:
            while count := file.readinto(buffer):
                yield buffer[:count]


def whole_hash(path: Path) -> str:
    """Covers every byte."""
    state, chunks, watchdog = xxh3_128(), _chunks(path), Watchdog(path)

    def hash_some() -> bool:
        for _ in range(_CHUNKS_IN_A_READ):
            if (chunk := next(chunks, None)) is None:
                return False
            state.update(chunk)
        return True

    while watchdog.read(hash_some):
        pass
    return state.hexdigest()

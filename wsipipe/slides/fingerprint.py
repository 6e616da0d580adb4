"""Recognises a slide by its size and sampled bytes, wherever it lies and whatever its date."""

import hashlib
import os
from pathlib import Path

from wsipipe.slides.discovery import member_files

_WHOLE_FILE_BYTES = 1 << 19
_END_BYTES = 1 << 15  # headers and tile indexes lie at one end or the other
_SAMPLES, _SAMPLE_BYTES = 32, 1 << 12
_SAMPLED_FILES = 16
_GOLDEN_RATIO = 0.6180339887498949  # spreads samples without falling in step with image rows


def _sampled_bytes(path: Path, size: int) -> bytes:
    extents = [(0, size)]
    if size > _WHOLE_FILE_BYTES:
        inside = sorted((int(i * _GOLDEN_RATIO % 1 * size), _SAMPLE_BYTES) for i in range(1, _SAMPLES + 1))
        extents = [(0, _END_BYTES), *inside, (size - _END_BYTES, _END_BYTES)]
    with path.open("rb", buffering=0) as file:
        return b"".join(os.pread(file.fileno(), count, offset) for offset, count in extents)


def fingerprint(path: Path) -> str:
    files = sorted((file.stat().st_size, file) for file in member_files(path))
    state = hashlib.sha256(repr([size for size, _ in files]).encode())
    for size, file in files[:: -max(1, len(files) // _SAMPLED_FILES)]:
        state.update(_sampled_bytes(file, size))
    return state.hexdigest()[:32]

"""Turns a TIFF's bare JPEG tiles into whole JPEG streams.

Tiles with equal headers are stacked into one tall image, with a restart marker between them. One decoder call
then serves a whole run, so the tables are built once and the interpreter lock is released once.
"""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass

_START, _END = b"\xff\xd8", b"\xff\xd9"
_BASELINE, _SCAN, _RESTART_INTERVAL, _JFIF = 0xC0, 0xDA, 0xDD, 0xE0
_FRAMES = (_BASELINE, 0xC1, 0xC2)
_RESTARTS = [bytes((0xFF, 0xD0 + n)) for n in range(8)]


def _segments(stream: bytes | memoryview) -> list[bytes]:
    """Split off the marker segments up to and including the scan header."""
    if stream[:2] != _START:
        raise ValueError("no JPEG start marker")
    segments: list[bytes] = []
    at = 2
    while at + 4 <= len(stream) and not (segments and segments[-1][1] == _SCAN):
        length = 2 + int.from_bytes(stream[at + 2 : at + 4])
        if stream[at] != 0xFF or length < 4:
            raise ValueError("no JPEG marker where one is due")
        segments.append(bytes(stream[at : at + length]))
        at += length
    return segments


@dataclass(frozen=True)
class TileHeader:
    """The segments before a JPEG tile's pixels. Most of a level's tiles have the same ones."""

    stored: bytes
    tables: bytes
    frame: bytes
    scan: bytes
    has_jfif: bool
    has_restarts: bool

    @classmethod
    def parse(cls, tile: memoryview, shared_tables: bytes, rgb_coded: bool) -> "TileHeader":
        """Raises ValueError unless the tile starts as a three-component JPEG."""
        own = _segments(tile)
        frames = [segment for segment in own if segment[1] in _FRAMES]
        if len(frames) != 1 or len(frames[0]) != 19 or own[-1][1] != _SCAN or len(own[-1]) < 5:
            raise ValueError("no three-component JPEG frame")
        others = [s for s in (*_segments(shared_tables or _START), *own[:-1]) if s[1] not in _FRAMES]
        # Only the TIFF knows the colour space, so an Adobe marker that states it replaces the tile's own hints.
        adobe = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00" + bytes([not rgb_coded])
        return cls(
            stored=bytes(tile[: 2 + sum(map(len, own))]),
            tables=b"".join([_START, adobe, *(s for s in others if s[1] < _JFIF)]),
            frame=frames[0],
            scan=own[-1],
            has_jfif=any(s[1] == _JFIF for s in others),
            has_restarts=any(s[1] == _RESTART_INTERVAL for s in others),
        )

    @property
    def size_px(self) -> tuple[int, int]:
        """The tile's width and height."""
        height, width = struct.unpack_from(">HH", self.frame, 5)
        return width, height

    @property
    def _unit_px(self) -> tuple[int, int]:
        """Width and height of a minimum coded unit."""
        sampling = self.frame[11::3]
        return 8 * max(1, *(s >> 4 for s in sampling)), 8 * max(1, *(s & 15 for s in sampling))

    @property
    def _units(self) -> int:
        return math.prod(math.ceil(side / unit) for side, unit in zip(self.size_px, self._unit_px, strict=True))

    def can_stack(self, tiles: Sequence[memoryview], reduction: int) -> bool:
        """Whether stacking gives exactly the pixels of decoding each tile alone."""
        unit_height_px = self._unit_px[1]
        # At full scale the decoder would smooth vertically subsampled chroma across the seams.
        seamless = self.size_px[1] % unit_height_px == 0 and unit_height_px <= 8 * min(reduction, 2)
        one_scan = self.frame[1] == _BASELINE and self.scan[4] == 3 and not self.has_restarts
        length = len(self.stored)
        return (
            seamless
            and one_scan
            and self._units < 1 << 16
            and all(tile[:length].tobytes() == self.stored and tile[-2:] == _END for tile in tiles)
        )

    def stream(self, tiles: Sequence[memoryview]) -> bytes:
        """One JPEG of the tiles, each below the last. Several must pass `can_stack`."""
        length = len(self.stored)
        if len(tiles) == 1:
            return b"".join([self.tables, self.frame, self.scan, tiles[0][length:]])
        frame = self.frame[:5] + struct.pack(">H", self.size_px[1] * len(tiles)) + self.frame[7:]
        parts: list[bytes | memoryview] = [self.tables, frame, b"\xff\xdd\x00\x04", self._units.to_bytes(2), self.scan]
        for i, tile in enumerate(tiles):
            parts += (tile[length:-2], _RESTARTS[i % 8])
        parts[-1] = _END
        return b"".join(parts)

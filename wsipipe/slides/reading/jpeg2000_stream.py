"""Makes a JPEG 2000 tile decode at half its size, by taking the finest wavelet level out of its header.

Where the coarse levels come first, they are a whole codestream of the smaller image, and a decoder ignores the rest.
imagecodecs has no option for this. Pillow's gives the same pixels, but takes 1.4 times as long.
"""

import struct
from typing import NamedTuple

_START = b"\xff\x4f\xff\x51"
_SIZE, _CODING, _COMPONENT_CODING, _QUANTISATION, _COMPONENT_QUANTISATION = 0x51, 0x52, 0x53, 0x5C, 0x5D
_COMMENT, _TILE_PART = 0x64, 0x90
_START_OF_DATA = b"\xff\x93"
_TILE_PART_BYTES = 12
_BY_LAYER, _BY_RESOLUTION = 0, (1, 2)  # orders of packets: LRCP; RLCP and RPCL
_WAVELET_AT = 9  # in the coding segment
_BANDS_IN_A_LEVEL = 3
_BYTES_OF_A_BAND = (1, 0, 2)  # by the style of quantisation


class Halved(NamedTuple):
    """A codestream, and whether its wavelet is the reversible 5/3 or else the 9/7."""

    stream: bytes
    is_reversible: bool


def _half_size(content: bytearray) -> bytearray:
    width, height, left, top, tile_width, tile_height, *tile_origin = struct.unpack_from(">8I", content, 2)
    if any((left, top, *tile_origin)) or tile_width < width or tile_height < height or width % 4 or height % 4:
        raise ValueError("not one tile of an even size")
    struct.pack_into(">8I", content, 2, *(width // 2, height // 2, 0, 0) * 2)
    return content


def _one_level_less(content: bytearray, *, style_at: int, levels_at: int) -> bytearray:
    content[levels_at] -= 1  # a ValueError if there is none
    has_precincts = content[style_at] & 1  # then a byte for each resolution ends the segment
    return content[:-1] if has_precincts else content


def _halved_segment(marker: int, content: bytearray) -> bytearray:
    if marker == _SIZE:
        return _half_size(content)
    if marker == _CODING:
        order, layers = struct.unpack_from(">BH", content, 1)
        if order not in _BY_RESOLUTION and (order, layers) != (_BY_LAYER, 1):
            raise ValueError("the levels are interleaved")
        return _one_level_less(content, style_at=0, levels_at=5)
    if marker == _COMPONENT_CODING:
        return _one_level_less(content, style_at=1, levels_at=2)
    if marker in (_QUANTISATION, _COMPONENT_QUANTISATION):
        style = content[marker == _COMPONENT_QUANTISATION] & 31
        return content[: len(content) - _BANDS_IN_A_LEVEL * _BYTES_OF_A_BAND[style]]
    if marker == _COMMENT:
        return content
    raise ValueError("a segment that may describe the finest level")


def halved(tile: bytes) -> Halved:
    """Raises ValueError if the tile is damaged, or must be decoded whole."""
    parts: list[bytes | bytearray] = [_START[:2]]
    at, is_reversible = tile.index(_START) + 2, False  # some writers wrap it in a JP2 file
    try:
        while (marker := tile[at + 1]) != _TILE_PART:
            end = at + 2 + int.from_bytes(tile[at + 2 : at + 4])
            content = _halved_segment(marker, bytearray(tile[at + 4 : end]))
            is_reversible |= marker == _CODING and bool(content[_WAVELET_AT])
            parts += (tile[at : at + 2], (len(content) + 2).to_bytes(2), content)
            at = end
    except (IndexError, struct.error) as error:
        raise ValueError("a header that ends early") from error
    # A tile's own header could overrule the main one, and a tile that is cut short must fail as it would whole.
    data_at, length = at + _TILE_PART_BYTES, int.from_bytes(tile[at + 6 : at + 10])
    if tile[data_at : data_at + 2] != _START_OF_DATA or at + length > len(tile):
        raise ValueError("not a plain, whole tile")
    return Halved(b"".join([*parts, tile[at:]]), is_reversible)

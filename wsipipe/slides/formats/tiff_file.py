"""Where a TIFF keeps its pixels, copied out of tifffile once so that threads can read by position."""

import logging
import os
import struct
import weakref
from functools import cached_property
from pathlib import Path

import numpy as np
import tifffile

from wsipipe.errors import SlideError
from wsipipe.user_files import changed_while_read

# Its remarks on odd tags do not name the file; what matters is raised here.
logging.getLogger("tifffile").setLevel(logging.CRITICAL)

_MAGIC_NUMBERS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_MAX_SKIPPED_BYTES = 1 << 16
_JPEG_2000 = (33003, 33004, 33005, 34712)  # compression codes


def truncated(path: Path) -> SlideError:
    """The error for a file that ends early."""
    return SlideError(f"{path} is truncated: it ends before its image data does. Copy or download it again.")


def blank_index(path: Path) -> SlideError:
    """The error for a page whose tags are missing."""
    return SlideError(f"{path} is damaged: the index of an image is blank, as after a broken copy. Copy it again.")


def is_blank(page: tifffile.TiffPage) -> bool:
    """Whether the page states no size, as when its tags were zeroed."""
    return not (page.imagewidth and page.imagelength)


class TiffImage:
    """One page of a TIFF. Its segments are tiles or strips."""

    def __init__(self, path: Path, page: tifffile.TiffPage) -> None:
        self.path, self.page = path, page
        # From the tag, because tifffile trims the padded width that Philips stores.
        self.width_px = int(page.tags[256].value)
        self.tile_px = (page.tilewidth, page.tilelength) if page.is_tiled else (page.imagewidth, page.rowsperstrip)
        self.offsets = np.array(page.dataoffsets, np.int64)
        self.byte_counts = np.array(page.databytecounts, np.int64)
        self.jpeg_tables = page.jpegtables or b""
        self.rgb_coded = page.photometric == tifffile.PHOTOMETRIC.RGB

    @property
    def has_plain_jpeg_tiles(self) -> bool:
        """Whether the direct reader can decode this page."""
        page = self.page
        return (
            page.is_tiled
            and (page.compression, page.planarconfig, page.samplesperpixel, page.bitspersample) == (7, 1, 3, 8)
            and page.photometric in (tifffile.PHOTOMETRIC.RGB, tifffile.PHOTOMETRIC.YCBCR)
            and all(side % 8 == 0 for side in self.tile_px)
        )

    @property
    def has_jpeg_2000_tiles(self) -> bool:
        """Whether the page may be decoded at a reduced size."""
        page = self.page
        is_rgb = (page.planarconfig, page.samplesperpixel, page.bitspersample) == (1, 3, 8)
        return page.is_tiled and is_rgb and page.compression in _JPEG_2000

    @cached_property
    def _descriptor(self) -> int:
        descriptor = os.open(self.path, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    def read_bytes(self, offset: int, count: int) -> memoryview:
        """Exactly `count` bytes of the file, from any thread."""
        content = os.pread(self._descriptor, count, offset)
        if len(content) < count:  # every segment lay inside the file when it was opened
            raise changed_while_read(self.path)
        return memoryview(content)

    def read_segments(self, first: int, count: int) -> list[memoryview]:
        """Neighbouring segments usually lie together in the file, and then take one read."""
        offsets, sizes = self.offsets[first : first + count].tolist(), self.byte_counts[first : first + count].tolist()
        extents = list(zip(offsets, sizes, strict=True))
        start, end = min(offsets), max(offset + size for offset, size in extents)
        if end - start > sum(sizes) + _MAX_SKIPPED_BYTES:
            return [self.read_bytes(offset, size) for offset, size in extents]
        span = self.read_bytes(start, end - start)
        return [span[offset - start : offset - start + size] for offset, size in extents]


def has_mislabelled_jpeg(page: tifffile.TiffPage) -> bool:
    """JFIF always means YCbCr. Some writers put it under an RGB tag, which OpenSlide would follow."""
    return page.photometric == tifffile.PHOTOMETRIC.RGB and page.is_jfif


def is_tiff(first_bytes: bytes) -> bool:
    """Classic or BigTIFF, in either byte order."""
    return first_bytes[:4] in _MAGIC_NUMBERS


def open_tiff(path: Path) -> tifffile.TiffFile:
    """Open a TIFF whose chain of directories is whole."""
    try:
        tiff = tifffile.TiffFile(path)
    except (tifffile.TiffFileError, struct.error) as error:
        raise truncated(path) from error
    try:
        pages = list(tiff.pages)
        # tifffile stops quietly at a directory that lies past the end, leaving a link that is not zero.
        tiff.filehandle.seek(tiff.pages.next_page_offset or 0)
        whole = bool(pages) and tiff.filehandle.read(4) == bytes(4)
    except (tifffile.TiffFileError, struct.error):
        whole = False
    if not whole:
        tiff.close()
        raise truncated(path)
    return tiff


def whole_image(path: Path, page: tifffile.TiffPage | tifffile.TiffFrame) -> TiffImage:
    """Locate a page's segments, all of which must lie inside the file."""
    if is_blank(page.aspage()):
        raise blank_index(path)
    image = TiffImage(path, page.aspage())
    offsets, counts = image.offsets, image.byte_counts
    complete = len(offsets) == len(counts) >= np.prod(page.chunked)
    if not complete or (offsets + counts).max() > page.parent.filehandle.size:
        raise truncated(path)
    return image

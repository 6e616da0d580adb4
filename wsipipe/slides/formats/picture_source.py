"""PNG and JPEG pictures. These formats cannot be read by window, so they are decoded whole on first use."""

import threading
from pathlib import Path

import numpy as np
from PIL import Image, ImageFile, JpegImagePlugin, PngImagePlugin

from wsipipe.errors import SlideError
from wsipipe.slides.formats.levels import Level
from wsipipe.slides.formats.resolution import microns_per
from wsipipe.slides.formats.source import CONVERT_HINT, Source, flatten_alpha, not_brightfield, padded_reader

MAX_PICTURE_PX = 400_000_000
_BLOCK_PX = 512
PICTURE_TYPES = {b"\x89PN": PngImagePlugin.PngImageFile, b"\xff\xd8\xff": JpegImagePlugin.JpegImageFile}
_limit_lock = threading.Lock()


def _open_header(path: Path, first_bytes: bytes) -> ImageFile.ImageFile:
    """Pillow's own, lower size limit is one for the whole process, so it is lifted only while the header is read."""
    with _limit_lock:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            return PICTURE_TYPES[first_bytes[:3]](path)
        finally:
            Image.MAX_IMAGE_PIXELS = limit


def open_picture_source(path: Path, first_bytes: bytes) -> Source:
    """`first_bytes` must start with a key of PICTURE_TYPES."""
    with _open_header(path, first_bytes) as header:
        (width, height), mode, info, kind = header.size, header.mode, header.info, str(header.format).lower()
    if mode not in ("RGB", "RGBA", "P"):
        if mode == "CMYK":
            raise SlideError(f"{path} is in an unsupported colour space (CMYK). {CONVERT_HINT}")
        raise not_brightfield(path, 1, 16 if mode.startswith("I") else 8)
    if width * height > MAX_PICTURE_PX:
        raise SlideError(f"{path} has {width * height:,} pixels; the limit is {MAX_PICTURE_PX:,}. {CONVERT_HINT}")
    decoded: list[Image.Image] = []
    lock = threading.Lock()

    def crop(rows: slice, columns: slice) -> np.ndarray:
        with lock:
            if not decoded:
                with _open_header(path, first_bytes) as picture:
                    try:
                        picture.load()
                    except OSError as error:
                        if error.errno:  # the disk's, and not the decoder's
                            raise
                        raise SlideError(f"{path} is truncated or damaged ({error}). Copy it again.") from error
                    decoded.append(picture)
        piece = decoded[0].crop((columns.start, rows.start, columns.stop, rows.stop))
        return flatten_alpha(np.asarray(piece.convert("RGBA") if piece.has_transparency_data else piece.convert("RGB")))

    dpi_x, dpi_y = info.get("dpi", (0, 0))
    inch_um, profile = microns_per("inch"), info.get("icc_profile")
    return Source(
        scanner=kind,
        levels=[Level(width, height, 1, _BLOCK_PX, _BLOCK_PX)],
        readers=[padded_reader(width, height, crop)],
        pixel_sizes=[(inch_um / float(dpi_x), inch_um / float(dpi_y))] if dpi_x and dpi_y else [],
        read_icc_profile=(lambda: profile) if profile else None,
    )

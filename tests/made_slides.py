"""Small made slides in the styles that scanners write."""

import io
import re
from typing import NamedTuple

import cv2
import imagecodecs
import numpy as np
import tifffile
from PIL import Image

GLASS = 243


class Style(NamedTuple):
    aperio: bool
    codec: str  # "rgb" and "ycbcr" are JPEG
    tile_px: int


APERIO = Style(True, "rgb", 240)
GENERIC = Style(False, "ycbcr", 256)
JPEG_2000 = Style(True, "jpeg2000", 256)


def textured(height, width, seed=0, colour=(205, 130, 185)):
    rng = np.random.default_rng(seed)
    coarse = rng.normal(0, 28, (height // 12 + 2, width // 12 + 2, 1)) + rng.normal(
        0, 5, (height // 12 + 2, width // 12 + 2, 3)
    )
    return cv2.resize((colour + coarse).clip(30, 235).astype(np.uint8), (width, height), interpolation=cv2.INTER_CUBIC)


def section(height=1100, width=1400, seed=0, lesion=None, margin=180):
    """Tissue on glass. `lesion` is the (x, y, side) of a dark, finely spotted square."""
    pixels = np.full((height, width, 3), GLASS, np.uint8)
    pixels[margin:-margin, margin:-margin] = textured(height - 2 * margin, width - 2 * margin, seed)
    if lesion:
        x, y, side = lesion
        pixels[y : y + side, x : x + side] = textured(2 * side, 2 * side, seed, (125, 70, 150))[::2, ::2]
    return pixels


def position_coded(height, width):
    """Red rises with x and green with y, so that a pixel says where it is."""
    y, x = np.indices((height, width))
    return np.dstack([150 + 80 * x / width, 60 + 80 * y / height, np.full(x.shape, 170)]).round().astype(np.uint8)


def encode_tile(pixels, style):
    if style.codec == "jpeg2000":
        return imagecodecs.jpeg2k_encode(pixels, level=38, codecformat="j2k")
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "JPEG", quality=80, keep_rgb=style.codec == "rgb")
    if style.codec == "ycbcr":
        return stream.getvalue()
    # As Aperio scanners write it: no Adobe marker and numbered components, so nothing in the tile says RGB.
    jpeg = re.sub(rb"\xff\xee\x00\x0eAdobe.{7}", b"", stream.getvalue(), count=1, flags=re.DOTALL)
    return re.sub(rb"\x03R(.{1,2})G(.{1,2})B", b"\x03\x00\\1\x01\\2\x02", jpeg, count=2, flags=re.DOTALL)


def write_levels(path, levels, style, mpp, description=None, **tags):
    """`levels` holds each level's (height, width) and its encoded tiles, in which b"" is a missing one."""
    if style.aperio:
        description = description or "Aperio Image Library\nmade" + (f"|MPP = {mpp}" if mpp else "")
    width = levels[0][0][1]
    with tifffile.TiffWriter(path, bigtiff=width > 30_000) as tiff:
        for shape, tiles in levels:
            per_cm = mpp and not style.aperio and 1e4 / mpp * shape[1] / width
            tiff.write(
                iter(tiles),
                shape=(*shape, 3),
                dtype="uint8",
                tile=(style.tile_px,) * 2,
                compression=33005 if style.codec == "jpeg2000" else "jpeg",
                photometric="rgb" if style.codec == "jpeg2000" else "ycbcr",
                subsampling={"rgb": (1, 1), "ycbcr": (2, 2)}.get(style.codec),
                description=description,
                subfiletype=int(shape[1] < width and not style.aperio),
                metadata=None,
                **({"resolution": (per_cm, per_cm), "resolutionunit": "centimeter"} if per_cm else {}) | tags,
            )
    if style.codec == "rgb":
        with tifffile.TiffFile(path, mode="r+b") as tiff:
            for page in tiff.pages:
                page.tags["PhotometricInterpretation"].overwrite(2)
    return path


def write_slide(path, pixels, style=APERIO, mpp=0.5, downsamples=(1, 4), missing=(), **options):
    """`missing` holds indices of level-0 tiles that are not stored."""
    path.parent.mkdir(parents=True, exist_ok=True)
    levels, side = [], style.tile_px
    for downsample in downsamples:
        height, width = (length // downsample for length in pixels.shape[:2])
        level = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)
        level = np.pad(level, ((0, -height % side), (0, -width % side), (0, 0)))  # black, as scanners may pad
        corners = [(y, x) for y in range(0, height, side) for x in range(0, width, side)]
        tiles = [encode_tile(np.ascontiguousarray(level[y : y + side, x : x + side]), style) for y, x in corners]
        levels.append(((height, width), [b"" if downsample == 1 and i in missing else t for i, t in enumerate(tiles)]))
    return write_levels(path, levels, style, mpp, **options)


def damage_tiles(path, indices, page=0):
    """Overwrite the start of these stored tiles."""
    with tifffile.TiffFile(path) as tiff:
        offsets = tiff.pages[page].dataoffsets
    with path.open("r+b") as file:
        for index in indices:
            file.seek(offsets[index])
            file.write(b"\x11\x00" * 8)

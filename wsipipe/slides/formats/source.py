"""What every slide format is reduced to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from wsipipe.errors import SlideError
from wsipipe.results import counted
from wsipipe.slides.formats.levels import WHITE, Level, RegionReader, Rgb
from wsipipe.slides.formats.resolution import PixelSize
from wsipipe.slides.formats.tiff_file import TiffImage

CONVERT_HINT = "Convert it to a tiled, pyramidal RGB OME-TIFF, for example with QuPath's convert-ome."


@dataclass(frozen=True)
class Source:
    """An open file: a reader for each of its levels, finest first, and what it says of itself."""

    scanner: str
    levels: list[Level]
    readers: list[RegionReader]
    # Wherever the file states one, the most trustworthy first
    pixel_sizes: Sequence[PixelSize] = ()
    objective_power: float | None = None
    # (x, y, width, height) of the scanned area, where that is less than the whole canvas
    bounds_px: tuple[int, int, int, int] | None = None
    # From points [N, 2] in nanometres from the centre of the glass to level-0 pixels, where the file tells how
    px_from_nm: Callable[[np.ndarray], np.ndarray] | None = None
    background: Rgb = WHITE
    read_icc_profile: Callable[[], bytes] | None = None
    # By level index: the pages whose JPEG tiles may be read directly
    jpeg_images: dict[int, TiffImage] = field(default_factory=dict)
    # And those whose JPEG 2000 tiles may be
    jpeg_2000_images: dict[int, TiffImage] = field(default_factory=dict)
    # What a user should know of how the file was read
    doubts: tuple[str, ...] = ()
    # Raised for a kind of file whose pixels an earlier wsipipe misread, so that only those slides are processed again
    reading_version: int = 1


def not_brightfield(path: Path, channels: int, bits: int) -> SlideError:
    """The error for an image that is not 8-bit RGB."""
    return SlideError(
        f"{path} holds {counted(channels, 'channel')} of {bits} bits, as fluorescence and greyscale scans "
        "do. Only 8-bit RGB brightfield slides are supported: export it as that if it is one, or leave it out."
    )


def other_planes(plane_count: int) -> tuple[str, ...]:
    """The doubt about a file with several focal planes or time points."""
    return (f"only the first of its {plane_count} planes was read",) if plane_count > 1 else ()


def padded_reader(width_px: int, height_px: int, crop: Callable[[slice, slice], np.ndarray]) -> RegionReader:
    """Make a reader from `crop(rows, columns)`, which need only serve pixels inside the image."""

    def read_region(x: int, y: int, width: int, height: int) -> np.ndarray:
        inside = crop(slice(y, min(y + height, height_px)), slice(x, min(x + width, width_px)))
        if inside.shape[:2] == (height, width):
            return np.ascontiguousarray(inside)
        return np.pad(inside, ((0, height - len(inside)), (0, width - inside.shape[1]), (0, 0)), constant_values=255)

    return read_region


def flatten_alpha(pixels: np.ndarray) -> np.ndarray:
    """Blend straight RGBA onto white."""
    if pixels.shape[2] == 3:
        return pixels
    return (255 - (255 - pixels[..., :3]).astype(np.uint16) * pixels[..., 3:4] // 255).astype(np.uint8)

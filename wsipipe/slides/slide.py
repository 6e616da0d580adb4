"""One interface for every format. Callers ask for a resolution; pyramid levels never leave this package."""

import io
import logging
import os
import struct
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Self

import cv2
import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from wsipipe.errors import SlideError
from wsipipe.resources import cpu_allowance
from wsipipe.slides.fingerprint import Stamp, require_stamp, unguarded_stamp
from wsipipe.slides.formats.opening import open_source
from wsipipe.slides.formats.resolution import stated_resolution
from wsipipe.slides.formats.source import CONVERT_HINT, Source
from wsipipe.slides.grid import DOWNSAMPLE_TOLERANCE
from wsipipe.slides.reading.jpeg_plane import JpegPlane, agrees_with_reference
from wsipipe.slides.reading.planes import Plane, RegionPlane
from wsipipe.slides.reading.windows import Block, Finish, plan_blocks, read_blocks
from wsipipe.user_files import Watchdog

log = logging.getLogger(__name__)

MAX_SIDE_PX = 2_000_000
# What the format libraries raise on a header that they cannot follow. XML's errors are SyntaxErrors.
_HEADER_ERRORS = (
    LookupError,
    ValueError,
    TypeError,
    AttributeError,
    ArithmeticError,
    RuntimeError,
    SyntaxError,
    struct.error,
)
_REDUCTIONS = (8, 4, 2, 1)  # the scales at which a JPEG decoder does less work


class Slide:
    """An open slide, safe to share between threads. Positions and sizes are in level-0 pixels of the full canvas.

    Use it in a `with` block, or call `close`. A copy in another process, forked or unpickled, opens the file anew.
    """

    def __init__(self, path: Path, source: Source, stamp: Stamp) -> None:
        self.path, self.stamp, self._absolute_path = path, stamp, path.absolute()
        self._open_source: Source | None = source
        self._process_id = os.getpid()
        self._watchdog = Watchdog(path)
        self.scanner = source.scanner
        self.size_px = (source.levels[0].width_px, source.levels[0].height_px)
        self.bounds_px = source.bounds_px or (0, 0, *self.size_px)
        self.resolution = stated_resolution(
            source.pixel_sizes, source.objective_power, source.scanner, max(self.bounds_px[2:])
        )
        self.px_from_nm = source.px_from_nm
        self.doubts, self.reading_version = source.doubts, source.reading_version
        self.has_icc_profile = source.read_icc_profile is not None
        self._trusted: dict[int, bool] = {}
        self._holds_ycbcr: dict[tuple[int, int], bool | None] = {}

    def __repr__(self) -> str:
        resolution = f"{self.mpp:.3g} µm/px" if self.mpp else "no resolution"
        state = "" if self._open_source else ", closed"
        width, height = self.size_px
        return f"Slide({str(self.path)!r}: {width:,} × {height:,} px, {resolution}, {self.scanner}{state})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Callable[[Path], "Slide"], tuple[Path]]:
        return open_slide, (self._absolute_path,)

    def close(self) -> None:
        """Let go of the files. A read that another thread has begun still finishes."""
        self._open_source = None

    @property
    def _source(self) -> Source:
        if self._open_source is None:
            raise SlideError(f"{self.path} has been closed. Open it again with open_slide.")
        if self._process_id != os.getpid():  # a fork would share its parent's positions in the files, and its locks
            self._open_source, self._process_id = open_slide(self._absolute_path)._source, os.getpid()
        return self._open_source

    @property
    def mpp(self) -> float | None:
        """Microns per level-0 pixel, if the file gives a plausible value."""
        return self.resolution.mpp

    def planes(self, downsample: float, *, by_wavelets: bool = False) -> Iterator[Plane]:
        """Yield the cheapest plane that is fine enough, and then the like from each finer level.

        `by_wavelets` reduces JPEG 2000 faster, to slightly other pixels than those that a slide's record has a hash of.
        """
        limit = max(1.0, downsample * DOWNSAMPLE_TOLERANCE)
        source = self._source
        for index, level in reversed(list(enumerate(source.levels))):
            if level.downsample > limit:
                continue
            reduction = next(r for r in _REDUCTIONS if level.downsample * r <= limit)
            if self._reads_directly(index):
                yield JpegPlane(level, reduction, source.jpeg_images[index], source.background)
            else:
                exact = RegionPlane(level, reduction, source.readers[index], source.background)
                yield self._by_wavelets(index, exact) if by_wavelets else exact

    def _by_wavelets(self, index: int, exact: RegionPlane) -> Plane:
        source = self._source
        if exact.reduction == 1 or (image := source.jpeg_2000_images.get(index)) is None:
            return exact
        from wsipipe.slides.reading.jpeg2000_plane import Jpeg2000Plane, holds_ycbcr

        level, key = source.levels[index], (index, exact.reduction)
        if key not in self._holds_ycbcr:
            self._holds_ycbcr[key] = self._watchdog.read(partial(holds_ycbcr, level, image, exact))
        return exact if (is_ycbcr := self._holds_ycbcr[key]) is None else Jpeg2000Plane(level, image, exact, is_ycbcr)

    def _reads_directly(self, index: int) -> bool:
        source = self._source
        if index in source.jpeg_images and index not in self._trusted:
            image, reference = source.jpeg_images[index], source.readers[index]
            self._trusted[index] = self._watchdog.read(
                partial(agrees_with_reference, source.levels[index], image, reference, source.background)
            )
            if not self._trusted[index]:
                log.debug("%s: directly read tiles differ from the general reader's, which takes over", self.path)
        return self._trusted.get(index, False)

    def plan_patches(
        self, coords: np.ndarray, size_level0_px: int, size_px: int, finish: Finish | None = None
    ) -> Iterator[Callable[[], Block]]:
        """Calls that read patches at about `size_px` or finer, on whole pixels and not yet resized."""
        plane = next(self.planes(size_level0_px / size_px, by_wavelets=True))
        origins = np.rint(coords / plane.downsample).astype(np.int64)
        return self.plan_windows(plane, origins, round(size_level0_px / plane.downsample), finish)

    def plan_windows(
        self, plane: Plane, origins_px: np.ndarray, side_px: int, finish: Finish | None
    ) -> Iterator[Callable[[], Block]]:
        """As `plan_blocks`. A read raises ReadError if the disk fails or stalls."""
        return (partial(self._watchdog.read, read) for read in plan_blocks(plane, origins_px, side_px, finish))

    def require_unchanged(self) -> None:
        """Raise ReadError if the file has changed since it was opened."""
        require_stamp(self.path, self.stamp)

    def read_patches(
        self, coords: ArrayLike, size_level0_px: int, size_px: int | None = None, threads: int | None = None
    ) -> np.ndarray:
        """Return uint8 [N, size_px, size_px, 3] for top-left corners [N, 2]. Missing areas are background."""
        side = size_px or size_level0_px
        corners = np.asarray(coords).reshape(-1, 2)
        patches = np.empty((len(corners), side, side, 3), np.uint8)
        reads = self.plan_patches(corners, size_level0_px, side, resizer(side))
        for block in read_blocks(reads, 1 if len(corners) == 1 else threads or cpu_allowance()):
            patches[block.indices] = block.pixels
        return patches

    def colour_correction(self) -> Finish | None:
        """Map patches through the embedded ICC profile to sRGB, if there is a profile."""
        from PIL import ImageCms

        if self._source.read_icc_profile is None:
            return None
        profile = io.BytesIO(self._source.read_icc_profile())
        transform = ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), "RGB", "RGB")

        def correct(patches: np.ndarray) -> np.ndarray:
            column = Image.fromarray(patches.reshape(-1, *patches.shape[2:]))
            return np.array(transform.apply(column)).reshape(patches.shape)

        return correct


def resizer(side_px: int) -> Finish:
    """A function from patches [n, side, side, 3] to [n, side_px, side_px, 3]."""

    def resize(patches: np.ndarray) -> np.ndarray:
        if patches.shape[1] == side_px:
            return patches
        method = cv2.INTER_AREA if patches.shape[1] > side_px else cv2.INTER_LINEAR
        return np.stack([cv2.resize(patch, (side_px, side_px), interpolation=method) for patch in patches])

    return resize


def open_slide(path: str | os.PathLike[str]) -> Slide:
    """Open a slide of any supported format, or raise a SlideError that says what is wrong with it."""
    path = Path(path)

    def open_file() -> Slide:
        before = unguarded_stamp(path)
        return Slide(path, open_source(path), before)

    try:
        slide = Watchdog(path).read(open_file)
    except _HEADER_ERRORS as error:
        log.debug("%s did not open", path, exc_info=error)
        raise SlideError(
            f"{path} has a header that is damaged, or of a kind that is not supported. Copy it again. If it opens in "
            f"a slide viewer: {CONVERT_HINT}"
        ) from error
    if max(slide.size_px) > MAX_SIDE_PX:
        raise SlideError(
            f"{path} is {max(slide.size_px):,} px long; the limit is {MAX_SIDE_PX:,}. Export a part of it."
        )
    return slide

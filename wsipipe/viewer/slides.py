"""The viewer's slides: their pixels, and the features that lie on them."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from wsipipe.errors import SlideError, WsipipeError
from wsipipe.slides.overview import read_region
from wsipipe.slides.slide import Slide
from wsipipe.steps.inference.placement import patches_on
from wsipipe.views.thumbnails import PATCH_PX, jpeg
from wsipipe.workspace.features import FeatureFile
from wsipipe.workspace.freshness import KnownSlide, mpp_of, replaced_slides
from wsipipe.workspace.inventory import Inventory

TILE_PX = 512
_TILE_QUALITY = 95
_OPEN_SLIDES = 12


class NotFoundError(WsipipeError):
    """The workspace has no such slide, or the slide no such tile, patch or layer."""


class PatchGrid(NamedTuple):
    """A slide's features, with their patches' corners [N, 2] and side in level-0 pixels."""

    file: FeatureFile
    coords: np.ndarray
    patch_px: int


class Slides:
    """Slides are looked up by id among the workspace's records, and only their pyramids are ever read."""

    def __init__(self, inventory: Inventory, set_names: list[str], set_of_slide: dict[str, str]) -> None:
        """A slide's features are from its set in `set_of_slide`, or else from the first of `set_names` to have it."""
        self._inventory, self._set_names, self._set_of_slide = inventory, set_names, set_of_slide
        self.records = inventory.records
        self._opened = lru_cache(_OPEN_SLIDES)(self._open)
        self.grid = lru_cache(_OPEN_SLIDES)(self._grid)

    def known(self, slide_id: str) -> KnownSlide:
        """Its record."""
        if slide_id not in self.records:
            raise NotFoundError(f"The workspace has no slide file for {slide_id}. Start the viewer with --slides DIR.")
        return KnownSlide(self._inventory.space, self.records[slide_id])

    def _open(self, slide_id: str) -> Slide:
        known = self.known(slide_id)
        if replaced_slides(known.workspace, [known.record]):
            raise SlideError(f"{known.path} has changed since it was processed. Process it again.")
        return known.open()

    def open(self, slide_id: str) -> Slide:
        """It stays open for a while."""
        return self._opened(slide_id)

    def mpp(self, slide_id: str) -> float | None:
        """Of level 0."""
        return mpp_of(self.records[slide_id], self.open(slide_id))

    def file(self, slide_id: str, like: str | None = None) -> FeatureFile | None:
        """Its current features, if they have places and can be compared with those of the slide `like`."""
        record, own_set = self.records[slide_id], self._set_of_slide.get(slide_id)
        for name in [own_set] if own_set else self._set_names:
            if name in self._inventory.recipes:
                features = self._inventory.feature_set(name)
                file = features.file(record.name if features.is_imported else slide_id, record, verify=False)
                if file and file.header.has_coordinates:
                    # All of one model's sets are of one encoder.
                    is_comparable = len(self._set_names) == 1 or not like or self._is_of_one_set(file, like)
                    return file if is_comparable else None
        return None

    def _is_of_one_set(self, file: FeatureFile, slide_id: str) -> bool:
        return file.path.parent == self.grid(slide_id).file.path.parent

    def _grid(self, slide_id: str) -> PatchGrid:
        slide = self.open(slide_id)
        if file := self.file(slide_id):
            return PatchGrid(file, *patches_on(self.records[slide_id], slide, file))
        raise NotFoundError("This slide has no features with coordinates. Run `wsipipe heatmap` or `extract` on it.")

    def tile(self, slide_id: str, halvings: int, column: int, row: int) -> bytes:
        """A JPEG of up to TILE_PX a side, at level 0's size halved `halvings` times."""
        slide = self.open(slide_id)
        left, top, width, height = slide.bounds_px
        span = TILE_PX << min(halvings, max(width, height).bit_length())
        if column * span >= width or row * span >= height:
            raise NotFoundError("The tile lies outside the slide.")
        x, y = column * span, row * span
        bounds = (left + x, top + y, min(span, width - x), min(span, height - y))
        return jpeg(read_region(slide, bounds, span // TILE_PX, threads=1), _TILE_QUALITY)

    def patch(self, slide_id: str, row: int) -> bytes:
        """A JPEG of the patch in this row of its features."""
        grid = self.grid(slide_id)
        return self.patch_among(slide_id, grid.coords, grid.patch_px, row)

    def patch_among(self, slide_id: str, corners: np.ndarray, patch_px: int, row: int) -> bytes:
        """A JPEG of the patch in this row of `corners`."""
        if row >= len(corners):
            raise NotFoundError("There is no such patch.")
        return jpeg(self.open(slide_id).read_patches(corners[row], patch_px, PATCH_PX, threads=1)[0])

    def box(self, slide_id: str, corner: np.ndarray, side_px: int) -> list[int]:
        """x, y, width and height on the page, whose origin is the corner of the scanned area."""
        return [*(corner - self.open(slide_id).bounds_px[:2]).tolist(), side_px, side_px]

"""What the viewer shows of one slide: its pixels at any zoom, and a model's maps over them."""

import threading
from functools import lru_cache
from typing import Any, NamedTuple

import cv2
import numpy as np

from wsipipe.errors import SlideError, WsipipeError
from wsipipe.results import Maps
from wsipipe.slides.overview import read_region
from wsipipe.slides.slide import Slide
from wsipipe.steps.inference.model import Model
from wsipipe.steps.inference.placement import Placement, place
from wsipipe.steps.inference.scoring import Scoring
from wsipipe.viewer.slide_list import current_predictions, list_slides
from wsipipe.views.heatmaps.score_grid import ScoreGrid, evidence_limit, most_attended, score_grid
from wsipipe.views.verdict import evidence_names, verdict
from wsipipe.workspace.arrays import read_arrays
from wsipipe.workspace.freshness import KnownSlide, mpp_of, replaced_slides
from wsipipe.workspace.inventory import Inventory
from wsipipe.workspace.layout import Workspace
from wsipipe.workspace.predictions import Prediction, heatmap_results

TILE_PX = 512
_OPEN_SLIDES = 6
_PATCH_PX = 128


class NotFoundError(WsipipeError):
    """The workspace has no such slide, or the slide no such tile or layer."""


class _Heatmap(NamedTuple):
    placed: Placement
    grid: ScoreGrid
    prediction: Prediction
    attention: np.ndarray
    evidence: np.ndarray

    @property
    def top_corners(self) -> np.ndarray:
        return most_attended(self.placed.coords, self.placed.patch_px, self.attention)


def _encoded(suffix: str, pixels: np.ndarray) -> bytes:
    conversion = cv2.COLOR_RGB2BGR if pixels.shape[2] == 3 else cv2.COLOR_RGBA2BGRA
    return cv2.imencode(suffix, cv2.cvtColor(pixels, conversion))[1].tobytes()


class Browser:
    """Slides are looked up by id among the workspace's records, and only their pyramids are ever read."""

    def __init__(self, space: Workspace, model: Model | None) -> None:
        self._space, self.model = space, model
        inventory = Inventory(space)
        self._records = inventory.records
        self._predictions = current_predictions(model, inventory) if model else {}
        self.rows = list_slides(model, inventory, self._predictions.values())
        self._lock = threading.Lock()
        self._slide = lru_cache(_OPEN_SLIDES)(self._open)
        self._cached_maps = lru_cache(_OPEN_SLIDES)(self._make_maps)

    def _known(self, slide_id: str) -> KnownSlide:
        if slide_id not in self._records:
            raise NotFoundError(f"The workspace has no slide file for {slide_id}. Start the viewer with --slides DIR.")
        return KnownSlide(self._space, self._records[slide_id])

    def _open(self, slide_id: str) -> Slide:
        known = self._known(slide_id)
        if replaced_slides(self._space, [known.record]):
            raise SlideError(f"{known.path} has changed since it was processed. Process it again.")
        return known.open()

    def _maps(self, slide_id: str) -> _Heatmap:
        with self._lock:
            return self._cached_maps(slide_id)

    def _make_maps(self, slide_id: str) -> _Heatmap:
        """From the stored heatmap, which may be a finer one; else from the features."""
        if self.model is None:
            raise NotFoundError("There is no model yet. Run `wsipipe train`.")
        known, listed = self._known(slide_id), self._predictions.get(slide_id)
        is_of_another_set = listed and listed.features not in ("", self.model.card.recipe.features.name)
        scoring = Scoring(self._space, self.model, listed.features if listed and is_of_another_set else None)
        subject = scoring.stored(known.record.name, known)
        if not subject.file:
            raise NotFoundError("This slide has no features for the model. Run `wsipipe heatmap` on it.")
        scoring.gather([subject])
        placed, heatmaps = place(known, subject.file), heatmap_results(self._space.heatmaps_folder(scoring.model.name))
        header = heatmaps.header(slide_id)
        if header and header.prediction.key == scoring.key(subject) and heatmaps.is_intact(slide_id, header):
            stored = read_arrays(heatmaps.path(slide_id), "coords", "attention", "evidence", header=header)
            placed, prediction = placed._replace(coords=stored["coords"]), header.prediction
            maps = Maps(stored["attention"], stored["evidence"])
        else:
            prediction, maps = scoring.explain(subject)
        grid = score_grid(placed.coords, placed.patch_px, placed.slide.size_px)
        return _Heatmap(placed, grid, prediction, maps.attention, maps.evidence)

    def describe(self, slide_id: str) -> dict[str, Any]:
        """Positions are in level-0 pixels from the corner of the scanned area."""
        slide = self._slide(slide_id)
        corner, (width, height) = np.array(slide.bounds_px[:2]), slide.bounds_px[2:]
        mpp = mpp_of(self._records[slide_id], slide)
        facts = {"width": width, "height": height, "mpp": mpp, "tilePx": TILE_PX}
        try:
            maps = self._maps(slide_id)
        except WsipipeError as error:
            return facts | {"summary": str(error), "layers": [], "top": []}
        assert self.model
        target, grid, score = self.model.target, maps.grid, maps.prediction.score
        layers = [{"name": "Attention", "low": "lowest rank", "high": "highest rank"}]
        for name, values in zip(evidence_names(target), maps.evidence.T, strict=True):
            limit = f"{evidence_limit(values):.2g}"
            layers.append({"name": f"Evidence: {name}", "low": f"against, −{limit}", "high": f"for, +{limit}"})
        return facts | {
            "summary": f"{verdict(target, score.scores, score.class_shares)}; {self.model.basis_text(maps.prediction)}",
            "layers": layers,
            "mapBox": [*(grid.origin_px - corner).tolist(), *(side * grid.cell_px for side in grid.shape[::-1])],
            "top": (maps.top_corners - corner).tolist(),
            "patchPx": maps.placed.patch_px,
        }

    def tile(self, slide_id: str, halvings: int, column: int, row: int) -> bytes:
        """A JPEG of up to TILE_PX a side, at level 0's size halved `halvings` times."""
        slide = self._slide(slide_id)
        left, top, width, height = slide.bounds_px
        span = TILE_PX << min(halvings, max(width, height).bit_length())
        if column * span >= width or row * span >= height:
            raise NotFoundError("The tile lies outside the slide.")
        x, y = column * span, row * span
        bounds = (left + x, top + y, min(span, width - x), min(span, height - y))
        return _encoded(".jpg", read_region(slide, bounds, span // TILE_PX, threads=1))

    def overlay(self, slide_id: str, layer: int) -> bytes:
        """One pixel for each cell. Layer 0 is attention, and the rest are the evidence."""
        maps = self._maps(slide_id)
        if layer > maps.evidence.shape[1]:
            raise NotFoundError("There is no such layer.")
        grid = maps.grid
        colours = (
            grid.evidence_colours(maps.evidence[:, layer - 1]) if layer else grid.attention_colours(maps.attention)
        )
        return _encoded(".png", grid.picture(colours, *map(np.arange, grid.shape)))

    def patch(self, slide_id: str, rank: int) -> bytes:
        """A JPEG of one of the most attended patches, counting from 0."""
        maps = self._maps(slide_id)
        corner = maps.top_corners[rank : rank + 1]
        if not len(corner):
            raise NotFoundError("There is no such patch.")
        (pixels,) = self._slide(slide_id).read_patches(corner, maps.placed.patch_px, _PATCH_PX, threads=1)
        return _encoded(".jpg", pixels)

"""What the viewer shows of one slide: the model's answer and its maps."""

import threading
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any, NamedTuple

import cv2
import numpy as np

from wsipipe.errors import WsipipeError
from wsipipe.results import Maps
from wsipipe.steps.inference.model import Model
from wsipipe.steps.inference.placement import patches_on
from wsipipe.steps.inference.scoring import Scoring
from wsipipe.viewer.alike import AlikePatches
from wsipipe.viewer.review import Draft, Review
from wsipipe.viewer.slide_list import SlideList
from wsipipe.viewer.slides import TILE_PX, NotFoundError, Slides
from wsipipe.viewer.tissue_patterns import TissuePatterns
from wsipipe.views.exhibits.palette import PATTERN_COLOURS
from wsipipe.views.heatmaps.score_grid import ScoreGrid, evidence_limit, score_grid, top_rows
from wsipipe.views.verdict import evidence_names
from wsipipe.workspace.explanations import read_explanation
from wsipipe.workspace.inventory import Inventory
from wsipipe.workspace.layout import Workspace
from wsipipe.workspace.predictions import heatmap_results, read_maps

_KEPT_MAPS = 6


class _Heatmap(NamedTuple):
    """Its patches may be finer than those of the slide's features."""

    coords: np.ndarray
    patch_px: int
    cells: ScoreGrid
    maps: Maps

    @property
    def top_corners(self) -> np.ndarray:
        return self.coords[top_rows(self.coords, self.patch_px, self.maps.attention)]


class Browser:
    """Answers the page's requests. Positions are in level-0 pixels from the corner of the scanned area."""

    def __init__(self, space: Workspace, model: Model | None) -> None:
        self.space, self.model, inventory = space, model, Inventory(space)
        self.listed, self.review = SlideList(model, inventory), Review(space, model)
        set_names = [model.card.recipe.features.name] if model else list(inventory.recipes)
        self.slides = Slides(inventory, set_names, self.listed.feature_sets)
        explanation = model and read_explanation(folder := space.explanation_folder(model.name), model.card.key)
        self._patterns = TissuePatterns(folder, explanation) if explanation else None
        self.alike = AlikePatches(self.slides, self._patterns)
        self._lock = threading.Lock()
        self._cached_heatmap = lru_cache(_KEPT_MAPS)(self._make_heatmap)
        self._scoring = lru_cache(partial(Scoring, space))

    def _heatmap(self, slide_id: str) -> _Heatmap:
        with self._lock:
            return self._cached_heatmap(slide_id)

    def _make_heatmap(self, slide_id: str) -> _Heatmap:
        """From the stored heatmap, which may be a finer one; else from the features."""
        if self.model is None:
            raise NotFoundError("There is no model yet. Run `wsipipe train`.")
        known, set_name = self.slides.known(slide_id), self.listed.feature_sets.get(slide_id, "")
        scoring = self._scoring(
            self.model, None if set_name in ("", self.model.card.recipe.features.name) else set_name
        )
        subject = scoring.stored(known.record.name, known)
        if not subject.file:
            raise NotFoundError("This slide has no features for the model. Run `wsipipe heatmap` on it.")
        scoring.gather([subject])
        slide, heatmaps = self.slides.open(slide_id), heatmap_results(self.space.heatmaps_folder(self.model.name))
        coords, patch_px = patches_on(known.record, slide, subject.file)
        header = heatmaps.header(slide_id)
        if header and scoring.is_current(header.prediction, subject) and heatmaps.is_intact(slide_id, header):
            coords, maps = read_maps(heatmaps.path(slide_id), header)
            prediction = header.prediction
        else:
            prediction, maps = scoring.explain(subject)
        self.listed.complete(slide_id, prediction)
        return _Heatmap(coords, patch_px, score_grid(coords, patch_px, slide.size_px), maps)

    def _require_listed(self, slide_id: str) -> None:
        if slide_id not in self.listed:
            raise NotFoundError(f"The workspace has no slide {slide_id}.")

    def describe(self, slide_id: str) -> dict[str, Any]:
        """As much as can be had, and the `problem` that stopped the rest."""
        self._require_listed(slide_id)
        facts: dict[str, Any] = {"layers": [], "top": []}
        try:
            width, height = self.slides.open(slide_id).bounds_px[2:]
            facts |= {"width": width, "height": height, "mpp": self.slides.mpp(slide_id), "tilePx": TILE_PX}
            heatmap = self._heatmap(slide_id)
            facts["top"] = [self.slides.box(slide_id, corner, heatmap.patch_px) for corner in heatmap.top_corners]
            facts["layers"] += self._layers(slide_id, heatmap)
        except (WsipipeError, OSError) as error:
            facts["problem"] = str(error)
        return facts | {"row": self.listed[slide_id], "details": self.listed.details(slide_id)}

    def _layers(self, slide_id: str, heatmap: _Heatmap) -> Iterator[dict[str, Any]]:
        assert self.model
        box = self._box_of(slide_id, heatmap.cells)
        yield {"name": "Attention", "kind": "attention", "box": box, "ends": ["lowest rank", "highest rank"]}
        for name, values in zip(evidence_names(self.model.target), heatmap.maps.evidence.T, strict=True):
            limit = f"{evidence_limit(values):.2g}"
            ends = [f"against, −{limit}", f"for, +{limit}"]
            yield {"name": f"Evidence: {name}", "kind": "evidence", "box": box, "ends": ends}
        if self._patterns:
            cells, patterns = self._pattern_cells(slide_id)
            legend = [
                {"number": number, "colour": PATTERN_COLOURS[number], "title": self._patterns.titles[number]}
                for number in np.unique(patterns).tolist()
            ]
            yield {"name": "Patterns", "kind": "patterns", "box": self._box_of(slide_id, cells), "patterns": legend}

    def _box_of(self, slide_id: str, cells: ScoreGrid) -> list[int]:
        x, y = self.slides.box(slide_id, np.array(cells.origin_px), 0)[:2]
        return [x, y, cells.shape[1] * cells.cell_px, cells.shape[0] * cells.cell_px]

    def _pattern_cells(self, slide_id: str) -> tuple[ScoreGrid, np.ndarray]:
        if self._patterns is None:
            raise NotFoundError("There is no such layer.")
        grid = self.slides.grid(slide_id)
        cells = score_grid(grid.coords, grid.patch_px, self.slides.open(slide_id).size_px)
        return cells, self._patterns.of(slide_id, grid.file)

    def overlay(self, slide_id: str, layer: int, only_pattern: int | None = None) -> bytes:
        """A PNG with a pixel for each cell. The layers are the attention, each evidence, and the patterns."""
        _, _, cells, (attention, evidence) = self._heatmap(slide_id)
        if layer <= evidence.shape[1]:
            colours = cells.evidence_colours(evidence[:, layer - 1]) if layer else cells.attention_colours(attention)
        elif layer == evidence.shape[1] + 1:
            cells, patterns = self._pattern_cells(slide_id)
            colours = cells.pattern_colours(patterns, only_pattern)
        else:
            raise NotFoundError("There is no such layer.")
        pixels = cells.picture(colours, *map(np.arange, cells.shape))
        return cv2.imencode(".png", cv2.cvtColor(pixels, cv2.COLOR_RGBA2BGRA))[1].tobytes()

    def top_patch(self, slide_id: str, rank: int) -> bytes:
        """A JPEG of one of the most attended patches, counting from 0."""
        heatmap = self._heatmap(slide_id)
        return self.slides.patch_among(slide_id, heatmap.top_corners, heatmap.patch_px, rank)

    def mark(self, draft: Draft) -> None:
        """Store what was said of a listed slide."""
        self._require_listed(draft.slide_id)
        self.review.save(draft, self.listed[draft.slide_id])

"""Writes one slide's heatmap files."""

from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from wsipipe.cohort.metrics import binary_auc
from wsipipe.results import Target, decide
from wsipipe.slides.overview import read_region
from wsipipe.stages.model import Model
from wsipipe.stages.placement import Placement
from wsipipe.views.heatmap_exports import geojson, write_ome_zarr
from wsipipe.views.heatmap_picture import MAX_EVIDENCE_PANELS, Scene, draw_heatmap
from wsipipe.views.score_grid import most_attended, ranks, score_grid
from wsipipe.views.verdict import BASES, evidence_names, label_text, verdict
from wsipipe.workspace.files import atomic
from wsipipe.workspace.predictions import HeatmapHeader, Prediction
from wsipipe.workspace.results import ResultFolder

if TYPE_CHECKING:
    from wsipipe.stages.ensemble import Maps

_TOP_PATCH_PX = 256
_TUMOUR_SHARE = 0.5


def _subtitle(model: Model, prediction: Prediction) -> str:
    label = label_text(model.target, prediction.labelled)
    remarks = [f"Model {model.name}", BASES[prediction.basis], label and f"label: {label}"]
    remarks += ["UNLIKE THE TRAINING SET"] * (prediction.score.novelty > 1)
    return " · ".join([*filter(None, remarks), "for research only"])


def _shown_columns(target: Target, prediction: Prediction) -> list[int]:
    """Of two classes, evidence for one is evidence against the other. Of many, the likeliest are shown."""
    if len(target.classes) <= 2:
        return [len(target.classes) // 2]
    return sorted(np.argsort(prediction.score.scores)[-MAX_EVIDENCE_PANELS:].tolist())


def _localisation(annotations: Path, placed: Placement, maps: "Maps", column: int) -> dict[str, float | None]:
    from wsipipe.slides.annotations import read_annotations  # shapely is slow to import
    from wsipipe.slides.regions import covered_share

    areas = read_annotations(annotations, placed.slide.bounds_px[:2])
    shares = covered_share(areas, placed.coords, placed.patch_px)
    # Patches that only touch the outline are neither tumour nor clear of it.
    tumour = shares >= min(_TUMOUR_SHARE, max(float(shares.max()), 1e-6))
    judged = tumour | (shares == 0)
    scores = {"attention": maps.attention, "evidence": maps.evidence[:, column]}
    return {name: binary_auc(values[judged], tumour[judged]) for name, values in scores.items()}


class Drawing:
    def __init__(self, folder: ResultFolder[HeatmapHeader], model: Model, picture_px: int) -> None:
        self._folder, self._model, self._picture_px = folder, model, picture_px

    def read_thumbnail(self, placed: Placement, threads: int) -> np.ndarray:
        bounds = placed.slide.bounds_px
        return read_region(placed.slide, bounds, max(bounds[2:]) / self._picture_px, threads)

    def write(
        self,
        key: str,
        placed: Placement,
        thumbnail: np.ndarray,
        prediction: Prediction,
        maps: "Maps",
        annotations: Path | None,
    ) -> HeatmapHeader:
        (slide, mpp, coords, patch_px), target = placed, self._model.target
        slide_id, score, names = prediction.slide_id, prediction.score, evidence_names(target)
        shown = _shown_columns(target, prediction)
        scored = shown[0] if len(shown) == 1 else int(decide(score.scores, score.class_shares))
        header = HeatmapHeader(
            key=key,
            patch_count=len(coords),
            patch_size_level0=patch_px,
            prediction=prediction,
            localisation=_localisation(annotations, placed, maps, scored) if annotations else {},
        )
        grid, top = score_grid(coords, patch_px, slide.size_px), most_attended(coords, patch_px, maps.attention)
        scene = Scene(
            title=f"{slide_id}: {verdict(target, score.scores, score.class_shares)}",
            subtitle=_subtitle(self._model, prediction),
            thumbnail=thumbnail,
            origin_px=slide.bounds_px[:2],
            downsample=max(slide.bounds_px[2:]) / self._picture_px,
            mpp=mpp,
            grid=grid,
            attention=maps.attention,
            evidence={names[column]: maps.evidence[:, column] for column in shown},
            evidence_unit=" log-odds" if target.classes else "",
            top_patches=list(slide.read_patches(top, patch_px, _TOP_PATCH_PX, threads=1)),
            top_corners=top,
            patch_px=patch_px,
        )
        measurements = {"attention": maps.attention, "attention rank": ranks(maps.attention)}
        measurements |= {f"evidence: {name}": values for name, values in zip(names, maps.evidence.T, strict=True)}
        tiles = geojson(coords - slide.bounds_px[:2], patch_px, maps.attention, measurements)
        files = {".png": draw_heatmap(scene), ".geojson": tiles}
        slide.require_unchanged()
        # All three are finished before any replaces an earlier one, and the HDF5 file that vouches for them comes last.
        with ExitStack() as replacing:
            for suffix, content in files.items():
                replacing.enter_context(atomic(self._folder.path(slide_id, suffix))).write_bytes(content)
            write_ome_zarr(
                replacing.enter_context(atomic(self._folder.path(slide_id, ".ome.zarr"))),
                slide_id,
                grid,
                mpp,
                measurements,
            )
        self._folder.write(slide_id, header, {"coords": coords, "attention": maps.attention, "evidence": maps.evidence})
        return header

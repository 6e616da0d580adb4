"""Writes each slide's heatmap files."""

import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from wsipipe.recipes import digest
from wsipipe.results import Maps, Target
from wsipipe.slides.fingerprint import whole_hash
from wsipipe.slides.overview import read_region
from wsipipe.steps.annotation_files import AnnotationFolder
from wsipipe.steps.inference.judged_maps import carry_judgement
from wsipipe.steps.inference.model import Model
from wsipipe.steps.inference.placement import Placement, place
from wsipipe.steps.inference.scoring import Scoring
from wsipipe.steps.inference.subject import Subject
from wsipipe.views.heatmaps.exports import geojson, write_ome_zarr
from wsipipe.views.heatmaps.picture import MAX_EVIDENCE_PANELS, Scene, draw_heatmap
from wsipipe.views.heatmaps.score_grid import ranks, score_grid, top_rows
from wsipipe.views.verdict import evidence_names, label_text, verdict
from wsipipe.workspace.batch import for_each_slide
from wsipipe.workspace.features import FeatureFile
from wsipipe.workspace.files import atomic
from wsipipe.workspace.outcome import Outcome
from wsipipe.workspace.predictions import HeatmapHeader, Prediction
from wsipipe.workspace.result_folder import ResultFolder

_TOP_PATCH_PX = 256
_PIXELS_IN_FLIGHT = 40_000_000


def _subtitle(model: Model, prediction: Prediction) -> str:
    remarks = [f"Model {model.name}", model.basis_text(prediction)]
    if label := label_text(model.target, prediction.labelled):
        remarks.append(f"label: {label}")
    if prediction.score.is_unlike_training:
        remarks.append("UNLIKE THE TRAINING SET")
    return " · ".join([*remarks, "for research only"])


def _shown_columns(target: Target, prediction: Prediction) -> list[int]:
    """Of two classes, evidence for one is evidence against the other. Of many, the likeliest are shown."""
    if len(target.classes) <= 2:
        return [len(target.classes) // 2]
    return sorted(np.argsort(prediction.score.scores)[-MAX_EVIDENCE_PANELS:].tolist())


class Drawing:
    """Draws a model's heatmaps into one folder."""

    def __init__(
        self,
        scoring: Scoring,
        folder: ResultFolder[HeatmapHeader],
        picture_px: int,
        annotations: AnnotationFolder | None,
    ) -> None:
        self._scoring, self._model, self._folder = scoring, scoring.model, folder
        self._picture_px, self._annotations = picture_px, annotations
        self._one_at_a_time = threading.Lock()  # the model uses every core itself

    def draw_all(
        self, subjects: Sequence[Subject], finer: Mapping[str, FeatureFile], threads: int, outcome: Outcome
    ) -> list[tuple[Subject, HeatmapHeader]]:
        """Draw those that are not up to date. `finer` has the features of overlapping patches, by slide id."""
        workers = max(1, min(threads, len(subjects), _PIXELS_IN_FLIGHT // self._picture_px**2))

        def draw(subject: Subject) -> tuple[HeatmapHeader, bool]:
            return self._draw(subject, finer.get(subject.slide_id), max(1, threads // workers))

        drawn = []
        for subject, (header, reused) in for_each_slide("Drawing", subjects, draw, outcome, workers):
            outcome.count(subject.slide_id, reused=reused)
            drawn.append((subject, header))
        return drawn

    def _draw(self, subject: Subject, finer: FeatureFile | None, threads: int) -> tuple[HeatmapHeader, bool]:
        """The header, and whether the stored heatmap was kept."""
        assert subject.slide and subject.file
        file, folder = finer or subject.file, self._folder
        keys, stored = self._keys(subject, file), folder.header(subject.slide_id)
        if (
            stored
            and stored.key in keys
            and self._scoring.is_current(stored.prediction, subject)
            and stored.prediction.labelled == subject.labelled
            and folder.is_intact(subject.slide_id, stored)
        ):
            return stored, True

        placed = place(subject.slide, file)
        with ThreadPoolExecutor(1) as beside:  # decoding overlaps the first slide's import of torch
            thumbnail = beside.submit(
                read_region, placed.slide, placed.slide.bounds_px, self._downsample(placed), threads
            )
            with self._one_at_a_time:
                prediction, maps = self._scoring.explain(subject, finer)
        header = HeatmapHeader(
            key=keys[0], patch_count=len(placed.coords), patch_size_level0=placed.patch_px, prediction=prediction
        )
        arrays = {"coords": placed.coords, "attention": maps.attention, "evidence": maps.evidence}
        if stored and stored.is_judged:
            header, arrays = carry_judgement(folder, stored, header, arrays)
        self._write(header, placed, self._scene(placed, thumbnail.result(), prediction, maps), maps, arrays)
        return header, False

    def _keys(self, subject: Subject, file: FeatureFile) -> list[str]:
        """The heatmap's key, and then the one that it had while its annotations were part of it."""
        assert subject.slide
        scored, inputs = self._scoring.key(subject), (file.header.key, subject.slide.record.key(self._folder.folder))
        keys = [digest(scored, self._picture_px, (*inputs, None))]
        if self._annotations:
            outline = self._annotations.file_of(subject.name)
            keys.append(digest(scored, self._picture_px, (*inputs, outline and whole_hash(outline)), "lesions"))
        return keys

    def _downsample(self, placed: Placement) -> float:
        return max(placed.slide.bounds_px[2:]) / self._picture_px

    def _scene(self, placed: Placement, thumbnail: np.ndarray, prediction: Prediction, maps: Maps) -> Scene:
        slide, mpp, coords, patch_px = placed
        target, score = self._model.target, prediction.score
        names, top_corners = evidence_names(target), coords[top_rows(coords, patch_px, maps.attention)]
        return Scene(
            title=f"{prediction.slide_id}: {verdict(target, score.scores, score.class_shares)}",
            subtitle=_subtitle(self._model, prediction),
            thumbnail=thumbnail,
            origin_px=slide.bounds_px[:2],
            downsample=self._downsample(placed),
            mpp=mpp,
            grid=score_grid(coords, patch_px, slide.size_px),
            attention=maps.attention,
            evidence={names[column]: maps.evidence[:, column] for column in _shown_columns(target, prediction)},
            evidence_unit=" log-odds" if target.classes else "",
            top_patches=list(slide.read_patches(top_corners, patch_px, _TOP_PATCH_PX, threads=1)),
            top_corners=top_corners,
            patch_px=patch_px,
        )

    def _write(
        self, header: HeatmapHeader, placed: Placement, scene: Scene, maps: Maps, arrays: dict[str, np.ndarray]
    ) -> None:
        slide, mpp, coords, patch_px = placed
        slide_id, names = header.prediction.slide_id, evidence_names(self._model.target)
        measurements = {"attention": maps.attention, "attention rank": ranks(maps.attention)}
        measurements |= {f"evidence: {name}": values for name, values in zip(names, maps.evidence.T, strict=True)}
        for_qupath = geojson(coords - slide.bounds_px[:2], patch_px, maps.attention, measurements)
        picture = draw_heatmap(scene)
        slide.require_unchanged()
        # All three are finished before any replaces an earlier one, and the HDF5 file that vouches for them comes last.
        with ExitStack() as replacing:

            def new(suffix: str) -> Path:
                return replacing.enter_context(atomic(self._folder.path(slide_id, suffix)))

            new(".png").write_bytes(picture)
            new(".geojson").write_bytes(for_qupath)
            write_ome_zarr(new(".ome.zarr"), slide_id, scene.grid, mpp, measurements)
        self._folder.write(slide_id, header, arrays)

"""The index of a folder of heatmaps. Each heatmap stores its own part, so the page is built without any slide."""

from contextlib import suppress

import msgspec
import numpy as np

from wsipipe.errors import SlideError
from wsipipe.results import Maps, Target, decide
from wsipipe.steps.inference.current import still_current
from wsipipe.steps.inference.placement import Placement
from wsipipe.steps.inference.scoring import Scoring
from wsipipe.steps.inference.standings import Standings
from wsipipe.views.heatmaps.index import MOST_PICTURED, BestPatch, Glimpse, IndexEntry, index_page
from wsipipe.views.heatmaps.picture import Scene, draw_preview
from wsipipe.views.heatmaps.score_grid import top_rows
from wsipipe.views.thumbnails import jpeg
from wsipipe.views.verdict import evidence_names, score_details
from wsipipe.workspace.arrays import read_arrays
from wsipipe.workspace.files import write_bytes
from wsipipe.workspace.predictions import INDEX_FILE, HeatmapHeader, Prediction, read_drawn
from wsipipe.workspace.result_folder import ResultFolder

GLIMPSE = "glimpse"  # the name of its array
_PREVIEW_PX, _PATCH_PX, _BEST_PATCHES = 260, 144, 6


def _evidence_to_show(target: Target, prediction: Prediction, maps: Maps) -> dict[str, np.ndarray]:
    """By what it speaks for: the prediction, and then the label if that is another class."""
    if not target.classes:
        higher, evidence = evidence_names(target)[0], maps.evidence[:, 0]
        leans_higher = np.exp(maps.attention - maps.attention.max()) @ evidence >= 0
        return {higher: evidence} if leans_higher else {higher.replace("higher", "lower", 1): -evidence}
    columns = [int(decide(prediction.score.scores, prediction.score.class_shares, target.task))]
    columns += [int(prediction.labelled.value)] if prediction.labelled else []
    return {target.classes[column]: maps.evidence[:, column] for column in columns}


def make_glimpse(target: Target, prediction: Prediction, placed: Placement, scene: Scene, maps: Maps) -> np.ndarray:
    """A slide's pictures for the index, as bytes."""
    slide, _, coords, patch_px = placed

    def best(evidence: np.ndarray) -> list[BestPatch]:
        rows = top_rows(coords, patch_px, evidence, _BEST_PATCHES)
        pictures = map(jpeg, slide.read_patches(coords[rows], patch_px, _PATCH_PX, threads=1))
        return list(map(BestPatch, evidence[rows].tolist(), coords[rows].tolist(), pictures))

    shown = _evidence_to_show(target, prediction, maps)
    # Red means the same on every slide, where there are only two ways to lean.
    in_preview = scene.evidence if len(target.classes) <= 2 else shown
    name, evidence = next(iter(in_preview.items()))
    preview = jpeg(draw_preview(scene, evidence, _PREVIEW_PX))
    glimpse = Glimpse(preview, name, {name: best(evidence) for name, evidence in shown.items()})
    return np.frombuffer(msgspec.msgpack.encode(glimpse), np.uint8)


def _read_glimpse(results: ResultFolder[HeatmapHeader], header: HeatmapHeader) -> Glimpse | None:
    with suppress(SlideError, KeyError):  # a damaged or older heatmap is listed without pictures
        stored = read_arrays(results.path(header.prediction.slide_id), GLIMPSE, header=header)[GLIMPSE]
        return msgspec.msgpack.decode(stored.tobytes(), type=Glimpse)
    return None


def write_index(scoring: Scoring, results: ResultFolder[HeatmapHeader]) -> None:
    """Of every heatmap in the folder that is current, whichever call or shard drew it."""
    model, standings = scoring.model, Standings(scoring.model.card)
    drawn = {header.prediction.slide_id: header for header in read_drawn(results.folder)}
    current = still_current([header.prediction for header in drawn.values()], scoring.attribution, scoring.inventory())
    listed = sorted(
        (standings.of(one.slide_id, one.score, one.labelled) for one in current), key=lambda one: one.urgency
    )
    entries = []
    for rank, standing in enumerate(listed):
        header = drawn[standing.slide_id]
        details = [*score_details(model.target, header.prediction.score), model.basis_text(header.prediction)]
        entries.append(IndexEntry(standing, details, _read_glimpse(results, header) if rank < MOST_PICTURED else None))
    page = index_page(model.name, model.target, entries, is_synthetic=model.card.is_synthetic)
    write_bytes(results.folder / INDEX_FILE, page.encode())

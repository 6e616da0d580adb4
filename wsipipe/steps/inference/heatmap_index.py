"""The index of a folder of heatmaps."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import msgspec
import numpy as np

from wsipipe.errors import SlideError
from wsipipe.recipes import digest
from wsipipe.results import Maps, Target, decide
from wsipipe.slides.overview import read_region
from wsipipe.slides.slide import Slide
from wsipipe.steps.inference.current import current_heatmaps
from wsipipe.steps.inference.patient_risks import patient_risks
from wsipipe.steps.inference.scoring import Scoring
from wsipipe.steps.inference.standings import Standings
from wsipipe.views.heatmaps.index import MOST_PICTURED, BestPatch, Glimpse, IndexEntry, index_page
from wsipipe.views.heatmaps.picture import overlaid
from wsipipe.views.heatmaps.score_grid import score_grid, top_rows
from wsipipe.views.thumbnails import jpeg
from wsipipe.views.verdict import evidence_names, label_text, score_details
from wsipipe.workspace.files import remove, write_bytes
from wsipipe.workspace.freshness import KnownSlide
from wsipipe.workspace.inventory import Inventory
from wsipipe.workspace.outcome import Outcome
from wsipipe.workspace.predictions import (
    GLIMPSES_FOLDER,
    INDEX_FILE,
    LOCALISATION_FILE,
    HeatmapHeader,
    Prediction,
    heatmap_results,
    read_maps,
)
from wsipipe.workspace.result_folder import ResultFolder, rebuild

_PREVIEW_PX, _PATCH_PX, _BEST_PATCHES = 260, 144, 6


def write_index(scoring: Scoring, results: ResultFolder[HeatmapHeader], threads: int) -> None:
    """Of every heatmap in the folder that is current, whichever call or shard drew it."""
    model, inventory, standings = scoring.model, scoring.inventory(), Standings(scoring.model.card)
    drawn = current_heatmaps(results.folder, scoring.attribution, inventory)
    predictions = (header.prediction for header in drawn.values())
    unsorted = (standings.of(one.slide_id, one.score, one.labelled) for one in predictions)
    listed = sorted(unsorted, key=lambda standing: standing.urgency)
    pictured = [drawn[standing.slide_id] for standing in listed[:MOST_PICTURED]]
    glimpses = _glimpses(model.target, inventory, results, pictured, threads)
    entries, risks = [], patient_risks(model.name, scoring.attribution, inventory)
    for standing in listed:
        prediction = drawn[standing.slide_id].prediction
        details = [
            *score_details(model.target, prediction.score, risks.get(standing.slide_id)),
            model.basis_text(prediction),
        ]
        entries.append(IndexEntry(standing, details, glimpses.get(standing.slide_id)))
    page = index_page(model.name, model.target, entries, is_synthetic=model.card.is_synthetic)
    write_bytes(results.folder / INDEX_FILE, page.encode())


def follow_predictions(scoring: Scoring, changed: Sequence[Prediction], threads: int, outcome: Outcome) -> None:
    """After `predict` has stored other scores or labels: delete pictures that contradict them, and renew the pages."""
    results, target = heatmap_results(scoring.space.heatmaps_folder(scoring.model.name)), scoring.model.target

    def contradicts(shown: Prediction, latest: Prediction) -> bool:
        has_other_label = shown.labelled and label_text(target, shown.labelled) != label_text(target, latest.labelled)
        return bool(has_other_label) or (shown.key, shown.covariates) != (latest.key, latest.covariates)

    drawn = ((results.header(latest.slide_id), latest) for latest in changed)
    outdated = [latest.slide_id for header, latest in drawn if header and contradicts(header.prediction, latest)]
    for slide_id in outdated:
        remove(results.path(slide_id, ".png"))
    outcome.name_all("Their heatmaps showed another score or label, so run `wsipipe heatmap` on them again", outdated)
    if (results.folder / INDEX_FILE).exists():
        rebuild(results.folder, lambda: write_index(scoring, results, threads))
    if outdated and (results.folder / LOCALISATION_FILE).exists():
        from wsipipe.steps.inference.judging import Judging  # shapely is slow to import

        rebuild(results.folder, Judging(scoring, results, None, threads).write_tables)


def _glimpses(
    target: Target,
    inventory: Inventory,
    results: ResultFolder[HeatmapHeader],
    headers: list[HeatmapHeader],
    threads: int,
) -> dict[str, Glimpse | None]:
    """By slide id. They are kept, so that one more heatmap does not cost a read of every slide."""
    folder, records = results.folder / GLIMPSES_FOLDER, inventory.records
    paths = {one.prediction.slide_id: folder / digest(one.key, one.prediction) for one in headers}

    def glimpse_of(header: HeatmapHeader) -> Glimpse | None:
        slide_id = header.prediction.slide_id
        with suppress(FileNotFoundError, msgspec.DecodeError):
            return msgspec.msgpack.decode(paths[slide_id].read_bytes(), type=Glimpse)
        try:
            coords, maps = read_maps(results.path(slide_id), header)
            with KnownSlide(inventory.space, records[slide_id]).open() as slide:
                glimpse = _make_glimpse(target, header, slide, coords, maps)
        except (SlideError, KeyError):  # a slide that has gone since it was drawn is listed without pictures
            return None
        write_bytes(paths[slide_id], msgspec.msgpack.encode(glimpse))
        return glimpse

    with ThreadPoolExecutor(threads) as pool:
        glimpses = dict(zip(paths, pool.map(glimpse_of, headers), strict=True))
    for stale in set(folder.glob("[!.]*")) - set(paths.values()):
        remove(stale)
    return glimpses


def _make_glimpse(target: Target, header: HeatmapHeader, slide: Slide, coords: np.ndarray, maps: Maps) -> Glimpse:
    patch_px = header.patch_size_level0 or 0

    def best(evidence: np.ndarray) -> list[BestPatch]:
        rows = top_rows(coords, patch_px, evidence, _BEST_PATCHES)
        pictures = map(jpeg, slide.read_patches(coords[rows], patch_px, _PATCH_PX, threads=1))
        return list(map(BestPatch, evidence[rows].tolist(), coords[rows].tolist(), pictures))

    shown = _evidence_to_show(target, header.prediction, maps)
    # Where there are only two ways to lean, red means the same on every slide.
    has_two_ways = len(target.classes) <= 2
    name, evidence = (evidence_names(target)[-1], maps.evidence[:, -1]) if has_two_ways else next(iter(shown.items()))
    plain = read_region(slide, slide.bounds_px, max(slide.bounds_px[2:]) / _PREVIEW_PX, threads=1)
    grid = score_grid(coords, patch_px, slide.size_px)
    preview = np.hstack([plain, overlaid(plain, slide.bounds_px, grid, grid.evidence_colours(evidence))])
    return Glimpse(jpeg(preview), name, {name: best(evidence) for name, evidence in shown.items()})


def _evidence_to_show(target: Target, prediction: Prediction, maps: Maps) -> dict[str, np.ndarray]:
    """By what it speaks for: the prediction, and then the label if that is another class."""
    if not target.classes:
        higher, evidence = evidence_names(target)[0], maps.evidence[:, 0]
        leans_higher = maps.attention_shares() @ evidence >= 0
        return {higher: evidence} if leans_higher else {higher.replace("higher", "lower", 1): -evidence}
    columns = [int(decide(prediction.score.scores, prediction.score.class_shares, target.task))]
    columns += [int(prediction.labelled.value)] if prediction.labelled else []
    return {target.classes[column]: maps.evidence[:, column] for column in columns}

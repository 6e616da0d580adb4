"""`wsipipe heatmap`: where a model looked, and what it saw there."""

import statistics
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from wsipipe.cohort.tables import csv_text
from wsipipe.names import slide_id_of
from wsipipe.recipes import ImportedRecipe, digest
from wsipipe.resources import cpu_allowance
from wsipipe.results import counted, format_number
from wsipipe.settings import Config, HeatmapSettings, overlap_px
from wsipipe.slides.fingerprint import whole_hash
from wsipipe.stages.context import PathLike, SlidePaths, as_paths, open_workspace, require_gpu
from wsipipe.stages.currency import Sources
from wsipipe.stages.drawing import Drawing
from wsipipe.stages.intake import AnnotationFolder
from wsipipe.stages.model import find_model
from wsipipe.stages.placement import place, require_coordinates
from wsipipe.stages.scoring import Scoring, Subject
from wsipipe.workspace.batch import Outcome, for_each_slide
from wsipipe.workspace.features import FeatureFile, FeatureSet
from wsipipe.workspace.files import write_bytes
from wsipipe.workspace.predictions import LOCALISATION_FILE, HeatmapHeader, heatmap_results, read_drawn
from wsipipe.workspace.results import rebuild

_PIXELS_IN_FLIGHT = 40_000_000


def heatmap(
    slides: SlidePaths, *, workspace: PathLike | None = None, config: PathLike | None = None, **options: Any
) -> Outcome:
    """Draw a model's attention and evidence over slide files or folders. `options` are HeatmapSettings."""
    space, configured = open_workspace(workspace, config)
    settings = configured.settings(HeatmapSettings, options)
    require_gpu(settings.gpu)
    model = find_model(space, configured, settings.model, settings.gpu, settings.threads)
    scoring, paths = Scoring(space, model, settings.features), as_paths(slides)
    scoring.refuse_unusable(settings, ["weights", "roi", "overlap"])
    annotations = AnnotationFolder(settings.annotations, "--annotations") if settings.annotations else None
    for path in paths:  # a bag without coordinates may well have no slide either
        if not path.exists() and (file := scoring.stored(slide_id_of(path.name.removesuffix(".pt"))).file):
            require_coordinates(file)
    results = heatmap_results(space.heatmaps_folder(model.name))
    outcome = Outcome(results.folder, next_command="wsipipe view")
    subjects = scoring.take_in(paths, None if model.card.cohort.pooled else settings.shard, settings, outcome)
    subjects = scoring.gather(subjects, shard=settings.shard)
    subjects = scoring.with_features(subjects, settings, configured, outcome)
    finer = _finer_features(scoring, subjects, settings, configured, outcome)
    subjects = [subject for subject in subjects if subject.slide_id not in outcome.failed]
    drawing, threads = Drawing(results, model, settings.picture_px), settings.threads or cpu_allowance()
    workers = max(1, min(threads, len(subjects), _PIXELS_IN_FLIGHT // settings.picture_px**2))
    one_at_a_time = threading.Lock()  # the model uses every core itself

    def draw(subject: Subject) -> tuple[HeatmapHeader, bool]:
        assert subject.slide and subject.file
        file = finer.get(subject.slide_id, subject.file)
        outline = annotations.file_of(subject.name) if annotations else None
        inputs = (file.header.key, subject.slide.record.key(results.folder), outline and whole_hash(outline))
        key = digest(scoring.key(subject), settings.picture_px, inputs)
        stored = results.header(subject.slide_id, key)
        if stored and stored.prediction.labelled == subject.labelled and results.is_intact(subject.slide_id, stored):
            return stored, True
        placed = place(subject.slide, file)
        with ThreadPoolExecutor(1) as beside:  # decoding overlaps the first slide's import of torch
            thumbnail = beside.submit(drawing.read_thumbnail, placed, max(1, threads // workers))
            with one_at_a_time:
                prediction, maps = scoring.explain(subject, finer.get(subject.slide_id))
        return drawing.write(key, placed, thumbnail.result(), prediction, maps, outline), False

    headers, scored = [], []
    for subject, (header, reused) in for_each_slide("Drawing", subjects, draw, outcome, workers):
        outcome.count(subject.slide_id, reused=reused)
        headers.append(header)
        scored.append((subject, header.prediction))
    where = results.path(headers[0].prediction.slide_id, ".png") if len(headers) == 1 else results.folder
    scoring.describe(scored, f"Heatmaps in {where}", outcome)
    if annotations or (results.folder / LOCALISATION_FILE).exists():
        rebuild(results.folder, lambda: _write_localisation(scoring, results.folder))
    if annotations:
        _describe_localisation(headers, results.folder / LOCALISATION_FILE, outcome)
    return outcome


def _finer_features(
    scoring: Scoring, subjects: Sequence[Subject], settings: HeatmapSettings, config: Config, outcome: Outcome
) -> dict[str, FeatureFile]:
    recipe = scoring.features.recipe
    if settings.overlap is None or isinstance(recipe, ImportedRecipe):
        return {}
    recipe = replace(
        recipe, tiling=replace(recipe.tiling, overlap_px=overlap_px(settings.overlap, recipe.tiling.size_px))
    )
    slides, finer = [subject.slide for subject in subjects if subject.slide], FeatureSet(scoring.space, recipe)
    scoring.extractor(recipe, settings, config).extract(slides, Outcome(finer.folder, failed=outcome.failed))
    return {slide.slide_id: file for slide in slides if (file := finer.file(slide.slide_id, slide.record))}


def _write_localisation(scoring: Scoring, folder: Path) -> None:
    scored = {header.prediction.slide_id: header for header in read_drawn(folder) if header.localisation}
    predictions = (header.prediction for header in scored.values())
    rows = [
        {"slide_id": one.slide_id, **{f"{name}_auc": auc for name, auc in scored[one.slide_id].localisation.items()}}
        for one in Sources(scoring.space).current(scoring.model.card, scoring.attribution, predictions)
    ]
    write_bytes(folder / LOCALISATION_FILE, csv_text(rows).encode())


def _describe_localisation(headers: list[HeatmapHeader], table: Path, outcome: Outcome) -> None:
    scored = [header.localisation for header in headers if header.localisation.get("attention") is not None]
    if scored:
        means = (f"{name} {format_number(statistics.fmean(aucs[name] or 0 for aucs in scored))}" for name in scored[0])
        slides = counted(len(scored), "slide")
        outcome.lines.append(f"Mean AUC for finding the annotated tumour on {slides}: {', '.join(means)}. See {table}")
    unscored = (header.prediction.slide_id for header in headers if header.localisation.get("attention") is None)
    outcome.name_all("Not scored, for want of an annotation that covers some patches and not all", unscored)

"""`wsipipe heatmap`: where a model looked, and what it saw there."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec import UNSET
from msgspec.structs import replace

from wsipipe.names import slide_id_of
from wsipipe.recipes import ImportedRecipe
from wsipipe.resources import cpu_allowance
from wsipipe.settings import Config, HeatmapSettings, overlap_px
from wsipipe.steps.annotation_files import AnnotationFolder
from wsipipe.steps.context import Context, OwnAggregator, OwnEncoder, Places, SlidePaths, as_paths, command, require_gpu
from wsipipe.steps.inference.drawing import Drawing
from wsipipe.steps.inference.heatmap_index import write_index
from wsipipe.steps.inference.model import find_model
from wsipipe.steps.inference.placement import require_coordinates
from wsipipe.steps.inference.scoring import Scoring
from wsipipe.steps.inference.subject import Subject
from wsipipe.steps.inference.verdicts import describe_scores
from wsipipe.workspace.features import FeatureFile, FeatureSet
from wsipipe.workspace.outcome import Outcome
from wsipipe.workspace.predictions import INDEX_FILE, LOCALISATION_FILE, heatmap_results
from wsipipe.workspace.result_folder import rebuild


@dataclass
class HeatmapArguments(HeatmapSettings, OwnAggregator, OwnEncoder, Places):
    """What `heatmap` takes."""

    slides: SlidePaths = ()


@command(HeatmapArguments, HeatmapSettings)
def heatmap(settings: HeatmapArguments, context: Context) -> Outcome:
    """Draw a model's attention and evidence over slide files or folders."""
    space, config, _ = context
    require_gpu(settings.gpu)
    model = find_model(
        space, config, settings.model, gpu=settings.gpu, threads=settings.threads, aggregator=settings.aggregator
    )
    model.require_aggregator()
    scoring, paths = Scoring(space, model, settings.features, settings.encoder), as_paths(settings.slides)
    scoring.refuse_unusable(settings, ["weights", "roi", "overlap"])
    annotations = AnnotationFolder(settings.annotations, "--annotations") if settings.annotations else None
    _refuse_bags_without_coordinates(scoring, paths)
    results = heatmap_results(space.heatmaps_folder(model.name))
    outcome = Outcome(results.folder, next_command="wsipipe view")

    # A pooled patient's slides may lie in several shards.
    subjects = scoring.take_in(paths, None if model.card.cohort.pooled else settings.shard, settings, outcome)
    subjects = scoring.gather(subjects, shard=settings.shard)
    subjects = scoring.with_features(subjects, settings, config, outcome)
    finer = _finer_features(scoring, subjects, settings, config, outcome)
    subjects = [subject for subject in subjects if subject.slide_id not in outcome.failed]
    drawing = Drawing(scoring, results, settings.picture_px, annotations)
    threads = settings.threads or cpu_allowance()
    drawn = drawing.draw_all(subjects, finer, threads, outcome)
    judging = None
    if annotations or (results.folder / LOCALISATION_FILE).exists():
        from wsipipe.steps.inference.judging import Judging  # shapely is slow to import

        judging = Judging(scoring, results, annotations, threads)
        judging.judge_drawn([subject.slide_id for subject, _ in drawn], settings, outcome)

    where = results.path(drawn[0][0].slide_id, ".png") if len(drawn) == 1 else results.folder
    describe_scores(
        scoring, [(subject, header.prediction) for subject, header in drawn], f"Heatmaps in {where}", outcome
    )
    index = results.folder / INDEX_FILE
    is_batch = len(drawn) > 1 or bool(drawn and settings.shard)
    is_due = bool(outcome.done) if index.exists() else is_batch
    if is_due:
        rebuild(results.folder, lambda: write_index(scoring, results, threads))
    if is_batch:
        outcome.lines.append(f"One page of them all, to send: {index}")
    if judging:
        outcome.lines += rebuild(results.folder, judging.write_tables)
    if annotations:
        annotations.name_unread((subject.slide.path for subject in subjects if subject.slide), outcome)
    return outcome


def _refuse_bags_without_coordinates(scoring: Scoring, paths: list[Path]) -> None:
    """Such a bag may well have no slide either, and a missing slide would be the less useful complaint."""
    for path in paths:
        if not path.exists() and (file := scoring.stored(slide_id_of(path.name.removesuffix(".pt"))).file):
            require_coordinates(file)


def _finer_features(
    scoring: Scoring, subjects: Sequence[Subject], settings: HeatmapSettings, config: Config, outcome: Outcome
) -> dict[str, FeatureFile]:
    recipe = scoring.features.recipe
    if settings.overlap is None or isinstance(recipe, ImportedRecipe):
        return {}
    tiling = replace(recipe.tiling, overlap_px=overlap_px(settings.overlap, recipe.tiling.size_px), max_patches=UNSET)
    recipe = replace(recipe, tiling=tiling)
    slides, finer = [subject.slide for subject in subjects if subject.slide], FeatureSet(scoring.space, recipe)
    scoring.extractor(recipe, settings, config).extract(slides, Outcome(finer.folder, failed=outcome.failed))
    return {slide.slide_id: file for slide in slides if (file := finer.file(slide.slide_id, slide.record))}

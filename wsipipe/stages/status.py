"""`wsipipe status`: account for every slide, feature set and model."""

from collections import Counter

from wsipipe.errors import WsipipeError
from wsipipe.results import MAIN_METRIC, METRIC_TITLES, counted
from wsipipe.stages.context import PathLike, open_workspace
from wsipipe.stages.intake import same_content
from wsipipe.stages.tile import slide_row
from wsipipe.views.text_table import text_table
from wsipipe.workspace.batch import Outcome
from wsipipe.workspace.features import AWAITS_EXTRACTION, FeatureFile, FeatureSet, features_key
from wsipipe.workspace.files import read_json, stems
from wsipipe.workspace.layout import Workspace
from wsipipe.workspace.models import CARD_FILE, METRICS_FILE, Metrics, ModelCard
from wsipipe.workspace.records import TileHeader, read_records
from wsipipe.workspace.results import ResultFolder

_PROBLEMS_SHOWN = 30


def _tally(states: dict[str, str]) -> str:
    return ", ".join(f"{count:,} {state}" for state, count in Counter(states.values()).most_common()) or "no slides"


def status(*, every_slide: bool = False, workspace: PathLike | None = None, config: PathLike | None = None) -> Outcome:
    """Describe the workspace without opening a slide. With `every_slide`, add a row for each."""
    space = open_workspace(workspace, config)[0]
    if not space.root.is_dir():
        raise WsipipeError(f"There is no workspace at {space.root}. Run `wsipipe tile SLIDES`, or give --workspace.")
    records = read_records(space)
    cohort = [record for record in records if record.in_cohort]
    outcome = Outcome(space.root, [f"Workspace {space.root}: {counted(len(cohort), 'slide')} given to `tile`"])
    outcome.name_all("Only predicted or drawn", (record.slide_id for record in records if not record.in_cohort))
    outcome.name_all("One slide under several ids", same_content(cohort))
    columns: dict[str, dict[str, str]] = {}
    problems: dict[str, str] = {}
    for name, tiling in space.tilings().items():
        if tiling.origin != "derived":
            tiles = ResultFolder(space.folder(tiling.recipe), TileHeader)
            rows = [slide_row(tiles, record) for record in cohort]
            columns[name] = {row.slide_id: row.status for row in rows}
            problems |= {row.slide_id: row.remarks for row in rows if row.status in ("failed", "no tissue")}
            outcome.lines.append(
                f"Tiles {name}: {_tally(columns[name])}; {sum(row.patch_count for row in rows):,} patches"
            )
    stored: dict[str, dict[str, FeatureFile]] = {}
    waiting = False
    for name, features in space.feature_sets().items():
        if features.origin != "derived":
            stored[name], reasons = FeatureSet(space, features.recipe).account(cohort)
            failed = {slide_id: reason for slide_id, reason in reasons.items() if reason != AWAITS_EXTRACTION}
            columns[name] = (
                dict.fromkeys(stored[name], "done")
                | dict.fromkeys(reasons, "waiting")
                | dict.fromkeys(failed, "failed")
            )
            problems, waiting = failed | problems, waiting or len(failed) < len(reasons)
            outcome.lines.append(f"Features {name}: {_tally(columns[name])}")
            damaged = (slide_id for slide_id, file in stored[name].items() if file.header.damaged_patches)
            outcome.name_all("  With patches left out on damaged tiles", damaged)
    models = space.models()
    outcome.lines += [f"Model {name}: {_describe_model(space, name, stored)}" for name in models]
    shown = sorted(problems.items())[: None if every_slide else _PROBLEMS_SHOWN]
    outcome.lines += [f"Failed: {slide_id}: {reason}" for slide_id, reason in shown]
    if len(shown) < len(problems):
        outcome.lines.append(f"{len(problems) - len(shown):,} more failed; --all lists them.")
    if every_slide:
        slide_ids = sorted({record.slide_id for record in cohort}.union(*columns.values()))
        table = ([slide_id, *(states.get(slide_id, "") for states in columns.values())] for slide_id in slide_ids)
        outcome.lines += text_table(["Slide", *columns], table)
    step = "extract" if waiting or not stored else "view" if models else "train"
    outcome.next_command = f"wsipipe {step if columns else 'tile SLIDES'}"
    return outcome


def _describe_model(space: Workspace, name: str, stored: dict[str, dict[str, FeatureFile]]) -> str:
    folder = space.model_folder(name)
    card, metrics = read_json(folder / CARD_FILE, ModelCard), read_json(folder / METRICS_FILE, Metrics)
    if not (card and metrics):
        return "damaged; copy its folder again, or train it anew"
    metric, level = MAIN_METRIC[card.cohort.target.task], next(iter(metrics.evaluation.levels.values()))
    heatmaps = len(stems(space.heatmaps_folder(name), ".png"))
    predictions = len(stems(space.predictions_folder(name) / "slides", ".json"))
    files, slide_ids = stored.get(card.recipe.features.name), [one for bag in card.cohort.bags for one in bag.slide_ids]
    changed = files and features_key([files[one] for one in slide_ids if one in files]) != card.features_key
    return (
        f"{METRIC_TITLES[metric]} {level.metrics[metric]} on {counted(len(slide_ids), 'slide')}; "
        f"{counted(heatmaps, 'heatmap')}, {counted(predictions, 'prediction')}"
        + ("; its slides or their features have changed since it was trained" if changed else "")
    )

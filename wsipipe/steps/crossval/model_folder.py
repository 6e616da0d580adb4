"""Keeps a model's folder true: its tables and report, its comparisons, and what a newer model pushes aside."""

import shutil
from functools import cache
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from wsipipe.mil.config import TRAINING_VERSION
from wsipipe.results import Cohort, Comparison, SiteAudit
from wsipipe.slides.fingerprint import whole_hash
from wsipipe.steps.crossval.study import Study
from wsipipe.steps.reports.pages import has_its_exhibits
from wsipipe.views.tables import csv_text, held_out_rows, split_rows
from wsipipe.workspace.files import read_json, write_bytes, write_json
from wsipipe.workspace.inventory import Inventory
from wsipipe.workspace.layout import REPLACED, Workspace
from wsipipe.workspace.migrations import counted_prior_twice, grouped_risks_by_slide
from wsipipe.workspace.models import (
    CARD_FILE,
    EXCLUSIONS_FILE,
    METRICS_FILE,
    PREDICTIONS_FILE,
    REPORT_FILE,
    SPLITS_FILE,
    Metrics,
    ModelCard,
    damaged_files,
    files_of,
    has_checksums,
    write_checksums,
)
from wsipipe.workspace.outcome import Outcome
from wsipipe.workspace.records import path_hints


def _labels(cohort: Cohort) -> object:
    return cohort.target.task, cohort.target.classes, [(bag.name, bag.value, bag.event) for bag in cohort.bags]


def _current_card(inventory: Inventory, name: str) -> ModelCard | None:
    card = read_json(inventory.space.model_folder(name) / CARD_FILE, ModelCard)
    return (
        card
        if card and not card.exported and not counted_prior_twice(card) and inventory.has_training_data(card)
        else None
    )


def _compare_with_others(inventory: Inventory, name: str, card: ModelCard) -> list[Comparison]:
    """Paired tests against the workspace's current models that had the same labels and test folds."""
    from wsipipe.stats.comparison import Contender, tested_bags

    comparisons, own = [], cache(lambda: Contender(name, card.cohort, card.held_out))
    for other_name in inventory.space.models():
        other = _current_card(inventory, other_name) if other_name != name else None
        if other is None or _labels(other.cohort) != _labels(card.cohort):
            continue
        if tested_bags(other.held_out) == tested_bags(card.held_out):
            comparison = own().minus(Contender(other_name, card.cohort, other.held_out))
            comparisons.append(replace(comparison, other_key=other.key))
    return comparisons


def _has_stale_comparison(inventory: Inventory, metrics: Metrics) -> bool:
    cards = ((_current_card(inventory, one.other), one.other_key) for one in metrics.comparisons)
    return any(card is None or card.key != key for card, key in cards)


def write_findings(
    inventory: Inventory, folder: Path, name: str, card: ModelCard, for_audit: np.ndarray | SiteAudit | None
) -> Metrics:
    """Write all that follows from the card. `for_audit` is the bags' mean features, or an audit made from them."""
    from wsipipe.steps.reports.writing import write_evaluation  # the plotting library is slow to import

    has_others = inventory.space.models() not in ([], [name])
    comparisons = (
        _compare_with_others(inventory, name, card) if has_others and inventory.has_training_data(card) else []
    )
    write_bytes(folder / SPLITS_FILE, csv_text(split_rows(card.cohort, card.plan)).encode())
    write_bytes(folder / PREDICTIONS_FILE, csv_text(held_out_rows(card.cohort, card.held_out, card.alone)).encode())
    metrics = write_evaluation(folder, name, card, for_audit, comparisons=comparisons)
    write_json(folder / CARD_FILE, card)
    write_checksums(folder, [SPLITS_FILE, PREDICTIONS_FILE, EXCLUSIONS_FILE, REPORT_FILE, METRICS_FILE, CARD_FILE])
    return metrics


def with_sources(card: ModelCard, space: Workspace, study: Study) -> ModelCard:
    """What can change while the folds stay the same."""
    keys = (file.header.key for files in study.files for file in files)
    return replace(
        card,
        cohort=study.cohort,
        training_version=TRAINING_VERSION,
        feature_keys=dict(zip(study.cohort.slide_ids, keys, strict=True)),
        sheet_path=path_hints(space, study.sheet)[1] if isinstance(study.sheet, Path) else "",
        sheet_hash=whole_hash(study.sheet) if isinstance(study.sheet, Path) else "",
        slides_with_regions=study.slides_with_regions,
    )


def renew_finished(inventory: Inventory, name: str, card: ModelCard, study: Study) -> Metrics | None:
    """Bring the tables and report of a sound model up to date. None if any of its files is damaged."""
    folder, names = inventory.space.model_folder(name), files_of(card)
    metrics = read_json(folder / METRICS_FILE, Metrics)
    if metrics is None or damaged_files(folder, names):
        return None
    if not has_checksums(folder, names):
        if not all(_opens(folder / file) for file in names if file.endswith(".safetensors")):
            return None
        write_checksums(folder, names)
    is_outdated = card.cohort != study.cohort or grouped_risks_by_slide(card) or not has_its_exhibits(folder)
    if is_outdated or _has_stale_comparison(inventory, metrics):
        return write_findings(inventory, folder, name, with_sources(card, inventory.space, study), metrics.site_audit)
    return metrics


def _opens(path: Path) -> bool:
    import safetensors

    try:
        safetensors.deserialize(path.read_bytes())
    except safetensors.SafetensorError:
        return False
    return True


def renew_comparisons_with(inventory: Inventory, name: str, key: str | None = None) -> None:
    """Other models' reports must not go on comparing themselves with a model that has been removed or replaced.

    `key` is that of the model which has the name now.
    """
    for other in set(inventory.space.models()) - {name}:
        folder = inventory.space.model_folder(other)
        metrics = read_json(folder / METRICS_FILE, Metrics)
        if metrics is None or all(one.other != name or one.other_key == key for one in metrics.comparisons):
            continue
        if card := read_json(folder / CARD_FILE, ModelCard):
            write_findings(inventory, folder, other, card, metrics.site_audit)


def keep_earlier(folder: Path, new: Path, key: str, outcome: Outcome) -> None:
    """Retraining on changed data loses nothing: neither the earlier model nor files that the user put with it."""
    old = read_json(folder / CARD_FILE, ModelCard)
    if old and old.key != key:
        kept = folder.parent / REPLACED / f"{folder.name}-{old.key[:8]}"
        shutil.copytree(folder, kept, dirs_exist_ok=True)
        outcome.lines.append(f"The slides, the labels or the method had changed. The earlier model is kept in {kept}")
    elif folder.is_dir():

        def ours(place: str, names: list[str]) -> list[str]:
            return [name for name in names if (new / Path(place, name).relative_to(folder)).is_file()]

        shutil.copytree(folder, new, dirs_exist_ok=True, ignore=ours)

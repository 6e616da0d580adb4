"""The files of a trained model."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from wsipipe.errors import WsipipeError
from wsipipe.recipes import AnyFeatureRecipe
from wsipipe.results import Calibration, Cohort, Comparison, EpochRecord, Evaluation, HeldOut, Plan, SiteAudit, Target
from wsipipe.workspace.files import Stored, read_json

CARD_FILE, METRICS_FILE, REPORT_FILE, NOVELTY_FILE = "model.json", "metrics.json", "report.html", "novelty.safetensors"


class TrainingRecipe(Struct, frozen=True):
    """What the user chose. A finished model is kept from a run in which any of this differs."""

    features: AnyFeatureRecipe
    labels: str
    target: Target
    hyperparameters: dict[str, Any]
    folds: int
    repeats: int
    seed: int
    group_by: str
    pool_patients: bool


class FoldResult(Stored, frozen=True):
    key: str
    calibration: Calibration | None
    held_out: HeldOut
    history: list[EpochRecord]


class ModelCard(Stored, frozen=True):
    # Covers the recipe, the folds, the labels and every slide's features.
    key: str
    features_key: str
    wsipipe_version: str
    recipe: TrainingRecipe
    weights_digest: str | None
    width: int
    cohort: Cohort
    plan: Plan
    # One for each fold of the plan
    results: list[FoldResult]

    @property
    def held_out(self) -> list[HeldOut]:
        return [result.held_out for result in self.results]


class Metrics(Stored, frozen=True):
    # None for a labelled prediction
    splits: str | None
    evaluation: Evaluation
    site_audit: SiteAudit | None
    comparisons: list[Comparison]


def fold_path(folder: Path, index: int) -> Path:
    return folder / f"fold-{index}.safetensors"


def read_card(folder: Path) -> ModelCard:
    if card := read_json(folder / CARD_FILE, ModelCard):
        return card
    raise WsipipeError(f"{folder / CARD_FILE} is missing or damaged. Copy the whole model folder again, or train anew.")

"""The files of a trained model."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from wsipipe.errors import DamagedModelError
from wsipipe.recipes import AnyFeatureRecipe
from wsipipe.results import (
    Calibration,
    Cohort,
    Comparison,
    EpochRecord,
    Evaluation,
    HeldOut,
    ModelPart,
    Plan,
    SiteAudit,
    Target,
)
from wsipipe.slides.fingerprint import whole_hash
from wsipipe.workspace.files import Stored, read_json, write_json

CARD_FILE, METRICS_FILE, REPORT_FILE, NOVELTY_FILE = "model.json", "metrics.json", "report.html", "novelty.safetensors"
PREDICTIONS_FILE, SPLITS_FILE, EXCLUSIONS_FILE = "predictions.csv", "splits.csv", "exclusions.csv"
_CHECKSUMS_FILE = "checksums.json"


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
    # The name of a user's own class. It is never imported.
    aggregator: str = ""
    # The name of --splits
    splits: str = ""


class FoldResult(Stored, frozen=True):
    """What one fold's training gave, beside its weights. `key` is the model's."""

    key: str
    calibration: Calibration | None
    held_out: HeldOut
    history: list[EpochRecord]
    # The linear model's scores on this fold. None for that model itself, and before training version 3.
    linear: HeldOut | None = None
    # How many detectors of focal findings guide the network's attention
    detectors: int = 0


class ModelCard(Stored, frozen=True):
    """model.json: how a model was made, from what, and what it said of the bags that it held out."""

    # Covers the recipe, the method's version, the folds, the labels, every slide's features and the encoder's weights.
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
    training_version: int = 1
    # The key of each slide's features. Format 1 has none, nor the sheet's path (from the workspace) and hash.
    feature_keys: dict[str, str] = {}
    sheet_path: str = ""
    sheet_hash: str = ""

    @property
    def held_out(self) -> list[HeldOut]:
        """One for each fold of the plan."""
        return [result.held_out for result in self.results]


class Metrics(Stored, frozen=True):
    """metrics.json, of a model or of a labelled prediction."""

    # None for a labelled prediction
    splits: str | None
    evaluation: Evaluation
    site_audit: SiteAudit | None
    comparisons: list[Comparison]
    # What gives the output, and the linear model on the same folds
    parts: list[ModelPart] = []


def fold_path(folder: Path, index: int) -> Path:
    """The weights of the plan's fold at this index."""
    return folder / f"fold-{index}.safetensors"


def read_card(folder: Path) -> ModelCard:
    """Raises DamagedModelError if it is missing or damaged."""
    if card := read_json(folder / CARD_FILE, ModelCard):
        return card
    raise DamagedModelError(
        f"{folder / CARD_FILE} is missing or damaged. Copy the whole model folder again, or train anew."
    )


class _Checksums(Stored, frozen=True):
    by_file: dict[str, str]


def files_of(card: ModelCard) -> list[str]:
    """The names of all the files that make up a model."""
    folds = (fold_path(Path(), index).name for index in range(len(card.results)))
    return [CARD_FILE, METRICS_FILE, REPORT_FILE, NOVELTY_FILE, PREDICTIONS_FILE, SPLITS_FILE, EXCLUSIONS_FILE, *folds]


def write_checksums(folder: Path, names: list[str]) -> None:
    """Those of other files stay as they are, so that damage is never taken for the truth."""
    stored = read_json(folder / _CHECKSUMS_FILE, _Checksums)
    hashes = {name: whole_hash(folder / name) for name in names}
    write_json(folder / _CHECKSUMS_FILE, _Checksums((stored.by_file if stored else {}) | hashes))


def has_checksums(folder: Path, names: list[str]) -> bool:
    """Whether each of these files has one on record."""
    stored = read_json(folder / _CHECKSUMS_FILE, _Checksums)
    return bool(stored and stored.by_file.keys() >= set(names))


def damaged_files(folder: Path, names: list[str]) -> list[str]:
    """Those that are missing, or differ from their checksum. Format 1 has no checksums."""
    stored = read_json(folder / _CHECKSUMS_FILE, _Checksums)
    expected = stored.by_file if stored else {}
    return [
        name
        for name in names
        if not (folder / name).is_file() or (name in expected and whole_hash(folder / name) != expected[name])
    ]

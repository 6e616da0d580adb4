"""The files of a trained model."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from wsipipe.errors import DamagedModelError
from wsipipe.findings import CovariateFindings, HazardRatio, Subgroup
from wsipipe.recipes import AnyFeatureRecipe, digest
from wsipipe.results import (
    Calibration,
    Cohort,
    CohortCount,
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
from wsipipe.stats.covariates import Coding, CovariateModel
from wsipipe.workspace.files import Stored, read_json, write_json
from wsipipe.workspace.layout import Workspace

CARD_FILE, METRICS_FILE, REPORT_FILE, NOVELTY_FILE = "model.json", "metrics.json", "report.html", "novelty.safetensors"
PREDICTIONS_FILE, SPLITS_FILE, EXCLUSIONS_FILE = "predictions.csv", "splits.csv", "exclusions.csv"
MODEL_CARD_FILE = "README.md"
# An empty file, which says that a slide that the model learnt from has been removed
WITHDRAWAL_FILE = ".withdrawal"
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
    covariates: tuple[str, ...] = ()
    specificity: float | None = None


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
    # With covariates, `held_out` is from them and the slide together, and these from "slide" and "covariates" alone.
    alone: dict[str, HeldOut] = {}
    covariate_model: CovariateModel | None = None

    @property
    def of_slide(self) -> HeldOut:
        """What the network gave by itself."""
        return self.alone.get("slide", self.held_out)


class Exported(Struct, frozen=True):
    """What an exported model still says of the bags and folds that it no longer lists."""

    counts: list[CohortCount]
    has_validation: bool
    is_synthetic: bool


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
    # How many training slides were tiled within regions that the user gave. None in older models.
    slides_with_regions: int | None = None
    # Only in an exported model, whose cohort has no bags
    exported: Exported | None = None

    @property
    def held_out(self) -> list[HeldOut]:
        """One for each fold of the plan."""
        return [result.held_out for result in self.results]

    @property
    def network(self) -> str:
        """The name of --model, or of a user's own class."""
        return self.recipe.aggregator or self.recipe.hyperparameters["model"]

    @property
    def alone(self) -> dict[str, list[HeldOut]]:
        """With covariates, as `held_out`: from "slide" and from "covariates" alone."""
        return {arm: [result.alone[arm] for result in self.results] for arm in self.results[0].alone}

    @property
    def counts(self) -> list[CohortCount]:
        """As `Cohort.counts`, of an exported model too."""
        return (self.exported or self.cohort).counts

    @property
    def is_synthetic(self) -> bool:
        """Whether it learnt from the demo's slides."""
        return (self.exported or self.cohort).is_synthetic

    @property
    def has_validation(self) -> bool:
        """Whether every fold had a validation set."""
        return self.exported.has_validation if self.exported else all(fold.val for fold in self.plan.folds)

    @property
    def codings(self) -> list[list[Coding]]:
        """Each fold's, for each covariate. Empty without covariates."""
        return [result.covariate_model.codings for result in self.results if result.covariate_model]


class Metrics(Stored, frozen=True):
    """metrics.json, of a model or of a labelled prediction."""

    # None for a labelled prediction
    splits: str | None
    evaluation: Evaluation
    site_audit: SiteAudit | None
    comparisons: list[Comparison]
    # What gives the output, and the linear model on the same folds
    parts: list[ModelPart] = []
    covariates: CovariateFindings | None = None
    subgroups: list[Subgroup] = []
    hazard_ratios: list[HazardRatio] = []


def exported_key(key: str) -> str:
    """The key of the export of the model that has this key."""
    return digest(key, "exported")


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


def read_all_cards(workspace: Workspace) -> dict[Path, ModelCard]:
    """By folder: the sound cards of the present models, and then of the replaced ones."""
    folders = [*map(workspace.model_folder, workspace.models()), *workspace.replaced_models()]
    return {folder: card for folder in folders if (card := read_json(folder / CARD_FILE, ModelCard))}


class _Checksums(Stored, frozen=True):
    by_file: dict[str, str]


def files_of(card: ModelCard) -> list[str]:
    """The names of all the files that make up a model."""
    folds = (fold_path(Path(), index).name for index in range(len(card.results)))
    about_cohort = () if card.exported else (REPORT_FILE, PREDICTIONS_FILE, SPLITS_FILE, EXCLUSIONS_FILE)
    return [CARD_FILE, METRICS_FILE, NOVELTY_FILE, *about_cohort, *folds]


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

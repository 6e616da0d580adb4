"""Every hyperparameter, and the two recipes. Importing this does not import torch."""

import math
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta

from wsipipe.errors import UsageError
from wsipipe.settings import ModelKind, RecipeKind

MODELS: tuple[str, ...] = get_args(ModelKind)
RECIPES: tuple[str, ...] = get_args(RecipeKind)
CUSTOM = "custom"  # the model of a user's own aggregator

# Raised whenever the same settings would give another model, so that models are trained again
TRAINING_VERSION = 2

Count = Annotated[int, Meta(ge=0)]
PositiveCount = Annotated[int, Meta(ge=1)]
Weight = Annotated[float, Meta(ge=0)]
Positive = Annotated[float, Meta(gt=0)]
Share = Annotated[float, Meta(ge=0, lt=1)]
Fraction = Annotated[float, Meta(gt=0, le=1)]


class Hyperparameters(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """The values here are the default recipe's. docs/methods.md explains each one."""

    model: Literal[ModelKind, "custom"] = "abmil"
    recipe: RecipeKind = "default"

    # Network
    standardise: bool = True
    bag_centring: Annotated[float, Meta(ge=0, le=1)] = 0.5
    damped_components: Count = 32
    initialisation: Literal["uniform", "xavier"] = "uniform"
    hidden: PositiveCount = 128
    dropout: Share = 0.0
    attention: Literal["plain", "gated"] = "plain"
    attention_width: PositiveCount = 64
    attention_activation: Literal["tanh", "relu"] = "tanh"
    attention_bias: bool = True
    attention_dropout: Share = 0.0
    level: Literal["embedding", "instance"] = "embedding"
    heads: PositiveCount = 4
    landmarks: Count = 0
    branches: Literal["single", "multi"] = "single"
    cluster_tiles: PositiveCount = 8
    cluster_weight: Share = 0.3
    subtyping: bool = False

    # Patch scorer and sampling
    scorer: bool = True
    scorer_rounds: PositiveCount = 4
    scorer_wide_share: Fraction = 0.015
    scorer_narrow_share: Fraction = 0.004
    scorer_shrinkage: Annotated[float, Meta(ge=1e-3)] = 0.005
    scorer_sharpness: Positive = 8.0
    sampled_tiles: Count = 32

    # Optimisation
    epochs: PositiveCount = 16
    min_steps: Count = 60
    bags_per_step: PositiveCount = 16
    learning_rate: Positive = 3e-3
    weight_decay: Weight = 2e-3
    bag_noise: Weight = 0.8
    tile_noise: Weight = 0.6
    label_smoothing: Share = 0.2
    cosine_schedule: bool = False
    balance_classes: bool = True
    select_by: Literal["loss", "score", "last", "average"] = "average"
    patience: Count = 0
    min_epochs: Count = 0
    time_bins: PositiveCount = 4
    mixed_precision: bool = True

    # MHIM
    student: Literal["abmil", "transmil", "dsmil"] = "abmil"
    masks: Literal["ham", "l-ham", "r-ham", "lr-ham"] = "r-ham"
    mask_high: Share = 0.01
    mask_high_share: Fraction = 0.5
    mask_high_decay: bool = True
    mask_low: Share = 0.2
    mask_random: Share = 0.5
    consistency_weight: Weight = 0.1
    teacher_temperature: Positive = 0.1
    ema_momentum: Annotated[float, Meta(ge=0, le=1)] | None = None
    ema_schedule: bool = False
    teacher_every: PositiveCount = 8

    def __post_init__(self) -> None:
        for name, value in msgspec.structs.asdict(self).items():
            if value == math.inf:
                raise ValueError(f"{name} must be finite")
        if self.aggregator == "transmil" and self.hidden % self.heads:
            raise ValueError(f"hidden ({self.hidden}) must be a multiple of heads ({self.heads})")
        if self.aggregator == "transmil" and self.landmarks and self.bags_per_step > 1:
            raise ValueError("landmarks cannot be computed on padded bags: set bags_per_step=1 as well")

    @property
    def aggregator(self) -> str:
        """The network that pools, which for MHIM is its student."""
        return self.student if self.model == "mhim" else self.model

    @property
    def method(self) -> str:
        """How it is trained: a key of `training.METHODS`."""
        return "mhim" if self.model == "mhim" else "plain"


_PAPER = {
    "bag_centring": 0, "damped_components": 0, "initialisation": "xavier", "hidden": 512, "dropout": 0.25,
    "attention_width": 128, "heads": 8, "landmarks": 256, "scorer": False, "sampled_tiles": 0, "epochs": 200,
    "min_steps": 0, "bags_per_step": 1, "learning_rate": 2e-4, "weight_decay": 1e-5, "bag_noise": 0, "tile_noise": 0,
    "balance_classes": False, "select_by": "score", "patience": 30, "min_epochs": 132, "ema_momentum": 0.9999,
    "teacher_every": 1, "label_smoothing": 0, "cosine_schedule": True,
}  # fmt: skip
_PAPER_CLAM = {
    "attention": "gated",
    "attention_width": 256,
    "attention_dropout": 0.25,
    "cosine_schedule": False,
    "balance_classes": True,
    "select_by": "loss",
    "patience": 20,
    "min_epochs": 50,
}
# A user's aggregator sees whole bags of standardised features, and gives all of the output.
_CUSTOM = {
    "bag_centring": 0, "damped_components": 0, "scorer": False, "sampled_tiles": 0, "tile_noise": 0,
    "learning_rate": 1e-3, "mixed_precision": False,
}  # fmt: skip

# Changes to the values above, applied in the order: recipe, aggregator, then MHIM with that student.
_PRESETS: dict[str, dict[str, Mapping[str, Any]]] = {
    "default": {
        "clam": {"attention": "gated"},
        "mean": {"scorer": False},
        CUSTOM: _CUSTOM,
        "max": {"scorer": False, "sampled_tiles": 0, "epochs": 6},
    },
    "paper": {
        "all": _PAPER,
        "clam": _PAPER_CLAM,
        "mhim abmil": {"attention_activation": "relu", "attention_bias": False},
        "mhim transmil": {"masks": "l-ham", "mask_low": 0.8, "mask_high": 0.03, "ema_schedule": True},
    },
}


def resolve(model: str, recipe: str = "default", overrides: Mapping[str, object] | None = None) -> Hyperparameters:
    """Return a recipe's settings for a model, with `overrides` on top. Text is read as the type that a key needs."""
    overrides = overrides or {}
    for name, value, choices in (("model", model, MODELS), ("recipe", recipe, RECIPES)):
        if value not in choices and (name, value) != ("model", CUSTOM):
            raise UsageError(f"Unknown {name} {value!r}. Choose from: {', '.join(choices)}.")
        if overrides.get(name, value) != value:
            raise UsageError(f"Choose the {name} with --{name}, not as a hyperparameter.")
    changes = {key: _parse(key, value) for key, value in overrides.items()}
    if model == CUSTOM:
        changes.pop("scorer", None)
    aggregator = changes.get("student", "abmil") if model == "mhim" else model
    settings: dict[str, Any] = {"model": model, "recipe": recipe}
    for preset in ("all", aggregator, f"{model} {aggregator}"):
        settings.update(_PRESETS[recipe].get(preset, {}))
    try:
        return msgspec.convert(settings | changes, Hyperparameters)
    except msgspec.ValidationError as error:
        raise UsageError(f"Bad hyperparameters: {error}.") from None


def _parse(key: str, value: object) -> Any:
    types = {field.name: field.type for field in msgspec.structs.fields(Hyperparameters)}
    if key not in types:
        raise UsageError(
            f"Unknown hyperparameter {key!r}. Choose from: {', '.join(get_close_matches(key, types) or types)}."
        )
    try:
        return msgspec.convert(_as_number(value), types[key], strict=False)
    except msgspec.ValidationError as error:
        choices = [choice for choice in get_args(types[key]) if isinstance(choice, str)]
        reason = f"choose from {', '.join(choices)}" if choices else error
        raise UsageError(f"Bad hyperparameter {key}={value}: {reason}.") from None


def _as_number(value: object) -> object:
    """msgspec reads only JSON's numbers, and people also type `.5`."""
    return f"0{value}" if isinstance(value, str) and value.startswith(".") else value


def unused(hp: Hyperparameters, task: str) -> set[str]:
    """The hyperparameters that do nothing in this model and task."""
    is_mhim, stops_early = hp.model == "mhim", hp.patience > 0 and hp.select_by in ("loss", "score")
    is_used = {
        ("attention", "attention_activation", "attention_bias", "attention_dropout"): hp.aggregator
        in ("abmil", "clam"),
        ("attention_width",): hp.aggregator in ("abmil", "clam", "dsmil"),
        ("hidden", "dropout", "initialisation", "scorer"): hp.model != CUSTOM,
        ("level",): hp.aggregator in ("mean", "max"),
        ("heads", "landmarks"): hp.aggregator == "transmil",
        ("branches", "cluster_tiles", "cluster_weight", "subtyping"): hp.aggregator == "clam",
        (
            "scorer_rounds",
            "scorer_wide_share",
            "scorer_narrow_share",
            "scorer_shrinkage",
            "scorer_sharpness",
        ): hp.scorer,
        ("label_smoothing", "balance_classes"): task == "classification",
        ("time_bins",): task == "survival",
        ("patience",): hp.select_by in ("loss", "score"),
        ("min_epochs",): stops_early,
        ("student", "masks", "mask_high", "mask_high_share", "mask_high_decay", "consistency_weight"): is_mhim,
        ("teacher_temperature", "ema_momentum", "ema_schedule", "teacher_every"): is_mhim,
        ("mask_low",): is_mhim and hp.masks in ("l-ham", "lr-ham"),
        ("mask_random",): is_mhim and hp.masks in ("r-ham", "lr-ham"),
    }
    return {name for names, used in is_used.items() if not used for name in names}


_AGGREGATOR_NAMES = {
    "abmil": "attention-based MIL with {hp.attention} attention (Ilse et al., 2018)",
    "transmil": "TransMIL (Shao et al., 2021)",
    "dsmil": "DSMIL (Li et al., 2021)",
    "clam": "{hp.branches}-branch CLAM (Lu et al., 2021)",
    "mean": "{hp.level}-level mean pooling",
    "max": "{hp.level}-level max pooling",
    CUSTOM: "a custom network, {custom_name}",
}
_CHECKPOINTS = {
    "loss": "the epoch with the lowest validation loss",
    "score": "the epoch with the best validation AUC or concordance",
    "last": "the last epoch",
    "average": "the mean of the weights over the last three quarters of the epochs",
}


def describe(hp: Hyperparameters, custom_name: str = "") -> str:
    """Say what was trained and how, for the methods section of a report."""
    scaled = "standardised on the training slides, " if hp.standardise else ""
    pooling = _AGGREGATOR_NAMES[hp.aggregator].format(hp=hp, custom_name=custom_name)
    if hp.model == "mhim":
        pooling += f", trained with masked hard instance mining ({hp.masks.upper()}; Tang et al., 2023)"
    projected = "" if hp.model == CUSTOM else f"projected to {hp.hidden} dimensions and "
    sentences = [f"Patch features were {scaled}{projected}aggregated by {pooling}."]
    if hp.bag_centring or hp.damped_components:
        sentences.append(
            f"Before the projection, {hp.bag_centring:.0%} of each slide's mean was subtracted and the "
            f"{hp.damped_components} strongest principal components were damped."
        )
    if hp.scorer:
        sentences.append(
            "Linear patch detectors, fitted first as matched filters, were added to the attention logits, and their "
            "smooth maximum was blended with the network's output by a weight chosen on the validation slides."
        )
    length = f"up to {hp.epochs} epochs" if hp.patience else f"{hp.epochs} epochs"
    if hp.min_steps:
        length += f" (more if needed to reach {hp.min_steps} steps)"
    patches = f"at most {hp.sampled_tiles} sampled patches each" if hp.sampled_tiles else "all their patches"
    if hp.bag_noise or hp.tile_noise:
        patches += ", with random noise added to the features"
    sentences.append(
        f"The network was trained with Adam (learning rate {hp.learning_rate:g}) for {length} on batches of up to "
        f"{hp.bags_per_step} slide{'s' * (hp.bags_per_step > 1)} with {patches}; {_CHECKPOINTS[hp.select_by]} "
        "was kept, and predictions used every patch."
    )
    return " ".join(sentences)

"""From a model, a recipe and --set to a model's hyperparameters. Importing this does not import torch."""

import math
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any, NamedTuple, get_args

import msgspec
from msgspec.structs import asdict, fields

from wsipipe.errors import UsageError
from wsipipe.mil.options import (
    NETWORK_OPTIONS,
    InputOptions,
    MhimOptions,
    NetworkOptions,
    Options,
    SampledOptions,
    TransmilOptions,
    TwoStageMhimOptions,
    WholeBagOptions,
)
from wsipipe.settings import ModelKind, RecipeKind

MODELS: tuple[str, ...] = get_args(ModelKind)
RECIPES: tuple[str, ...] = get_args(RecipeKind)
CUSTOM = "custom"  # the model of a user's own aggregator

# Raised whenever the same settings would give another model, so that models are trained again
TRAINING_VERSION = 5

_GROUPS: tuple[type[Options], ...] = (
    InputOptions,
    *NETWORK_OPTIONS.values(),
    SampledOptions,
    WholeBagOptions,
    TwoStageMhimOptions,
)
KEY_TYPES = {field.name: field.type for group in _GROUPS for field in fields(group)}
_REMOVED = ("scorer", "bag_centring", "damped_components", "label_smoothing", "teacher_every")


class Hyperparameters(NamedTuple):
    """The options of each part that a model has."""

    model: str
    recipe: str
    inputs: InputOptions
    network: NetworkOptions | None  # None for the linear model and for a user's own
    training: SampledOptions | WholeBagOptions | None  # None for the linear model
    mhim: MhimOptions | None

    @property
    def aggregator(self) -> str:
        """The network that pools, which for MHIM is its student."""
        return self.mhim.student if self.mhim else self.model

    @property
    def has_detectors(self) -> bool:
        """Whether training looks for focal findings, which it does among principal components."""
        return isinstance(self.training, SampledOptions) and self.training.detectors and self.inputs.components > 0

    @property
    def needs_validation(self) -> bool:
        """Otherwise every slide outside the test fold can train the model."""
        return isinstance(self.training, WholeBagOptions)

    def flat(self) -> dict[str, Any]:
        """As --set names them, and as a model's card stores them."""
        values = {"model": self.model, "recipe": self.recipe}
        for group in (self.inputs, self.network, self.training, self.mhim):
            values |= asdict(group) if group else {}
        return values


_PAPER = {
    "components": 0, "equal_lengths": False, "initialisation": "xavier", "hidden": 512, "dropout": 0.25,
    "attention": "plain", "attention_width": 128, "pool_deviation": False, "heads": 8, "landmarks": 256,
    "attended_patches": 0, "epochs": 200, "min_steps": 0, "bags_per_step": 1, "learning_rate": 2e-4,
    "weight_decay": 1e-5, "balance_classes": False, "cosine_schedule": True, "select_by": "score", "patience": 30,
    "min_epochs": 132, "masks": "r-ham", "mask_high": 0.01, "mask_high_decay": True, "consistency_weight": 0.1,
}  # fmt: skip
_PAPER_CLAM = {
    "attention": "gated", "attention_width": 256, "attention_dropout": 0.25, "cosine_schedule": False,
    "balance_classes": True, "select_by": "loss", "patience": 20, "min_epochs": 50,
}  # fmt: skip
# A sample's maximum is not its bag's, and a user's aggregator cannot be told what a sample stands for.
_ON_WHOLE_BAGS = {"min_steps": 60, "bags_per_step": 16, "weight_decay": 2e-3}

# Changes to the defaults of options.py, applied in the order: all, the aggregator, then MHIM with that student.
_PRESETS: dict[str, dict[str, Mapping[str, Any]]] = {
    "default": {
        "mean": {"detectors": False},
        "max": _ON_WHOLE_BAGS | {"epochs": 6},
        CUSTOM: _ON_WHOLE_BAGS | {"components": 0, "equal_lengths": False, "mixed_precision": False},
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
    overrides = dict(overrides or {})
    for name, value, choices in (("model", model, MODELS), ("recipe", recipe, RECIPES)):
        if value not in choices and (name, value) != ("model", CUSTOM):
            raise UsageError(f"Unknown {name} {value!r}. Choose from: {', '.join(choices)}.")
        if overrides.pop(name, value) != value:
            raise UsageError(f"Choose the {name} with --{name}, not as a hyperparameter.")
    changes = {key: _parse(key, value) for key, value in overrides.items()}
    aggregator = changes.get("student", "abmil") if model == "mhim" else model
    values: dict[str, Any] = {"model": model, "recipe": recipe}
    for preset in ("all", aggregator, f"{model} {aggregator}"):
        values.update(_PRESETS[recipe].get(preset, {}))
    try:
        hp = from_flat(values | changes)
    except msgspec.ValidationError as error:
        raise UsageError(f"Bad hyperparameters: {error}.") from None
    has_landmarks = isinstance(hp.network, TransmilOptions) and hp.network.landmarks
    if has_landmarks and hp.training and hp.training.bags_per_step > 1:
        raise UsageError("Landmarks cannot be computed on padded bags: set bags_per_step=1 as well.")
    return hp


def from_flat(values: Mapping[str, Any]) -> Hyperparameters:
    """Each part takes its own keys from `values`, and the others are passed over."""
    model, recipe = values["model"], values["recipe"]
    if model == "linear":
        return Hyperparameters(model, recipe, InputOptions(components=0, equal_lengths=False), None, None, None)
    is_on_whole_bags = recipe == "paper" or model in ("max", CUSTOM)
    mhim = None
    if model == "mhim":
        mhim = _group(values, TwoStageMhimOptions if is_on_whole_bags else MhimOptions)
    network = None if model == CUSTOM else _group(values, NETWORK_OPTIONS[mhim.student if mhim else model])
    training = _group(values, WholeBagOptions if is_on_whole_bags else SampledOptions)
    return Hyperparameters(model, recipe, _group(values, InputOptions), network, training, mhim)


def is_blended(stored: Mapping[str, Any]) -> bool:
    """Whether these are the hyperparameters of a model from before training version 3."""
    return "scorer" in stored


def from_blended(stored: Mapping[str, Any]) -> Hyperparameters:
    """The network of such a model, without its scorers and its conditioning."""
    as_it_was = {
        "recipe": "paper",
        "components": 0,
        "equal_lengths": False,
        "pool_deviation": False,
        "attended_patches": 0,
    }
    known = {key: value for key, value in stored.items() if value is not None}
    return from_flat(known | as_it_was)._replace(recipe=stored["recipe"])


def _group(values: Mapping[str, Any], kind: type[Options]) -> Any:
    return msgspec.convert(values, kind)


def _parse(key: str, value: object) -> Any:
    if key.startswith(_REMOVED):
        raise UsageError(
            f"The hyperparameter {key!r} has been removed. Leave it out; CHANGELOG.md says what replaces it."
        )
    if key not in KEY_TYPES:
        choices = get_close_matches(key, KEY_TYPES) or KEY_TYPES
        raise UsageError(f"Unknown hyperparameter {key!r}. Choose from: {', '.join(choices)}.")
    # msgspec reads only JSON's numbers, and people also type `.5`.
    spelt = f"0{value}" if isinstance(value, str) and value.startswith(".") else value
    try:
        parsed = msgspec.convert(spelt, KEY_TYPES[key], strict=False)
    except msgspec.ValidationError as error:
        words = [choice for choice in get_args(KEY_TYPES[key]) if isinstance(choice, str)]
        reason = f"choose from {', '.join(words)}" if words else error
        raise UsageError(f"Bad hyperparameter {key}={value}: {reason}.") from None
    if parsed == math.inf:
        raise UsageError(f"Bad hyperparameter {key}={value}: it must be finite.")
    return parsed


def unused(hp: Hyperparameters, task: str) -> set[str]:
    """The hyperparameters that do nothing in this model and task."""
    values = {} if hp.model == "linear" else hp.flat()
    picks_an_epoch = values.get("select_by") in ("loss", "score")
    is_used = {
        "balance_classes": task in ("classification", "ordinal"),
        "time_bins": task == "survival",
        "patience": picks_an_epoch,
        "min_epochs": picks_an_epoch and values["patience"] > 0,
        "mask_low": values.get("masks") in ("l-ham", "lr-ham"),
        "mask_random": values.get("masks") in ("r-ham", "lr-ham"),
        "detectors": bool(values.get("components")),
        "attended_patches": not values.get("landmarks"),
    }
    return {key for key in KEY_TYPES if key not in values or not is_used.get(key, True)}

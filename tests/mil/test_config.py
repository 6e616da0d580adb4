import subprocess
import sys
from pathlib import Path

import pytest

from wsipipe.errors import UsageError
from wsipipe.mil.config import KEY_TYPES, MODELS, RECIPES, from_flat, resolve
from wsipipe.mil.description import describe
from wsipipe.settings import Config, TrainSettings

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("name", "folds", "published"),
    [
        ("camelyon16", 3, ("r-ham", 0.5, 0.01, 0.5, 0.1, False, 30)),
        ("tcga_lung", 4, ("lr-ham", 0.7, 0.02, 1, 0.5, True, 20)),
    ],
)
def test_config_files_hold_the_published_settings(name, folds, published):
    train = Config(ROOT / "pipelines" / "configs" / f"{name}.toml").settings(TrainSettings)
    hp = resolve(train.model, train.recipe, train.set)
    assert (train.folds, hp.model, hp.recipe) == (folds, "mhim", "paper")
    masking = (hp.mhim.masks, hp.mhim.mask_random, hp.mhim.mask_high, hp.mhim.mask_high_share)
    assert (*masking, hp.mhim.consistency_weight, hp.mhim.ema_schedule, hp.training.patience) == published


def test_text_is_read_as_the_type_of_its_key():
    hp = resolve("mhim", overrides={"epochs": "3", "dropout": ".5", "detectors": "false", "student": "transmil"})
    assert (hp.training.epochs, hp.network.dropout, hp.has_detectors, hp.aggregator) == (3, 0.5, False, "transmil")


@pytest.mark.parametrize(
    ("model", "overrides", "message"),
    [
        ("abmi", {}, "Choose from: abmil"),
        ("abmil", {"epoch": 3}, "epochs"),
        ("abmil", {"dropout": 1}, "dropout=1"),
        ("abmil", {"learning_rate": "inf"}, "finite"),
        ("abmil", {"scorer_rounds": 2}, "has been removed.*CHANGELOG"),
        ("abmil", {"label_smoothing": 0}, "has been removed"),
        ("mhim", {"masks": "all"}, "lr-ham"),
        ("abmil", {"model": "mhim"}, "--model"),
        ("transmil", {"heads": 5}, "multiple of heads"),
        ("transmil", {"landmarks": 8}, "bags_per_step=1"),
    ],
)
def test_bad_settings_name_the_fix(model, overrides, message):
    with pytest.raises(UsageError, match=message):
        resolve(model, overrides=overrides)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("model", MODELS)
def test_the_description_mentions_detectors_only_where_they_are_used(model, recipe):
    hp = resolve(model, recipe)
    assert ("detectors" in describe(hp.flat(), "classification")) == hp.has_detectors


def test_every_hyperparameter_is_documented():
    page = (ROOT / "docs" / "methods.md").read_text()
    assert not [name for name in KEY_TYPES if f"`{name}`" not in page]


def test_settings_are_checked_without_torch():
    code = "import sys, wsipipe.mil.config; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("model", MODELS)
def test_stored_hyperparameters_read_back_the_same(model, recipe):
    hp = resolve(model, recipe)
    assert from_flat(hp.flat()) == hp


def test_a_network_has_only_its_own_hyperparameters():
    assert "heads" not in resolve("abmil").flat()
    assert "attention" not in resolve("transmil").flat()

from pathlib import Path

import numpy as np
import pytest
import torch

import wsipipe
from wsipipe import WsipipeError


@pytest.fixture
def labels(here):
    """Imports 160 bags that differ a little by class, and returns their classes."""
    rng, classes = np.random.default_rng(0), np.arange(160) % 8
    centres = rng.normal(size=(8, 32))
    Path("bags").mkdir()
    for number, label in enumerate(classes):
        features = rng.normal(size=(30, 32)) + 0.2 * centres[label] + 0.3 * rng.normal(size=32)
        torch.save(torch.tensor(features), f"bags/s{number}.pt")
    wsipipe.import_features("bags")
    return classes


def train(labels, is_test=None, **options):
    sides = [""] * len(labels) if is_test is None else np.where(is_test, ",test", ",train")
    rows = (f"s{number},type{label}{side}" for number, (label, side) in enumerate(zip(labels, sides, strict=True)))
    Path("labels.csv").write_text("\n".join(["slide_id,label" + ",split" * (is_test is not None), *rows]))
    return wsipipe.train(**options).model


@pytest.mark.parametrize("name", ["abmil", "linear"])
def test_a_model_is_about_as_sure_as_it_is_right(labels, name):
    model = train(labels, model=name, folds=3)
    table = model.predictions.set_index("slide_id").filter(regex="^(p_|label|prediction|fold)")
    accuracy, confidence = (table.label == table.prediction).mean(), table.filter(like="p_").max(axis=1).mean()
    assert accuracy > 0.6 and abs(accuracy - confidence) < 0.12
    again = model.predict(wsipipe.open_features()["s0"].features, [int(table.fold["s0"])])
    assert again.scores == pytest.approx(table.filter(like="p_").loc["s0"].to_numpy(float), abs=1e-4)
    assert "its temperature was fitted" in Path("wsipipe-out/models", name, "report.html").read_text("utf-8")


def test_test_labels_have_no_part_in_the_temperature(labels):
    is_test = np.arange(len(labels)) >= 120
    first = train(labels, is_test, model="linear").predictions
    second = train(np.where(is_test, np.roll(labels, 1), labels), is_test, model="linear").predictions
    assert (first.label != second.label).all()
    assert first.filter(like="p_").equals(second.filter(like="p_"))


def test_a_class_too_small_for_an_inner_split_only_goes_without_a_temperature(labels, monkeypatch):
    for module in ("temperature", "decisions"):
        monkeypatch.setattr(f"wsipipe.steps.crossval.{module}.inner_test_sets", lambda *_: [])
    assert {fold.calibration.scale for fold in train(labels, model="linear").card.results} == {1}
    with pytest.raises(WsipipeError, match="fold 0 has too few in a class"):
        train(labels % 2, model="linear", name="two", specificity=0.9)

import json
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch

import wsipipe
from tests.conftest import QUICK_TRAINING


@pytest.mark.parametrize(
    "options",
    [{}, {"target": "months", "task": "regression", "repeats": 2}, {"time": "months", "event": "dead"}],
    ids=["classes", "regression", "survival"],
)
def test_the_tables_equal_the_files(study, options):
    header, *rows = Path("labels.csv").read_text().splitlines()
    Path("labels.csv").write_text("\n".join([f"{header},months,dead", *(f"{row},{n},1" for n, row in enumerate(rows))]))
    model = wsipipe.train(name="m", **QUICK_TRAINING, **options).model
    for name in ("predictions", "splits"):
        pandas.testing.assert_frame_equal(getattr(model, name), pandas.read_csv(model.folder / f"{name}.csv"))
    stored = json.loads((model.folder / "metrics.json").read_text())["evaluation"]
    for unit in ("slide", "patient"):
        expected = pandas.DataFrame(stored[f"by_{unit}"]["metrics"], dtype=float).T
        np.testing.assert_array_equal(model.metrics.loc[unit].loc[expected.index, expected.columns], expected)
    assert f"{model.metrics['value'].iloc[0]:.3f}" in repr(model)


def test_ids_and_classes_stay_the_text_that_was_given(here):
    Path("bags").mkdir()
    ids, labels = ["007", "NA", "=1+1", "1e3", "-x", "08"], ["None", "+"] * 3
    for slide_id in ids:
        torch.save(torch.rand(5, 8), f"bags/{slide_id}.pt")
    Path("labels.csv").write_text("slide_id,label\n" + "".join(map("{},{}\n".format, ids, labels)))
    wsipipe.import_features("bags")
    table = wsipipe.train(**QUICK_TRAINING).model.predictions
    assert dict(zip(table.slide_id, table.label, strict=True)) == dict(zip(ids, labels, strict=True))
    assert set(wsipipe.predict().predictions.slide_id) == set(wsipipe.open_features()) == set(ids)


def test_predict_returns_its_table_and_takes_a_model_as_an_object(study):
    outcome = wsipipe.predict("slides", model=wsipipe.load_model())
    pandas.testing.assert_frame_equal(outcome.predictions, pandas.read_csv(outcome.path, dtype={"fold": str}))
    np.testing.assert_allclose(outcome.predictions.p_tumor, wsipipe.load_model().predictions.p_tumor, atol=1e-6)


def test_a_bag_may_be_a_tensor_and_a_fold_must_exist(study):
    model, features = wsipipe.load_model(), wsipipe.open_features()["s01"].features
    assert model.predict(torch.from_numpy(features)) == model.predict(features)
    with pytest.raises(wsipipe.UsageError, match="folds 0 to 2"):
        model.predict(features, [3])


@pytest.mark.parametrize(
    "options",
    [{}, {"model": "max"}, {"target": "months", "task": "regression"}, {"time": "months", "event": "dead"}],
    ids=["classes", "with validation", "regression", "survival"],
)
def test_every_model_shows_what_the_linear_model_gives_on_its_folds(study, options):
    header, *rows = Path("labels.csv").read_text().splitlines()
    Path("labels.csv").write_text("\n".join([f"{header},months,dead", *(f"{row},{n},1" for n, row in enumerate(rows))]))
    model = wsipipe.train(name="m", **QUICK_TRAINING | options).model
    linear = wsipipe.train(**options | {"model": "linear", "folds": QUICK_TRAINING["folds"]}).model
    assert model.parts.weight.to_dict() == {"network": 1, "linear": 0}
    expected = [one.metrics.loc["slide"].value.iloc[0] for one in (model, linear)]
    assert model.parts.value.tolist() == pytest.approx(expected, abs=1e-4)
    assert "linear model" in (model.folder / "report.html").read_text().lower()
    assert len(wsipipe.heatmap(min(Path("slides").iterdir()), model="linear", picture_px=400).done) == 1

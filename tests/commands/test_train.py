import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

import wsipipe
from tests.conftest import QUICK_TRAINING
from tests.outputs import table
from wsipipe import UsageError, WsipipeError
from wsipipe.steps.crossval import folds as training


def train(**options):
    return wsipipe.train(**QUICK_TRAINING | options)


def test_the_model_folder_holds_one_held_out_prediction_for_each_slide(study):
    folder = study.out / "models/abmil"
    rows = table(folder / "predictions.csv")
    assert list(rows["s00"]) == ["slide_id", "case_id", "fold", "label", "prediction", "p_normal", "p_tumor"]
    assert {name: row["fold"] for name, row in rows.items()} == {
        name: row["fold"] for name, row in table(folder / "splits.csv").items()
    }
    folds = [[row for row in rows.values() if row["fold"] == str(fold)] for fold in range(3)]
    auc = np.mean(
        [roc_auc_score([row["label"] for row in fold], [float(row["p_tumor"]) for row in fold]) for fold in folds]
    )
    metrics = json.loads((folder / "metrics.json").read_text())
    assert metrics["evaluation"]["by_slide"]["metrics"]["auc"]["value"] == pytest.approx(auc)
    assert (len(rows), auc > 0.9) == (12, True)
    assert len(list(folder.glob("fold-*.safetensors"))) == 3
    assert "256 px at 0.5 µm per pixel" in (folder / "report.html").read_text()


def test_an_interrupted_run_keeps_its_folds_and_a_seed_reproduces_the_result(study, monkeypatch):
    fit, calls = training.fit, []

    def stop_at_the_third(*arguments, **options):
        calls.append(1)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return fit(*arguments, **options)

    monkeypatch.setattr(training, "fit", stop_at_the_third)
    with pytest.raises(KeyboardInterrupt):
        train(name="again")
    assert wsipipe.Workspace().models() == ["abmil"]
    outcome = train(name="again")
    assert len(calls) == 4
    assert table(outcome.path / "predictions.csv") == table(study.out / "models/abmil/predictions.csv")
    assert any(line.startswith("Against abmil: AUC differs by 0.000") for line in outcome.lines)
    assert sorted(path.name for path in (study.out / "models").iterdir()) == ["abmil", "again"]


def test_a_finished_model_is_replaced_only_on_request(study):
    card = (study.out / "models/abmil/model.json").read_bytes()
    assert len(train().reused) == 12
    with pytest.raises(WsipipeError, match=r"seed \(0 against 1\).*--overwrite"):
        train(seed=1)
    assert (study.out / "models/abmil/model.json").read_bytes() == card
    assert len(train(seed=1, overwrite=True).done) == 12
    with pytest.raises(UsageError, match="--name"):
        train(name="../abmil")


def test_changed_labels_train_again_and_the_earlier_model_is_kept(study):
    earlier = wsipipe.load_model().card
    Path("labels.csv").write_text(Path("labels.csv").read_text().replace("s11,p11,tumor", "s11,p11,"))
    outcome = train()
    assert "s11" not in table(outcome.path / "predictions.csv")
    assert any("blank label: s11" in line for line in outcome.lines)
    assert wsipipe.load_model(next((study.out / "models/.replaced").iterdir())).card == earlier


def test_a_labelled_slide_without_features_is_never_dropped_unseen(study):
    (study.features / "s03.h5").unlink()
    with pytest.raises(WsipipeError, match=r"s03.*wsipipe extract"):
        train(name="part")
    outcome = train(name="part", skip_missing=True)
    assert any("without features: s03" in line for line in outcome.lines)
    assert "s03" in (outcome.path / "report.html").read_text()


def test_the_configured_feature_set_is_used_and_otherwise_they_are_listed(study, encoder):
    wsipipe.extract(**encoder, precision="float32")
    with pytest.raises(WsipipeError, match=r"(?s)--features test-resnet-.*--features test-resnet-"):
        train(name="other")
    Path("a.toml").write_text(
        f'[extract]\nencoder = "test_resnet"\nweights = "{encoder["weights"]}"\nprecision = "float32"'
    )
    train(name="other", config="a.toml")
    assert wsipipe.load_model("other").card.recipe.features.precision == "float32"


def test_a_copy_of_a_slide_stays_with_its_original(study, encoder):
    shutil.copy(study.slides / "s01.svs", study.slides / "copy.svs")
    Path("labels.csv").write_text(Path("labels.csv").read_text() + "\ncopy,someone else,tumor")
    wsipipe.tile(study.slides)
    wsipipe.extract(**encoder)
    splits = table(train(name="copies").path / "splits.csv")
    assert list(splits["copy"].values())[2:] == list(splits["s01"].values())[2:]


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["abmil", "mhim"])
def test_a_model_trained_on_a_gpu_scores_the_same_on_a_cpu(study, model):
    held_out = table(train(model=model, name="gpu", gpu=True).path / "predictions.csv")
    predicted = table(wsipipe.predict(study.slides, model="gpu").path)
    np.testing.assert_allclose(
        *([float(row["p_tumor"]) for row in rows.values()] for rows in (held_out, predicted)), atol=1e-3
    )


def test_twin_slides_with_random_labels_score_at_chance_and_keep_their_numeric_ids(here):
    rng, rows = np.random.default_rng(0), ["slide_id,case_id,label"]
    Path("bags").mkdir()
    for patient in range(60):
        look = rng.normal(size=32)
        for number in (2 * patient, 2 * patient + 1):
            torch.save(torch.tensor(look + 0.1 * rng.normal(size=(6, 32))), f"bags/{number:03d}.pt")
            rows.append(f"{number:03d},p{patient},{patient % 2}")
    Path("labels.csv").write_text("\n".join(rows))
    wsipipe.import_features("bags")
    folder = train().path
    auc = json.loads((folder / "metrics.json").read_text())["evaluation"]["by_slide"]["metrics"]["auc"]
    assert auc["low"] < 0.5 < auc["high"] < 0.8
    assert list(table(folder / "splits.csv")) == [f"{number:03d}" for number in range(120)]


@pytest.mark.parametrize(("other", "is_kept"), [("squamous", True), ("normal", False)])
def test_a_stored_model_keeps_its_positive_class_unless_that_is_benign(study, monkeypatch, other, is_kept):
    Path("labels.csv").write_text(Path("labels.csv").read_text().replace("normal", other).replace("tumor", "carcinoma"))
    with monkeypatch.context() as patched:
        patched.setattr("wsipipe.cohort.targets.positivity", lambda _: 0)
        train(name="m")
    assert bool(train(name="m").reused) == is_kept
    assert wsipipe.load_model("m").classes[1] == (other if is_kept else "carcinoma")

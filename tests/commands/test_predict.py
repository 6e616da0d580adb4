import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import wsipipe
from tests.conftest import QUICK_TRAINING, lesion_of, random_weights
from tests.made_slides import section, textured, write_slide
from tests.outputs import arrays, table
from wsipipe import WsipipeError
from wsipipe.steps.inference import external
from wsipipe.workspace import arrays as array_files
from wsipipe.workspace import result_folder
from wsipipe.workspace.arrays import read_header
from wsipipe.workspace.predictions import HeatmapHeader


def tumour_probabilities(path):
    return {name: float(row["p_tumor"]) for name, row in table(path).items()}


def drawn_probability(study, model, slide_id):
    return read_header(study.out / f"heatmaps/{model}/{slide_id}.h5", HeatmapHeader).prediction.score.scores[1]


def test_train_predict_and_heatmap_give_one_score(study):
    outcome = wsipipe.predict(study.slides)
    trained = tumour_probabilities(study.out / "models/abmil/predictions.csv")
    assert tumour_probabilities(outcome.path) == pytest.approx(trained, rel=1e-4)
    assert {row["basis"] for row in table(outcome.path).values()} == {"held out"}
    wsipipe.heatmap(study.slides / "s04.svs")
    assert drawn_probability(study, "abmil", "s04") == pytest.approx(trained["s04"], rel=1e-4)
    assert len(wsipipe.predict(study.slides).reused) == 12


def test_a_copied_model_evaluates_an_external_cohort_without_its_own_patients(study, encoder):
    shutil.copytree(study.out / "models/abmil", "shared model")
    rows = ["slide_id,case_id,label", "renamed,e9,normal", "relative,P03,tumor", "broken,e8,tumor"]
    for number in range(4):
        write_slide(Path(f"external/s{number:02d}.svs"), section(seed=50 + number, lesion=lesion_of(number)))
        rows.append(f"s{number:02d},e{number},{('Normal', 'Tumor')[number % 2]}")
    write_slide(Path("external/relative.svs"), section(seed=60, lesion=lesion_of(1)))
    write_slide(
        Path("external/odd.svs"),
        np.pad(textured(900, 900, colour=(190, 150, 90)), ((200, 200), (200, 200), (0, 0)), constant_values=243),
    )
    shutil.copy(study.slides / "s00.svs", "external/renamed.svs")
    Path("external/broken.svs").touch()
    Path("external.csv").write_text("\n".join(rows))
    outcome = wsipipe.predict(
        "external", model="shared model", workspace="new", labels="external.csv", weights=encoder["weights"]
    )
    rows, summary = table(outcome.path), "\n".join(outcome.lines)
    assert [rows[f"s{number:02d}"]["prediction"] for number in range(4)] == ["normal", "tumor"] * 2
    assert [rows[name]["basis"] for name in ("s00", "renamed", "relative")] == ["new", "held out", "held out"]
    assert [name for name, row in rows.items() if row["unlike_training"] == "1"] == ["odd"]
    assert "trained on this slide or patient: relative, renamed" in summary
    assert "without features: broken" in summary
    assert json.loads(next(Path("new").rglob("metrics.json")).read_text())["evaluation"]["by_slide"]["count"] == 4

    features = arrays(next(Path("new/features").glob("*/s01.h5")))["features"]
    by_fold = [wsipipe.load_model("shared model").predict(features, [fold]).scores[1] for fold in range(3)]
    assert float(rows["s01"]["p_tumor"]) == pytest.approx(np.mean(by_fold))
    assert float(rows["s01"]["spread"]) == pytest.approx(np.std(by_fold, ddof=1), rel=1e-3)


def test_an_outside_slide_never_replaces_or_passes_for_its_namesake(study, encoder):
    before = (study.features / "s00.h5").read_bytes()
    write_slide(Path("other/s00.svs"), section(seed=70, lesion=lesion_of(1)))
    wsipipe.predict(study.slides / "s00.svs")
    outcome = wsipipe.predict("other", weights=encoder["weights"])
    rows = table(outcome.path)
    assert (study.features / "s00.h5").read_bytes() == before
    assert [(row["basis"], row["prediction"]) for row in rows.values()] == [
        ("held out", "normal"),
        ("held out", "tumor"),
    ]
    assert [row["label"] for row in rows.values()] == ["normal", ""]
    assert len(wsipipe.train(**QUICK_TRAINING).reused) == 12


def test_a_later_slide_of_a_cohort_patient_is_scored_by_that_patients_fold(study, encoder):
    Path("labels.csv").write_text(Path("labels.csv").read_text() + "\nlater.svs,p05,")
    folds = table(wsipipe.train(**QUICK_TRAINING).path / "predictions.csv")
    row = table(wsipipe.predict(write_slide(Path("later.svs"), section(seed=80)), weights=encoder["weights"]).path)[
        "later"
    ]
    assert (row["basis"], row["fold"]) == ("held out", folds["s05"]["fold"])


def test_a_slide_that_no_fold_held_out_is_said_to_be_trained_on(study):
    header, *rows = Path("labels.csv").read_text().splitlines()
    Path("split.csv").write_text(
        "\n".join([f"{header},split", *(f"{row},{'test' if i < 4 else 'train'}" for i, row in enumerate(rows))])
    )
    assert list(
        table(wsipipe.train(set=QUICK_TRAINING["set"], labels="split.csv", name="split").path / "predictions.csv")
    ) == [
        "s00",
        "s01",
        "s02",
        "s03",
    ]
    outcome = wsipipe.predict([study.slides / "s00.svs", study.slides / "s07.svs"], model="split")
    assert [row["basis"] for row in table(outcome.path).values()] == ["held out", "trained on"]
    assert any("trained on" in line and line.endswith("s07") for line in outcome.lines)


def test_a_model_of_pooled_patients_scores_one_slide_as_in_training(study):
    rows = (f"s{number:02d},p{number % 6},{('normal', 'tumor')[number % 2]}" for number in range(12))
    Path("pairs.csv").write_text("\n".join(["slide_id,case_id,label", *rows]))
    folder = wsipipe.train(**QUICK_TRAINING, labels="pairs.csv", name="pooled", pool_patients=True).path
    trained = tumour_probabilities(folder / "predictions.csv")
    assert trained["s07"] == trained["s01"]
    predicted = tumour_probabilities(wsipipe.predict(study.slides / "s07.svs", model="pooled").path)
    wsipipe.heatmap(study.slides / "s07.svs", model="pooled")
    assert [predicted["s07"], drawn_probability(study, "pooled", "s07")] == pytest.approx(
        [trained["s07"]] * 2, rel=1e-4
    )
    drawn = arrays(study.out / "heatmaps/pooled/s07.h5")
    assert len(drawn["attention"]) == len(drawn["coords"]) == len(arrays(study.features / "s07.h5")["coords"])


def test_other_weights_or_features_or_a_broken_model_are_refused(study, encoder):
    write_slide(Path("new.svs"), section(seed=90))
    with pytest.raises(WsipipeError, match="--weights"):
        wsipipe.predict("new.svs")
    with pytest.raises(WsipipeError, match="weights_digest differs"):
        wsipipe.predict("new.svs", weights=random_weights(Path("other.safetensors"), seed=1)["weights"])
    with pytest.raises(WsipipeError, match=r"precision \('auto' against 'float32'\)"):
        wsipipe.predict(study.slides, features=wsipipe.extract(**encoder, precision="float32").path.name)
    shutil.copy(study.out / "models/abmil/novelty.safetensors", study.out / "models/abmil/fold-1.safetensors")
    with pytest.raises(WsipipeError, match=r"fold-1\.safetensors is missing, damaged or from another model"):
        wsipipe.predict(study.slides)


@pytest.mark.parametrize("is_imported", [False, True])
def test_each_header_and_the_sheet_are_read_once(study, monkeypatch, is_imported):
    place = {"workspace": "imported" if is_imported else study.out}
    if is_imported:
        wsipipe.import_features(study.features, **place)
        wsipipe.train(**place, **QUICK_TRAINING)
    reads = Counter()

    def counting(read):
        return lambda path, *others, **named: reads.update([path.name]) or read(path, *others, **named)

    for module in (result_folder, array_files):
        monkeypatch.setattr(module, "read_header", counting(module.read_header))
    monkeypatch.setattr(external, "read_sheet", counting(external.read_sheet))
    for _ in range(2):
        reads.clear()
        wsipipe.predict(() if is_imported else "slides", labels="labels.csv", **place)
        assert reads == dict.fromkeys(["labels.csv", *(f"s{number:02d}.h5" for number in range(12))], 1)

import re
import shutil
from pathlib import Path

import h5py
import numpy as np
import pandas
import pytest

import wsipipe
from tests.conftest import lesion_of
from tests.made_slides import section, write_slide
from tests.outputs import arrays
from wsipipe import WsipipeError


def all_bytes(folder):
    return b"".join(path.name.encode() + path.read_bytes() for path in Path(folder).rglob("*") if path.is_file())


@pytest.mark.parametrize(
    "options",
    [
        {
            "covariates": "age,sex",
            "specificity": 0.8,
            "subgroups": "case_id",
            "model": "abmil",
            "set": {"min_steps": 0, "epochs": 1},
        },
        {"time": "months", "event": "dead", "pool_patients": True},
        {"target": "grade", "task": "ordinal", "order": "low,middle,high", "splits": "P0001-folds.csv"},
        {"target": "months", "task": "regression"},
    ],
)
def test_an_export_names_no_one_and_scores_as_its_source(clinical, options):
    table = pandas.read_csv("labels.csv")
    table.assign(fold=table.case_id.str[1:].astype(int) % 3)[["slide_id", "fold"]].to_csv(
        "P0001-folds.csv", index=False
    )
    table[1:].assign(site="Hospital " + table.sex).to_csv("P0002-sheet.csv", index=False)
    source = clinical(labels="P0002-sheet.csv", **options).model
    wsipipe.export("m", to="release")
    assert b"P00" in all_bytes(source.folder)
    assert not [word for word in (b"P00", b"Hospital", str(Path.cwd()).encode()) if word in all_bytes("release")]
    assert not any(bag.fingerprints[0].encode() in all_bytes("release") for bag in source.card.cohort.bags)

    wsipipe.import_features("outside/features", workspace="theirs")
    theirs = wsipipe.predict(model="release", labels="outside/clinical.csv", workspace="theirs")
    ours = wsipipe.predict(features="outside", labels="outside/clinical.csv")
    assert theirs.predictions.drop(columns="basis").equals(ours.predictions.drop(columns="basis"))
    assert (set(theirs.predictions.basis), set(ours.predictions.basis)) == ({"unknown"}, {"new"})
    assert "Held out" in str(ours) and "Held out" not in str(theirs)
    report = Path(theirs.lines[-1].removeprefix("Report: ")).read_text()
    assert "does not know whom" in report and not re.search("held.out", report, re.IGNORECASE)
    assert wsipipe.load_model("release").metrics.equals(source.metrics)
    card = Path("release/README.md").read_text()
    assert f"| All | {len(table) - 1} | 90 | 2 |" in card
    assert ("--model THIS_FOLDER --labels SHEET\n" in card) == ("covariates" in options)


def test_an_export_draws_and_scores_slides_and_imported_features_of_its_encoder(study, encoder):
    write_slide(Path("new/n1.svs"), section(seed=31, lesion=lesion_of(1)))
    wsipipe.export(to="release")
    weights = {"weights": encoder["weights"]}
    ours = arrays(wsipipe.heatmap("new", picture_px=400, **weights).path / "n1.h5")
    theirs = arrays(
        wsipipe.heatmap("new", model="release", workspace="theirs", picture_px=400, **weights).path / "n1.h5"
    )
    assert (ours["evidence"] == theirs["evidence"]).all()
    expected = wsipipe.predict("new").predictions.p_tumor[0]

    Path("clam").mkdir()
    with h5py.File("clam/n1.h5", "w") as file:
        file.update({name: arrays(study.features / "n1.h5")[name] for name in ("features", "coords")})
    for name in ("uni", encoder["encoder"]):
        wsipipe.import_features("clam", workspace=name, encoder=name)
    assert wsipipe.predict(model="release", workspace=encoder["encoder"]).predictions.p_tumor[0] == expected
    with pytest.raises(WsipipeError, match="differ in encoder"):
        wsipipe.predict(model="release", workspace="uni")


def test_the_model_card_has_the_licence_and_threshold_and_keeps_names_as_text(clinical):
    shutil.rmtree("wsipipe-out")
    Path("labels.csv").write_text(Path("labels.csv").read_text().replace("recurred", "<img src=x>|[a](b)"))
    wsipipe.import_features("features", encoder="uni_v1")
    source = clinical(features=None, positive="cured").model
    card = (wsipipe.export(to="release").path / "README.md").read_text()
    threshold = pandas.read_csv(source.folder / "tables/thresholds.csv").threshold.mean()
    assert "CC BY-NC-ND" in card and f"called cured above a probability of {threshold:.4g}" in card
    assert "wsipipe predict --model THIS_FOLDER\n" in card
    assert r"| \<img src=x>\|\[a\](b) |" in card


def test_export_overwrites_nothing_and_an_export_is_no_cohort(clinical):
    clinical()
    wsipipe.export(to="release")
    Path("release/README.md").write_text("Our study")
    assert "already holds" in str(wsipipe.export(to="release")) and Path("release/README.md").read_text() == "Our study"
    with pytest.raises(WsipipeError, match="not empty"):
        wsipipe.export(to="outside")
    for use in (lambda: wsipipe.compare("m", "release"), lambda: wsipipe.load_model("release").predictions):
        with pytest.raises(WsipipeError, match="exported model"):
            use()


def test_beside_its_source_an_export_leaves_the_training_patients_out(clinical):
    clinical()
    wsipipe.export(to="release")
    assert "Nothing is left to evaluate" in str(wsipipe.predict(model="release", features="CLAM", labels="labels.csv"))


@pytest.mark.parametrize(
    ("columns", "options", "obstacle"),
    [
        ({"site": lambda rows: rows.sex}, {"covariates": "site", "group_by": "patient"}, "covariate site names the"),
        ({"site": lambda rows: rows.sex}, {"covariates": "sex", "group_by": "patient"}, "covariate sex names the"),
        ({"site": lambda rows: rows.sex}, {"target": "site"}, "classes name the sites"),
        ({"race": lambda rows: np.where(rows.case_id < "P0004", "b", "a")}, {"covariates": "race"}, r"'b' \(4 pat"),
        ({"hospital_name": lambda rows: rows.sex}, {"covariates": "hospital_name"}, "hospital_name names the"),
        ({"BRCA": lambda rows: 1 * (rows.case_id == "P0001")}, {"covariates": "BRCA"}, r"1.0 \(1 patient"),
        ({"cea": lambda rows: rows.months * (rows.case_id < "P0002")}, {"covariates": "cea"}, "differs from its usual"),
        (
            {"site": lambda rows: rows.sex, "scanner": lambda rows: rows.sex + " " + rows.KRAS},
            {"covariates": "scanner"},
            "scanner names the sites",
        ),
        ({"label": lambda rows: rows.label.where(rows.case_id > "P0003", "odd")}, {}, r"'odd' \(4 patients"),
        ({"psa": lambda rows: rows.months[rows.case_id < "P0005"]}, {"covariates": "psa"}, "psa is known, or"),
        ({"months": lambda rows: rows.months[rows.case_id < "P0008"]}, {"folds": 4}, "4 folds for 8 patients"),
        ({"months": lambda rows: rows.months[rows.case_id < "P0012"]}, {"repeats": 6}, "18 folds for 12 patients"),
    ],
)
def test_a_model_that_would_tell_of_a_site_or_a_patient_is_not_exported(clinical, columns, options, obstacle):
    pandas.read_csv("labels.csv").assign(**columns).to_csv("labels.csv", index=False)
    clinical(**options | ({"target": "months", "task": "regression"} if "months" in columns else {}))
    with pytest.raises(WsipipeError, match=obstacle):
        wsipipe.export(to="release")
    assert not Path("release").exists()


@pytest.mark.parametrize("change", ["label", "slide", "features and slide"])
def test_a_model_that_is_out_of_date_is_not_exported_from_anywhere(clinical, change):
    folder = clinical().path
    if change == "label":
        Path("labels.csv").write_text(Path("labels.csv").read_text().replace("recurred", "cured", 1))
    else:
        wsipipe.remove(slide="P0001-a", features="CLAM" if "features" in change else None, yes=True)
    for place in ({}, {"workspace": "elsewhere"}):
        with pytest.raises(WsipipeError, match="is out of date"):
            wsipipe.export(folder, to="release", **place)
    wsipipe.import_features("features")
    clinical()
    assert wsipipe.export(to="release").path.is_dir()

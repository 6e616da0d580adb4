"""Studies that would be flattered, or turned around, are stopped or put right by default."""

import os
from pathlib import Path

import numpy as np
import pandas
import pytest

import wsipipe
from wsipipe import WsipipeError


def test_slides_of_unnamed_patients_stop_training(clinical):
    with pytest.raises(WsipipeError, match="P0000-a and P0000-b look like slides of one patient"):
        clinical(labels=pandas.read_csv("labels.csv").drop(columns="case_id"))


def test_a_second_hospitals_patient_numbers_are_not_taken_for_the_firsts(clinical):
    def numbered(path, site):
        sheet = pandas.read_csv(path)
        return sheet.assign(case_id=sheet.case_id.str[1:].astype(int), site=site)

    clinical(labels=numbered("labels.csv", "Bern"))
    outside = numbered("outside/clinical.csv", "Lyon")
    with pytest.raises(WsipipeError, match=r"at Bern and at Lyon.*as in Lyon-0"):
        wsipipe.predict(features="outside", labels=outside)
    assert set(wsipipe.predict(features="outside").predictions.basis) == {"new"}
    answered = wsipipe.predict(features="outside", labels=outside.assign(case_id="Lyon-" + outside.case_id.astype(str)))
    assert "Held out, 30 slides" in str(answered)


def test_without_sites_other_labels_show_that_the_numbers_are_other_peoples(clinical):
    own, outside = (pandas.read_csv(path) for path in ("labels.csv", "outside/clinical.csv"))
    clinical(labels=own.assign(case_id=own.case_id.str[3:]))
    with pytest.raises(WsipipeError, match=r"24 case_ids are those of the model's patients, but \d+ of them"):
        wsipipe.predict(features="outside", labels=outside.assign(case_id=outside.case_id.str[3:]))


def test_naming_patients_after_training_keeps_the_folds_even(clinical):
    sheet = pandas.read_csv("labels.csv")[:100]
    clinical(labels=sheet.assign(case_id=sheet.slide_id), folds=5)
    pairs = sheet.sort_values("label").assign(case_id=np.arange(100) // 2)
    assert set(clinical(labels=pairs, folds=5).model.predictions.fold.value_counts()) <= {18, 20, 22}


@pytest.mark.parametrize(("flag", "column"), [("event", "censorship"), ("event", "CNSR"), ("censored", "dead")])
def test_a_status_column_that_contradicts_its_flag_is_refused(clinical, flag, column):
    sheet, other = pandas.read_csv("labels.csv"), {"event": "censored", "censored": "event"}[flag]
    with pytest.raises(wsipipe.UsageError, match=f"Give --{other} {column}"):
        clinical(labels=sheet.assign(**{column: sheet.dead}), time="months", **{flag: column})


def test_many_covariates_do_not_flatter_a_chosen_specificity(clinical):
    sheet = pandas.read_csv("labels.csv")
    noise = pandas.DataFrame(np.random.default_rng(0).normal(size=(len(sheet), 50))).add_prefix("marker")
    model = clinical(labels=sheet.join(noise), covariates=list(noise), specificity=0.9, target="KRAS").model
    assert model.metrics.value["slide"]["specificity"] > 0.8


def test_the_folds_do_not_depend_on_the_positive_class(clinical):
    sheet = pandas.read_csv("labels.csv")
    sheet["site"] = sheet.case_id.str[1:].astype(int) % 17
    wsipipe.import_features("features", workspace="apart")
    first = clinical(labels=sheet, positive="cured").model.splits
    assert first.equals(clinical(labels=sheet, positive="recurred", workspace="apart").model.splits)


@pytest.mark.parametrize("options", [{"positive": "mutant"}, {"specificity": 0.9}])
def test_a_target_of_one_class_stops_no_other(clinical, options):
    outcome = clinical(labels=pandas.read_csv("labels.csv").assign(KRAS="wildtype"), target=["TP53", "KRAS"], **options)
    assert list(outcome.models) == ["TP53"] and "nothing to learn" in outcome.failed["KRAS"]


def test_a_models_splits_are_read_back_whatever_its_ids_start_with(here):
    slide_ids = [f"{start}{number}x" for start in "-+@=" for number in range(3)]
    wsipipe.import_features(dict(zip(slide_ids, np.random.default_rng(0).normal(size=(12, 4)), strict=True)))
    sheet = pandas.DataFrame({"slide_id": slide_ids, "case_id": range(12), "label": ["a", "b"] * 6})
    first = wsipipe.train(labels=sheet, folds=3)
    assert wsipipe.train(labels=sheet, splits=first.path / "splits.csv", name="b").model.splits.equals(
        first.model.splits
    )


@pytest.mark.parametrize("step", ["predictions/.replaced", "models/m", "patients"])
def test_a_training_that_is_killed_while_it_stores_is_finished_by_the_next(clinical, step):
    clinical()
    wsipipe.predict(features="CLAM")
    pandas.read_csv("labels.csv").assign(label=lambda rows: rows.TP53, case_id=lambda rows: rows.case_id + "x").to_csv(
        "labels.csv"
    )
    if not (child := os.fork()):

        def dying(move):
            return lambda old, new: os._exit(9) if f"wsipipe-out/{step}" in str(new) else move(old, new)

        os.rename, os.replace = dying(os.rename), dying(os.replace)
        try:
            clinical(threads=1)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
    assert clinical().model.classes == ("wildtype", "mutant")
    assert not Path("wsipipe-out/predictions/m.csv").exists() and not list(Path("wsipipe-out/models").glob("*.tmp"))
    assert any("P0000x" in path.read_text() for path in Path("wsipipe-out/patients").glob("*.json"))

from pathlib import Path

import numpy as np
import pandas
import pytest
from lifelines import CoxPHFitter
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import wsipipe
from wsipipe import WsipipeError

BOTH = {"covariates": ["age", "sex"], "positive": "recurred"}
SURVIVAL = {"covariates": "age,sex", "time": "months", "event": "dead"}
BRIEF = {"model": "abmil", "set": {"min_steps": 30, "epochs": 2, "hidden": 16}}


def sheet():
    return pandas.read_csv("labels.csv").set_index("slide_id")


def test_three_arms_are_scored_on_the_same_folds_and_the_slide_is_as_it_would_be_alone(clinical):
    model, alone = clinical(**BOTH, **BRIEF).model, clinical(name="alone", positive="recurred", **BRIEF).model
    table = model.predictions
    assert table.slide_p_recurred.equals(alone.predictions.p_recurred)
    aucs = {
        arm: np.mean(
            [roc_auc_score(fold.label == "recurred", fold[f"{prefix}p_recurred"]) for _, fold in table.groupby("fold")]
        )
        for arm, prefix in {"slide": "slide_", "covariates": "covariates_", "both": ""}.items()
    }
    assert model.arms.value.to_dict() == pytest.approx(aucs)
    assert model.arms.lead_of_both["covariates"] == pytest.approx(aucs["both"] - aucs["covariates"])
    assert aucs["both"] > max(aucs["slide"], aucs["covariates"])


def test_the_covariates_alone_are_a_logistic_regression_with_blanks_filled_from_training(clinical):
    model, known = clinical(**BOTH).model, sheet()
    table = model.predictions.set_index("slide_id")
    is_tested = table.fold == 0
    train, age = known[~is_tested], known.age.fillna(known.age[~is_tested].median())
    terms = np.c_[(age - train.age.mean()) / train.age.std(ddof=0), pandas.get_dummies(known.sex)]
    weights = 1 / train.groupby("case_id").case_id.transform("size")
    fitted = LogisticRegression(class_weight="balanced").fit(terms[~is_tested], train.label, weights)
    share = (train.label == "recurred").mean()
    odds = np.exp(fitted.decision_function(terms[is_tested])) * share / (1 - share)
    assert table.covariates_p_recurred[is_tested].to_numpy() == pytest.approx(odds / (1 + odds), abs=2e-3)


@pytest.mark.parametrize("options", [BOTH | {"specificity": 0.8}, SURVIVAL])
def test_the_test_patients_choose_nothing(clinical, options):
    known = sheet()
    known["split"] = np.where(known.case_id < "P0030", "test", "train")
    known.to_csv("labels.csv")
    before = clinical(**options, folds=None).model.card.results[0]
    changed = (known.split == "test") & (known.case_id > "P0000")
    known.loc[changed, ["label", "age", "sex", "months"]] = ["cured", 99, "other", 1]
    known.to_csv("labels.csv")
    after = clinical(**options, folds=None).model.card.results[0]
    assert (after.covariate_model, after.held_out.scores[0]) == (before.covariate_model, before.held_out.scores[0])
    assert (after.held_out.class_shares, after.held_out.risk_cutoff) == (
        before.held_out.class_shares,
        before.held_out.risk_cutoff,
    )


def test_a_chosen_specificity_sets_the_threshold_that_every_output_uses(clinical):
    outcomes = [clinical(positive="recurred", specificity=wanted, name=str(wanted)) for wanted in (0.5, 0.9)]
    reached = [outcome.model.metrics.value["slide"] for outcome in outcomes]
    assert [one["specificity"] for one in reached] == pytest.approx([0.5, 0.9], abs=0.12)
    assert reached[0]["sensitivity"] > reached[1]["sensitivity"]
    table, thresholds = (
        outcomes[1].model.predictions,
        pandas.read_csv(outcomes[1].path / "tables/thresholds.csv").threshold,
    )
    assert (table.prediction == "recurred").equals(table.p_recurred > table.fold.map(thresholds))
    new = wsipipe.predict(model="0.9", features="outside").predictions
    assert (new.prediction == "recurred").equals(new.p_recurred > thresholds.mean())
    with pytest.raises(wsipipe.UsageError, match="two classes"):
        clinical(target="grade", specificity=0.9)


def test_hazard_ratios_match_lifelines_and_the_cutoff_is_the_training_patients_median(clinical):
    model, known, bags = clinical(**SURVIVAL).model, sheet(), wsipipe.open_features("CLAM")
    table = model.predictions.set_index("slide_id").join(known[["age", "sex"]])
    for fold in range(3):
        train = table[table.fold != fold]
        risks = pandas.Series({name: model.predict(bags[name].features, [fold]).scores[0] for name in train.index})
        cutoff = risks.groupby(train.case_id).mean().median()
        assert model.card.results[fold].of_slide.risk_cutoff == pytest.approx(cutoff)
        table.loc[table.fold == fold, "filled"] = table.age.fillna(train.age.median())
    patients = (
        table.assign(male=table.sex == "male")
        .groupby("case_id")[["time", "event", "slide_risk", "filled", "male", "fold"]]
        .mean()
    )
    patients["slide_risk"] /= patients.slide_risk.std()
    found = model.hazard_ratios.query("source == 'slide' and contrast == 'per SD of risk'").set_index("is_adjusted")
    for is_adjusted, data in {False: patients.drop(columns=["filled", "male"]), True: patients}.items():
        expected = CoxPHFitter().fit(data, "time", "event", strata="fold").summary.loc["slide_risk"]
        columns = ["exp(coef)", "exp(coef) lower 95%", "exp(coef) upper 95%"]
        assert list(found.loc[is_adjusted, ["value", "low", "high"]]) == pytest.approx(
            list(expected[columns]), rel=1e-3
        )
    assert set(found.events) == {patients.event.sum()}


@pytest.mark.parametrize(
    "options",
    [BOTH, SURVIVAL, {"covariates": "sex", "target": "months", "task": "regression", "pool_patients": True},
     {"covariates": "age", "target": "grade", "task": "ordinal", "order": "low,middle,high", "repeats": 2}],
)  # fmt: skip
def test_predict_repeats_the_held_out_scores_and_reports_on_an_outside_cohort(clinical, options):
    model = clinical(**options, subgroups="sex").model
    columns = [name for name in model.predictions if name.endswith(("risk", "_high", "_cured", "prediction"))]
    expected = model.predictions.groupby("slide_id")[columns].mean(numeric_only=True)
    again = wsipipe.predict().predictions.set_index("slide_id")
    assert again[expected.columns].to_numpy() == pytest.approx(expected.to_numpy(), abs=1e-5)
    lines = wsipipe.predict(features="outside", labels="outside/clinical.csv").lines
    report = Path(lines[-1].removeprefix("Report: ")).read_text()
    for text in ("The covariates alone", "sex: female", "The training cohort held 113 slides", "mean of an ensemble"):
        assert text in report


def test_predict_reads_covariates_without_labels_and_names_what_is_missing(clinical):
    model, new = clinical(**BOTH).model, pandas.read_csv("outside/clinical.csv")[["slide_id", "age", "sex"]]

    def predict(table):
        table.to_csv("new.csv", index=False)
        return wsipipe.predict(features="outside", labels="new.csv")

    with pytest.raises(WsipipeError, match=r"needs the covariates age, sex.*--labels"):
        wsipipe.predict(features="outside")
    for table, message in (
        (new.drop(columns="sex"), "no column is named 'sex'.*as a covariate"),
        (new.assign(sex="F"), "sex holds F, and the model knows only female, male"),
        (new.assign(age=new.age * 365), "age holds values such as .* same unit"),
    ):
        with pytest.raises(WsipipeError, match=message):
            predict(table)
    outcome = predict(new.assign(sex=new.sex.str.upper())[1:])
    assert list(outcome.failed) == ["X0000-a"]
    assert any(line.startswith("age is blank") and "X0009-a" in line for line in outcome.lines)
    first, older = (predict(new.assign(age=new.age + years)).predictions.p_recurred for years in (0, 10))
    assert (older >= first).all() and (older > first).mean() > 0.8
    score = model.predict(wsipipe.open_features("outside")["X0000-a"].features, covariates=new.iloc[0].to_dict())
    assert score.scores[1] == pytest.approx(first[0])


def test_a_changed_covariate_trains_again_and_a_new_subgroup_does_not(clinical):
    clinical(**BOTH)
    again = clinical(**BOTH, subgroups=["KRAS"])
    assert again.reused and list(again.model.subgroups.index) == [("KRAS", "mutant"), ("KRAS", "wildtype")]
    assert not (clinical(**BOTH).path / "figures/subgroups.pdf").exists()
    sheet().assign(age=lambda table: table.age[::-1].to_numpy()).to_csv("labels.csv")
    assert "out of date" in str(wsipipe.status())
    assert clinical(**BOTH).done


def test_a_score_that_took_a_dash_for_a_blank_is_made_again(clinical):
    clinical(labels=sheet().assign(ER=lambda rows: np.where(rows.TP53 == "mutant", "-", "+")), covariates="ER")
    rows = wsipipe.predict().predictions
    for path in Path("wsipipe-out/predictions/m/slides").iterdir():
        path.write_text(path.read_text().replace('"scoring_version": 2', '"scoring_version": 1'))
    assert wsipipe.predict().done == list(rows.slide_id[sheet().TP53.to_numpy() == "mutant"])


def test_a_later_slide_is_in_its_patients_risk_group(clinical):
    rows = sheet()
    trained = clinical(labels=rows[~rows.index.str.endswith("b")], time="months", event="dead").model.predictions
    table = wsipipe.predict(labels=rows).predictions
    assert len(table) > len(trained) and list(table.risk_group) == list(
        trained.set_index("case_id").risk_group[table.case_id]
    )

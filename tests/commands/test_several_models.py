"""Several targets in one `train`, ordinal targets, and `compare`."""

import collections

import numpy as np
import pandas
import pytest
from sklearn.metrics import cohen_kappa_score, roc_auc_score

import wsipipe
from wsipipe import WsipipeError
from wsipipe.workspace.bag_files import BagFiles


def mean_auc(table, positive="recurred"):
    return np.mean([roc_auc_score(one.label == positive, one[f"p_{positive}"]) for _, one in table.groupby("fold")])


def test_several_targets_read_each_bag_once_and_give_the_models_that_each_would_alone(clinical, monkeypatch):
    table = pandas.read_csv("labels.csv")
    table.assign(KRAS=table.KRAS.where(table.case_id > "P0010"), rare=table.case_id == "P0001").to_csv("labels.csv")
    reads, read = collections.Counter(), BagFiles.read
    monkeypatch.setattr(BagFiles, "read", lambda self, index, *rows: reads.update([index]) or read(self, index, *rows))
    brief = {"model": "abmil", "set": {"min_steps": 40, "epochs": 2, "hidden": 16}}
    outcome = clinical(target=["KRAS", "rare", "TP53"], **brief)
    assert (len(reads), set(reads.values()), list(outcome.failed)) == (len(table), {1}, ["rare"])
    assert outcome.models["TP53"].predictions.equals(clinical(target="TP53", **brief).model.predictions)
    found = pandas.read_csv(outcome.path / "targets.csv").set_index("target")
    assert found.auc["TP53"] == pytest.approx(mean_auc(outcome.models["TP53"].predictions, "mutant"))
    assert found.p_holm["TP53"] == pytest.approx(2 * found.p_value["TP53"]) and found.p_holm["KRAS"] > 0.05
    assert not clinical(target=["KRAS", "TP53"], **brief).done
    with pytest.raises(WsipipeError, match="no column is named 'BRAF'"):
        clinical(target=["KRAS", "BRAF"])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"model": "abmil"},
        {"model": "mhim", "recipe": "paper", "set": {"epochs": 2, "hidden": 16, "learning_rate": 0.01}},
    ],
)
def test_an_ordinal_target_keeps_its_order_and_is_judged_by_kappa(clinical, options):
    model = clinical(target="grade", task="ordinal", order="Low, middle,high", **options).model
    kappas = [
        cohen_kappa_score(one.label, one.prediction, labels=model.classes, weights="quadratic")
        for _, one in model.predictions.groupby("fold")
    ]
    assert model.classes == ("Low", "middle", "high")
    assert model.metrics.value["slide", "quadratic_kappa"] == pytest.approx(np.mean(kappas))
    assert np.mean(kappas) > 0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "ordinal"}, "--order A,B,C"),
        ({"order": "a,b"}, "--task ordinal"),
        ({"task": "ordinal", "order": "low,high"}, "'middle' is not"),
        ({"task": "ordinal", "order": "low,LOW"}, "each once"),
        ({"task": "ordinal", "order": "low,middle,high,top"}, "0 patients of class 'top'"),
    ],
)
def test_a_wrong_order_is_named(clinical, options, message):
    with pytest.raises(WsipipeError, match=message):
        clinical(target="grade", **options)


def test_compare_pairs_models_whatever_their_positive_class_and_says_when_folds_differ(clinical):
    first = clinical(name="a", positive="recurred").model
    clinical(name="b", positive="cured", splits=first.folder / "splits.csv")
    table = pandas.read_csv("labels.csv")
    table[table.case_id > "P0009"].to_csv("fewer.csv")
    wsipipe.import_features("features", workspace="other", encoder="second")
    other = clinical(name="a", labels="fewer.csv", seed=1, workspace="other", positive="recurred").model

    same = wsipipe.compare("a", "b")
    assert same.differences.difference[0] == pytest.approx(0, abs=1e-9) and "differ" not in str(same)
    outcome = wsipipe.compare(["a", other], name="encoders")
    common = first.predictions[first.predictions.case_id > "P0009"]
    assert list(outcome.table.auc) == pytest.approx([mean_auc(common), mean_auc(other.predictions)])
    assert outcome.table.equals(pandas.read_csv(outcome.path / "comparison.csv"))
    page = (outcome.path / "index.html").read_text()
    assert all(text in page and text in str(outcome) for text in ("The folds differ", "also tested 13 slides"))
    assert {"roc.svg", "roc.pdf", "differences.pdf", "differences.csv"} < {path.name for path in outcome.path.iterdir()}


@pytest.mark.parametrize(
    "options",
    [{"time": "months", "event": "dead"}, {"target": "months", "task": "regression"}, {"target": "grade"}],
)
def test_a_pooled_model_is_compared_by_patient(clinical, options):
    models = [clinical(name=str(pooled), pool_patients=pooled, **options).model for pooled in (False, True)]
    found = wsipipe.compare(models).table.iloc[:, 1]
    assert list(found) == pytest.approx([model.metrics.value["patient"].iloc[0] for model in models])


def test_models_that_cannot_be_compared_are_refused(clinical):
    for target in ("TP53", "KRAS", "grade"):
        clinical(name=target, target=target)
    clinical(name="new", target="TP53", features="outside", labels="outside/clinical.csv")
    wrong = {
        ("KRAS",): "different things",
        ("grade",): "predicts grade",
        ("new",): "no slide in common",
        (): "from 2",
        ("TP53",): "twice",
    }
    for others, message in wrong.items():
        with pytest.raises(WsipipeError, match=message):
            wsipipe.compare("TP53", *others)

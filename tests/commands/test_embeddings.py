"""One embedding for each slide, in every form that it is published in."""

from pathlib import Path

import numpy as np
import pandas
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import wsipipe
from tests.commands.test_import import write_h5, write_pt
from tests.shared_data import DATA, needs_shared
from wsipipe import WsipipeError

IDS, LABELS = [f"{number:03}" for number in range(24)], np.arange(24) % 2
VECTORS = (np.random.default_rng(0).normal(size=(24, 6)) + LABELS[:, None]).astype(np.float16).astype(np.float32)
FRAME = pandas.DataFrame(VECTORS, IDS).add_prefix("f")
SHEET = pandas.DataFrame({"slide_id": IDS, "label": LABELS})


def each_file(write):
    for slide_id, vector in zip(IDS, VECTORS, strict=True):
        write(slide_id, vector)
    return "in"


def saved(name, write):
    write(name)
    return name


FORMS = {
    "TRIDENT": lambda: each_file(
        lambda name, vector: write_h5(f"in/slide_features_titan/{name}.h5", features=vector, coords=np.ones((9, 2)))
    ),
    "STAMP": lambda: each_file(
        lambda name, vector: write_h5(f"in/{name}.h5", {"/": {"feat_type": "slide", "encoder": "cobra"}}, feats=vector)
    ),
    ".pt": lambda: each_file(lambda name, vector: write_pt(f"in/{name}.pt", vector)),
    "a batch of one": lambda: each_file(lambda name, vector: write_pt(f"in/{name}.pt", vector[None])),
    "CSV with an unnamed index": lambda: saved("in.csv", FRAME.to_csv),
    "CSV with decimal commas": lambda: saved("in.csv", lambda name: FRAME.to_csv(name, sep=";", decimal=",")),
    "CSV with labels": lambda: saved("in.csv", FRAME.reset_index(names="Slide ID").assign(label=LABELS).to_csv),
    ".npz": lambda: saved("in.npz", lambda name: np.savez(name, features=VECTORS, patient_id=IDS, label=LABELS)),
    "DataFrame": lambda: pandas.DataFrame(VECTORS, IDS).iloc[:, ::-1],
    "dict": lambda: dict(zip(IDS, VECTORS, strict=True)),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_vectors_once(here, form):
    assert len(wsipipe.import_features(FORMS[form]()).done) == len(wsipipe.import_features(FORMS[form]()).reused) == 24
    bags = wsipipe.open_features()
    assert list(bags) == IDS and bags["000"].coords is None
    np.testing.assert_array_equal(np.vstack([bag.features for bag in bags.values()]), VECTORS)


def test_they_get_logistic_regression_unless_a_model_is_named(here):
    wsipipe.import_features(FRAME)
    model = wsipipe.train(labels=SHEET, folds=3).model
    table = model.predictions
    is_tested = (table.fold == 0).to_numpy()
    plain = make_pipeline(StandardScaler(), LogisticRegression(C=0.03)).fit(VECTORS[~is_tested], LABELS[~is_tested])
    assert table.p_1[is_tested].to_numpy() == pytest.approx(plain.predict_proba(VECTORS[is_tested])[:, 1], abs=1e-3)
    assert model.predict(VECTORS[0], [table.fold[0]]).scores[1] == pytest.approx(table.p_1[0], abs=1e-5)
    assert (model.name, wsipipe.train(labels=SHEET, folds=3, model="mean").model.name) == ("linear", "mean")


def test_a_blank_cell_costs_only_its_slide_and_a_copy_is_recognised(here):
    frame = FRAME.copy()
    frame.loc["005", "f2"], frame.loc["002"] = None, frame.loc["000"]
    assert list(wsipipe.import_features(frame).failed) == ["005"]
    assert "000 and 002 are copies" in str(wsipipe.train(labels=SHEET, folds=3))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (VECTORS, "ndarray, which names no slides"),
        (pandas.DataFrame(VECTORS), "no column of ids"),
        (pandas.DataFrame({"slide_id": IDS, "area": 1.5, "label": LABELS}), "no numbered columns"),
        (pandas.concat([FRAME, FRAME]), "2 rows for 000"),
    ],
)
def test_a_table_that_cannot_be_understood_is_refused(here, given, message):
    with pytest.raises(WsipipeError, match=message):
        wsipipe.import_features(given)
    assert not Path("wsipipe-out/features").exists()


@needs_shared
def test_hancock_imports_and_trains_as_published(here):
    wsipipe.import_features(DATA / "hancock/embeddings.npz")
    trained = wsipipe.train(labels=DATA / "hancock/clinical.csv", target="recurrence")
    assert len(trained.done) == 760 and trained.model.classes == ("no", "yes")

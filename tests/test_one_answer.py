"""A slide gets the same score and call through every door, under any combination of options.

A new option of `train` joins OPTIONS. Set WSIPIPE_TEST_DRAWS to try more combinations than CI does.
"""

import html
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pandas
import pytest

import wsipipe
from tests.made_slides import section, write_slide
from tests.outputs import as_another_tools
from wsipipe.viewer.browser import Browser
from wsipipe.workspace.arrays import read_header
from wsipipe.workspace.predictions import HeatmapHeader

DRAWS = int(os.environ.get("WSIPIPE_TEST_DRAWS", "10"))
OPTIONS = {
    "task": [
        {"target": "label"},
        {"target": "label", "positive": "normal", "specificity": 0.8},
        {"target": "sign", "positive": "-"},
        {"target": "grade"},
        {"target": "grade", "task": "ordinal", "order": "low,middle,high"},
        {"target": "months", "task": "regression"},
        {"time": "months", "event": "dead"},
        {"time": "months", "event": "dead"},
    ],
    "covariates": [[], ["age"], ["ER", "age"], ["stage", "ER"]],
    "pooling": [{}, {"pool_patients": True}],
    "repeats": [{}, {}, {"repeats": 2}],
    "folds": [{"folds": 3}, {"splits": "folds.csv"}],
    "model": [{"model": "linear"}, {"model": "linear"}, {"set": {"min_steps": 10, "epochs": 1, "hidden": 8}}],
    "features": ["extracted", "imported"],
    "sheet": ["file", "DataFrame"],
}
PATIENTS, NEW_PATIENTS = 24, 3
# Two slides of one training patient, and two of one new patient
DRAWN = ["c00-a", "c00-b", "n24-a", "n24-b"]


def draw(number):
    """Each option runs through its values in shuffled rounds, so that even a few draws meet them all."""

    def pick(position, values):
        round_number, place = divmod(number, len(values))
        return values[np.random.default_rng([position, round_number]).permutation(len(values))[place]]

    return {name: pick(position, values) for position, (name, values) in enumerate(OPTIONS.items())}


def made_rows(patient):
    """Every third patient has two slides, and an age on only one of their rows."""
    prefix = "c" if patient < PATIENTS else "n"
    shared = {
        "case_id": f"{prefix}{patient:02d}",
        "label": ("normal", "tumor")[patient % 2],
        "sign": "-+"[patient % 2] if patient < PATIENTS else "-",
        "grade": ("low", "middle", "high")[patient // 2 % 3],
        "months": str(5 + patient * 7 % 23 + 20 * (patient % 2)),
        "dead": str(int(patient % 5 > 0)),
        "ER": ("-", "+", "+", "-", "+", "[Not Available]")[patient % 6] if patient < PATIENTS else "-",
        "stage": ("None", "1", "1.0", "2a", "2A", "unknown")[patient // 2 % 6],
    }
    ages = [str(40 + patient * 11 % 31), ""][: 1 + (patient % 3 == 0)]
    return [{"slide_id": f"{shared['case_id']}-{'ab'[at]}", **shared, "age": age} for at, age in enumerate(ages)]


@pytest.fixture(scope="module")
def prepared(tmp_path_factory, encoder):
    """A workspace of extracted features and one of imported ones, each with the new patients ready to predict."""
    folder = tmp_path_factory.mktemp("doors")
    sheet = pandas.DataFrame(row for patient in range(PATIENTS + NEW_PATIENTS) for row in made_rows(patient))
    for seed, (slide_id, label) in enumerate(zip(sheet.slide_id, sheet.label, strict=True)):
        lesion = (256, 256, 128 + 8 * (seed % 16)) if label == "tumor" else None
        write_slide(folder / f"slides/{slide_id}.svs", section(800, 1000, seed, lesion, margin=240))
    wsipipe.tile(folder / "slides", workspace=folder / "extracted")
    features = wsipipe.extract(workspace=folder / "extracted", **encoder).path
    as_another_tools(features.glob("*.h5"), folder / "bags")
    wsipipe.import_features(folder / "bags", workspace=folder / "imported")
    patients = sheet.case_id[sheet.case_id < "n"].drop_duplicates()
    pandas.DataFrame({"case_id": patients, "fold": np.arange(PATIENTS) // 8 + 1}).to_csv(folder / "folds.csv")
    return folder, sheet


class Doors:
    def __init__(self, model, workspace):
        self.model, self.workspace, self.bags = model, workspace, wsipipe.open_features(workspace=workspace)
        self.is_survival, self.is_pooled = model.target.task == "survival", model.card.cohort.pooled
        self.scores = [f"p_{name}" for name in model.classes] or ["risk" if self.is_survival else "prediction"]
        self.call = ["prediction"] if model.classes else ["risk_group"] * self.is_survival

    def assert_same_tables(self, found, expected):
        found = found.loc[expected.index]
        assert found[self.scores].to_numpy() == pytest.approx(expected[self.scores].to_numpy(), rel=1e-4, abs=1e-5)
        assert found[self.call].equals(expected[self.call])

    def assert_python_agrees(self, table, sheet):
        """From the sheet's own cells, and the fold numbers that the tables show."""
        names = self.model.covariates.names
        first_number, fold_count = self.model.splits.fold.min(), self.model.splits.fold.nunique()
        for slide_id, row in table.iterrows():
            rows = sheet[sheet.case_id == row.case_id] if self.is_pooled else sheet[sheet.slide_id == slide_id]
            features = np.vstack([self.bags[name].features for name in rows.slide_id])
            folds = [int(number) + repeat * fold_count for repeat, number in enumerate(row.fold.split())]
            covariates = {name: max(rows[name]) for name in names} if names else None
            score = self.model.predict(features, folds or None, covariates)
            assert score.scores == pytest.approx(list(row[self.scores]), rel=1e-4, abs=1e-5)
            assert score.folds[0] == (folds or [first_number])[0]

    def words(self, row):
        """As the pages put a prediction and its label."""
        if self.model.classes:
            return f"{row.prediction} (p = {row[f'p_{row.prediction}']:.3f})", row.label
        if self.is_survival:
            return f"risk {row.risk:z.3f}", f"{'event' if row.event else 'censored'} at {row.time:g}"
        return f"months {row.prediction:z.3f}", f"{row.label:g}"

    def assert_pages_agree(self, table):
        index = html.unescape(Path(self.workspace, "heatmaps/m/index.html").read_text())
        browser = Browser(wsipipe.Workspace(self.workspace), self.model)
        for slide_id in DRAWN:
            row, opened = table.loc[slide_id], browser.describe(slide_id)
            prediction, label = self.words(row)
            assert (opened["row"].prediction, opened["row"].label) == (prediction, label)
            details = re.search(rf"{slide_id}: {re.escape(prediction)} · label: {re.escape(label)} .*\n(.*)", index)[1]
            if self.is_survival:
                assert f">{row.risk_group.title()} risk" in details
                assert opened["details"][0].startswith(f"{row.risk_group.title()} risk")

    def assert_heatmaps_agree(self, table):
        for slide_id in DRAWN:  # one at a time, so that a pooled patient's other slide has to be remembered
            said = wsipipe.heatmap(f"slides/{slide_id}.svs", model="m", workspace=self.workspace, picture_px=400)
            assert said.lines[0].startswith(f"{slide_id}: {self.words(table.loc[slide_id])[0]};")
            stored = read_header(said.path / f"{slide_id}.h5", HeatmapHeader).prediction.score.scores
            assert stored == pytest.approx(list(table.loc[slide_id, self.scores]), rel=1e-4, abs=1e-5)
            assert (said.path / f"{slide_id}.png").exists()


@pytest.mark.parametrize("number", range(DRAWS))
def test_every_door_gives_one_answer(prepared, here, number):
    drawn, (folder, sheet) = draw(number), prepared
    print(drawn)
    shutil.copytree(folder, here, dirs_exist_ok=True)
    place = {"workspace": drawn["features"]}

    def given(table):
        table.to_csv(path := f"{len(table)}-rows.csv", index=False)
        return table if drawn["sheet"] == "DataFrame" else path

    def predict(slides="slides", model="m", **options):
        return wsipipe.predict(slides, model=model, **place | options).predictions.set_index("slide_id")

    options = drawn["task"] | drawn["pooling"] | drawn["repeats"] | drawn["folds"] | drawn["model"]
    is_new = sheet.case_id >= "n"
    labels = given(sheet[~is_new])
    model = wsipipe.train(labels=labels, name="m", covariates=drawn["covariates"], **options, **place).model
    doors = Doors(model, drawn["features"])

    # `train` against `predict`, where repeats are averaged
    predict([f"slides/{name}.svs" for name in sheet.slide_id[is_new]], labels=given(sheet[is_new]))
    table, trained = predict(), model.predictions
    assert list(table.basis) == ["held out"] * (~is_new).sum() + ["new"] * is_new.sum()
    expected = trained.groupby("slide_id")[doors.scores].mean()
    calls = table if drawn["repeats"] else trained.set_index("slide_id")
    doors.assert_same_tables(table, expected.join(calls[doors.call]))
    if doors.is_survival:
        assert (table.groupby("case_id").risk_group.nunique() == 1).all()
    doors.assert_python_agrees(table, sheet)

    wsipipe.heatmap([f"slides/{name}.svs" for name in DRAWN], model="m", picture_px=400, **place)
    doors.assert_pages_agree(table)
    doors.assert_heatmaps_agree(table)

    # An export gives the held-out scores beside its source, and the new patients' scores anywhere.
    wsipipe.export("m", to="release", **place)
    exported = predict(model="release", labels=given(sheet))
    doors.assert_same_tables(exported, table)
    assert exported.basis.equals(table.basis)
    shutil.copytree(folder / drawn["features"], "theirs")
    theirs = predict(model="release", labels=given(sheet), workspace="theirs")
    doors.assert_same_tables(theirs, table[is_new.to_numpy()])
    assert set(theirs.basis) == {"unknown"}

    # A label and the covariates are corrected, for a training patient and a new one.
    sheet, is_corrected = sheet.copy(), sheet.slide_id.isin(DRAWN)
    sheet.loc[is_corrected, ["label", "sign", "grade", "months", "ER"]] = ["tumor", "+", "high", "3", "+"]
    sheet.loc[is_corrected & (sheet.age != ""), "age"] = "77"
    corrected = predict([f"slides/{name}.svs" for name in DRAWN], labels=given(sheet))
    has_moved = (corrected[doors.scores] - table[doors.scores]).abs().max(axis=1) > 1e-9
    assert set(has_moved.index[has_moved]) <= set(DRAWN) and has_moved["c00-a"] == bool(drawn["covariates"])
    doors.assert_python_agrees(corrected.loc[DRAWN], sheet)
    doors.assert_pages_agree(corrected)
    doors.assert_heatmaps_agree(corrected)
    doors.assert_same_tables(predict(), corrected)


def test_correcting_one_slide_of_a_pooled_patient_corrects_the_others(prepared, here):
    folder, sheet = prepared
    shutil.copytree(folder, here, dirs_exist_ok=True)
    place = {"workspace": "extracted"}
    wsipipe.train(labels=sheet[sheet.case_id < "n"], model="linear", covariates="age", pool_patients=True, **place)
    before = wsipipe.predict("slides", labels=sheet, **place).predictions.set_index("slide_id").p_tumor
    older = sheet.assign(age=sheet.age.where(sheet.age == "", "70"))
    outcome = wsipipe.predict(["slides/c00-b.svs", "slides/n24-b.svs"], labels=older, **place)
    after = outcome.predictions.set_index("slide_id").p_tumor
    assert list(after.index[after != before]) == DRAWN and outcome.done == ["c00-b", "n24-b"]
    assert (after["c00-a"], after["n24-a"]) == (after["c00-b"], after["n24-b"])

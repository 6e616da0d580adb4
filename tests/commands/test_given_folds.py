from pathlib import Path

import numpy as np
import pandas
import pytest
from msgspec.structs import replace
from sklearn.metrics import roc_auc_score

import wsipipe
from tests.made_cohorts import make_cohort
from wsipipe import WsipipeError
from wsipipe.cohort.splits import plan_folds

SLIDES = [f"s{number:02d}" for number in range(12)]
FOLDS = {slide: 1 + 2 * (number // 4) for number, slide in enumerate(SLIDES)}


def train(**options):
    return wsipipe.train(**{"model": "linear"} | options).model


def write(name, **columns):
    pandas.DataFrame(columns).to_csv(name, index=False)
    return name


def folds_of(model):
    return dict(zip(model.predictions.slide_id, model.predictions.fold, strict=True))


def side(slide, fold):
    return "test" if FOLDS[slide] == fold else "train"


FORMS = {
    "by slide": {"slide_id": [f"{slide}.svs" for slide in SLIDES], "Fold": [f"fold {n}" for n in FOLDS.values()]},
    "by patient": {"case_id": [slide.replace("s", "P") for slide in SLIDES], "fold": list(FOLDS.values())},
    "wide": {"slide_id": SLIDES, **{f"fold_{fold}": [side(slide, fold) for slide in SLIDES] for fold in (1, 3, 5)}},
    "long": {
        "slide_id": SLIDES * 3,
        "fold": np.repeat([1, 3, 5], 12),
        "split": [side(slide, fold) for fold in (1, 3, 5) for slide in SLIDES],
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_sheet_gives_the_users_folds_and_numbers(study, form):
    model = train(splits=write("folds.csv", **FORMS[form]))
    assert folds_of(model) == FOLDS and {"fold_1", "fold_3", "fold_5"} < set(model.splits)
    assert wsipipe.predict("slides/s09.svs", model="linear").predictions.fold.tolist() in (["5"], [5])


def test_a_fold_column_counts_and_a_blank_leaves_its_slide_out(study):
    labels = pandas.read_csv("labels.csv").assign(fold=[*list(FOLDS.values())[:-1], None])
    labels.to_csv("labels.csv", index=False)
    outcome = wsipipe.train(model="linear", folds=3)
    assert folds_of(outcome.model) == {slide: FOLDS[slide] for slide in SLIDES[:-1]}
    assert "Left out 1, in none of the given folds: s11" in outcome.lines
    assert "Model linear: out of date" not in "".join(wsipipe.status().lines)
    with pytest.raises(WsipipeError, match="--folds does not go with the fold column"):
        train(folds=4, name="other")


def test_a_models_own_table_repeats_its_folds_and_pairs_the_two(study):
    first = train(folds=3, repeats=2, seed=7)
    second = train(splits=first.folder / "splits.csv", name="second")
    pandas.testing.assert_frame_equal(first.predictions, second.predictions)
    assert "linear" in second.comparisons.index


def test_clams_random_splits_may_overlap_and_their_validation_slides_never_train(study):
    Path("clam").mkdir()
    tests = {0: SLIDES[:4], 1: SLIDES[2:6]}
    for fold, tested in tests.items():
        rest = [slide for slide in SLIDES if slide not in tested]
        sides = {"train": rest[:-2], "val": rest[-2:], "test": tested}
        pandas.DataFrame({name: pandas.Series(ids) for name, ids in sides.items()}).to_csv(f"clam/splits_{fold}.csv")
    Path("clam/splits_0_bool.csv").write_text("not read")
    model = train(splits="clam")
    by_fold = model.predictions.groupby("fold")
    assert by_fold.slide_id.agg(list).to_dict() == tests
    assert model.splits.set_index("slide_id").loc["s11", ["fold_0", "fold_1"]].tolist() == ["val", "val"]
    expected = np.mean([roc_auc_score(rows.label == "tumor", rows.p_tumor) for _, rows in by_fold])
    assert model.metrics.loc["slide"].value["auc"] == pytest.approx(expected)
    assert model.evaluation.by_slide.count == np.sum(model.evaluation.details.confusion) == 6


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"slide_id": SLIDES, "fold": [0, 1, 2] * 4}, "fold 0: s00 is in test and s01 is in train.*patient p00"),
        ({"slide_id": ["s02", "s02"], "fold": [0, 1]}, "row 3: s02 is in both"),
        ({"slide_id": SLIDES, "fold": ["a"] * 12}, "row 2: fold is 'a'"),
        ({"slide_id": SLIDES, "fold": [1] * 12}, "train rows have no patient"),
        ({"slide_id": SLIDES, "fold": [0, 1] * 6, "split": ["train"] * 8 + ["test"] * 4}, "Remove one of them"),
        ({"slide_id": ["x"], "fold": [1]}, "none of the labelled slides"),
        ({"slide_id": SLIDES, "part": [1] * 12}, "no column named fold"),
    ],
)
def test_leaks_and_mistakes_are_named(study, columns, message):
    Path("labels.csv").write_text(Path("labels.csv").read_text().replace("p01", "p00"))
    with pytest.raises(WsipipeError, match=f"folds.csv.*{message}"):
        train(splits=write("folds.csv", **columns))


def test_a_corrected_label_moves_nobody_and_a_new_model_gets_the_same_folds(study):
    before = folds_of(train(folds=3))
    Path("labels.csv").write_text(Path("labels.csv").read_text().replace("p00,normal", "p00,tumor"))
    assert folds_of(train(folds=3)) == before != folds_of(train(folds=3, name="elsewhere", group_by="patient"))
    assert len(wsipipe.train(model="linear", folds=3).reused) == 12
    assert folds_of(train(folds=3, name="new")) == before


@pytest.mark.parametrize("group_by", ["patient", "site"])
def test_added_patients_leave_the_known_ones_in_place_and_keep_the_folds_even(group_by):
    def tested_in(plan):
        return {(fold.repeat, bag): fold.fold for fold in plan.folds for bag in fold.test}

    rng = np.random.default_rng(0)
    grown = make_cohort(rng.integers(0, 2, 300), patients=np.arange(300) // 2, sites=np.arange(300) // 10)
    first = replace(grown, bags=grown.bags[:205])
    old = plan_folds(first, 5, 2, group_by)
    new = plan_folds(grown, 5, 2, group_by, earlier=(first, old))
    assert tested_in(old).items() <= tested_in(new).items()
    assert all(50 <= len(fold.test) <= 70 for fold in new.folds)
    assert not any({bag // 2 for bag in fold.test} & {bag // 2 for bag in fold.train + fold.val} for fold in new.folds)
    assert plan_folds(grown, 5, 2, group_by, earlier=(grown, new)) == new

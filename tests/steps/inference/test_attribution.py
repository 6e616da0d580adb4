"""`predict`, `heatmap` and the viewer agree on who scores a slide, and never call one new when in doubt."""

from pathlib import Path

import pytest

import wsipipe
from tests.conftest import QUICK_TRAINING, lesion_of
from tests.made_slides import GENERIC, section, write_slide
from tests.outputs import table
from wsipipe.viewer.browser import Browser


def fold_of(study, slide_id):
    return table(study.out / "models/abmil/predictions.csv")[slide_id]["fold"]


def answers(path, encoder):
    """The row of `predict`, after checking that the other two say the same."""
    drawn = wsipipe.heatmap(path, weights=encoder["weights"], picture_px=400)
    predicted = wsipipe.predict(path)
    slide_id, said = predicted.lines[0].split(": ", 1)
    assert drawn.lines[0] == predicted.lines[0]
    opened = Browser(wsipipe.Workspace(), wsipipe.load_model()).describe(slide_id)
    assert f"{opened['row'].prediction}; {opened['details'][-1]}" == said
    return table(predicted.path)[slide_id]


@pytest.mark.parametrize("path", ["slides/s01.svs", "exports/s01.tif", "exports/S01_rescan.tif", "exports/p01-b.tif"])
def test_a_re_exported_slide_is_scored_by_its_patients_fold(study, encoder, path):
    row = answers(write_slide(Path(path), section(seed=1, lesion=lesion_of(1)), GENERIC), encoder)
    assert (row["basis"], row["fold"]) == ("held out", fold_of(study, "s01"))


def test_a_name_that_only_starts_alike_is_new(study, encoder):
    assert answers(write_slide(Path("s011.svs"), section(seed=60)), encoder)["basis"] == "new"


@pytest.mark.parametrize("label", ["tumor", ""])
def test_a_patient_that_a_sheet_linked_stays_linked(study, encoder, label):
    for seed, name in enumerate(("visit", "other"), 60):
        write_slide(Path(f"later/{name}.svs"), section(seed=seed))
    Path("later.csv").write_text(f"slide_id,case_id,label\nvisit,p03,{label}\nother,q1,normal")
    wsipipe.predict("later", labels="later.csv", weights=encoder["weights"])
    assert answers("later/visit.svs", encoder)["fold"] == fold_of(study, "s03")
    wsipipe.train(**QUICK_TRAINING, seed=5, overwrite=True)
    row = answers(write_slide(Path("later/visit.svs"), section(seed=62)), encoder)
    assert (row["fold"], row["label"]) == (fold_of(study, "s03"), "")


def test_a_namesake_is_left_out_of_the_evaluation_until_its_patient_is_given(study, encoder):
    for seed, name in enumerate(("s00", "e1"), 60):
        write_slide(Path(f"outside/{name}.svs"), section(seed=seed))
    for sheet, basis in (
        ("slide_id,label\ns00,normal\ne1,tumor", "held out"),
        ("slide_id,label,case_id\ns00,normal,q0\ne1,tumor,q1", "new"),
    ):
        Path("outside.csv").write_text(sheet)
        outcome = wsipipe.predict("outside", labels="outside.csv", weights=encoder["weights"])
        assert [row["basis"] for row in table(outcome.path).values()] == ["new", basis]
        assert ("Held out, 2 slides" in "\n".join(outcome.lines)) == (basis == "new")
    assert answers("outside/s00.svs", encoder)["basis"] == "new"

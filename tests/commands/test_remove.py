import itertools
import os
import shutil
from pathlib import Path

import pandas
import pytest
from click.testing import CliRunner

import wsipipe
from tests.commands.conftest import write_cohort
from tests.conftest import QUICK_TRAINING
from tests.made_slides import section, write_slide
from tests.outputs import snapshot, table
from wsipipe import WsipipeError
from wsipipe.cli.main import main

OUT = Path("wsipipe-out")


def naming(word):
    """The files of the workspace that have this word in their path or their content."""
    files = (path for path in OUT.rglob("*") if path.is_file())
    return sorted(str(path.relative_to(OUT)) for path in files if word.encode() in bytes(path) + path.read_bytes())


@pytest.mark.parametrize(("answer", "status"), [("n\n", 1), ("", 1), ("y\n", 0)])
def test_remove_lists_what_depends_on_it_and_asks(study, answer, status):
    before = snapshot(study.out)
    result = CliRunner().invoke(main, ["remove", "--features", "test_resnet"], input=answer)
    assert (
        result.exit_code == status and "Models trained on these features" in result.output and "abmil" in result.output
    )
    assert (snapshot(study.out) == before) == bool(status) == study.features.exists()


def test_a_removed_slide_leaves_no_result_and_no_row_and_its_file_stays(study):
    wsipipe.tile("slides", export_patches=True)
    predictions = wsipipe.predict("slides").path
    wsipipe.heatmap(["slides/s01.svs", "slides/s03.svs"], picture_px=400)
    going = ("s01", "heatmaps/abmil/index.html", ".glimpses")
    sources = snapshot("slides")
    others = [path for path in snapshot(study.out) if not any(part in str(path) for part in going)]
    with pytest.raises(WsipipeError, match=r"no slide 's0l'.*nothing was removed"):
        wsipipe.remove(slide=["s03", "s0l"], yes=True)
    outcome = wsipipe.remove(slide="s01.svs", yes=True)
    assert outcome.done == ["s01"] and "abmil" in outcome.lines[-1]
    assert sorted(snapshot(study.out)) == sorted(others) and snapshot("slides") == sources
    assert len(table(predictions)) == 11 and "s01" not in next(study.out.glob("tiles/*/index.html")).read_text()
    assert len(wsipipe.train(**QUICK_TRAINING).done) == 11


def test_a_removed_model_takes_its_results_and_comparisons_along(study):
    wsipipe.predict("slides/s01.svs")
    assert "abmil" in wsipipe.train(model="mean", folds=3).model.comparisons.index
    assert "Reports that lose their comparison with it: mean" in wsipipe.remove(model="abmil", yes=True).lines
    assert not list(study.out.rglob("abmil*")) and wsipipe.load_model().comparisons.empty


def test_a_source_file_inside_the_workspace_stops_a_removal(study):
    sheet = Path(shutil.copy("labels.csv", study.features))
    wsipipe.train(labels=sheet, model="linear", folds=3)
    with pytest.raises(WsipipeError, match=r"labels\.csv is one of your own files"):
        wsipipe.remove(features="test_resnet", yes=True)
    assert sheet.exists()


@pytest.fixture
def namesakes(clinical):
    """An outside cohort has the ids of the training one, and its patients are called Q0000 and so on."""
    clinical()
    write_cohort(Path("other"), 8, seed=5)
    sheet = pandas.read_csv("other/clinical.csv")
    wsipipe.import_features("other/features", name="other")
    rows = wsipipe.predict(features="other", labels=sheet.assign(case_id="Q" + sheet.case_id.str[1:])).predictions
    wsipipe.predict(features="CLAM")
    return rows.slide_id[rows.case_id == "Q0003"].item()


@pytest.mark.parametrize("by_path", [False, True])
def test_an_outside_slide_goes_and_its_namesake_stays(namesakes, by_path):
    outcome = wsipipe.remove(slide="other/features/P0003-a.h5" if by_path else namesakes, yes=True)
    assert outcome.done == [namesakes] and "Models that learnt" not in str(outcome)
    assert naming("Q0003") == naming(namesakes) == [] and "P0003-a" not in wsipipe.open_features("other")
    assert "P0003-a" in table(OUT / "predictions/m.csv") and "out of date" not in str(wsipipe.status())


def test_a_plain_id_means_the_training_slide_however_often_it_is_given(namesakes, clinical):
    assert f"same id, which stay: {namesakes}" in str(wsipipe.remove(slide="P0003-a", yes=True))
    wsipipe.remove(slide="P0003-a", yes=True)
    clinical(overwrite=True)
    with pytest.raises(WsipipeError, match=f"is not clear. Give {namesakes}"):
        wsipipe.remove(slide="P0003-a", yes=True)
    assert "P0003-a" in wsipipe.open_features("other") and "P0003-a" not in wsipipe.open_features("CLAM")


def test_an_outside_scan_is_found_by_its_path(study, encoder):
    write_slide(Path("other/s00.svs"), section(seed=70))
    (shown,) = wsipipe.predict("other", weights=encoder["weights"]).done
    assert wsipipe.remove(slide="other/s00.svs", yes=True).done == [shown]
    with pytest.raises(WsipipeError, match=r"No slide of .* came from other/s00\.svs"):
        wsipipe.remove(slide="other/s00.svs", yes=True)
    assert naming(shown) == [] and "s00" in wsipipe.open_features()


def test_a_slide_that_outside_features_were_drawn_on_leads_to_those(namesakes):
    path = write_slide(Path("scans/P0003-a.svs"), section(2100, 2100))
    wsipipe.heatmap(path, features="other", picture_px=400)
    assert wsipipe.remove(slide=str(path), yes=True).done == [namesakes]
    assert naming("scans/P0003-a") == [] and "P0003-a" in wsipipe.open_features("CLAM")


def test_a_patients_later_slide_is_named_too(clinical):
    sheet = pandas.read_csv("labels.csv")
    clinical(labels=sheet[sheet.slide_id != "P0004-b"])
    clinical(labels=sheet)
    assert "same patients, which stay: P0004-b" in str(wsipipe.remove(slide="P0004-a"))


def test_a_withdrawn_slide_leaves_every_archive_and_then_every_model(study):
    def correct_a_label(row):
        Path("labels.csv").write_text(Path("labels.csv").read_text().replace(f"{row},normal", f"{row},tumor"))

    wsipipe.predict("slides")
    wsipipe.heatmap(["slides/s01.svs", "slides/s03.svs"], picture_px=400)
    wsipipe.explain()
    correct_a_label("s00,p00")
    wsipipe.train(**QUICK_TRAINING)
    assert {path.partition("/")[0] for path in naming("s01") if ".replaced" in path} == {
        *("models", "predictions", "heatmaps", "explanations")
    }
    said = str(wsipipe.remove(slide="s01", yes=True))
    assert {path.rpartition("/")[0] for path in naming("s01")} <= {"models/abmil", "models/abmil/tables"}
    assert "learnt from these slides, and stay: abmil" in said and naming("s03.png")

    pandas.read_csv("labels.csv").query("slide_id != 's01'").to_csv("labels.csv", index=False)
    wsipipe.train(**QUICK_TRAINING, overwrite=True)
    assert naming("s01") == naming('"p01"') == []


def test_only_the_reports_and_pooled_scores_that_hold_a_slide_go(clinical):
    clinical(pool_patients=True)
    write_cohort(Path("third"), 8, "Y", seed=2)
    wsipipe.import_features("third/features", name="third")
    own, other = (
        Path(wsipipe.predict(features=name, labels=f"{name}/clinical.csv").lines[-1].removeprefix("Report: "))
        for name in ("outside", "third")
    )
    assert "same patients, which stay: X0004-b" in str(wsipipe.remove(slide="X0004-a", yes=True))
    assert (own.exists(), other.exists(), naming("X0004-a")) == (False, True, [])
    assert "X0004-b" not in table(OUT / "predictions/m.csv")
    wsipipe.remove(slide="P0004-a", yes=True)
    wsipipe.predict(features="CLAM")
    assert not [path for path in naming("P0004-a") if path.startswith("predictions")]


def test_a_slide_that_models_only_left_out_goes_from_their_lists_and_they_stay(clinical):
    sheet = pandas.read_csv("labels.csv").set_index("slide_id")
    sheet.loc["P0001-a", "label"] = None
    for labels in (sheet, sheet.drop("P0002-a")):
        clinical(labels=labels)
    wsipipe.remove(slide="P0001-a", yes=True)
    assert naming("P0001") == [] and wsipipe.export(to="release").path.is_dir()
    (replaced,) = OUT.glob("models/.replaced/*")
    assert len(wsipipe.load_model(replaced).predictions) == len(sheet) - 1


def test_a_removal_that_is_killed_at_any_step_finishes_when_it_is_repeated(namesakes, monkeypatch):
    class Killed(BaseException):
        pass

    shutil.copytree(OUT, "before")
    wsipipe.remove(slide=[namesakes, "X0001-a"], yes=True)
    expected = snapshot(OUT)
    for steps in itertools.count(0, 5):
        shutil.rmtree(OUT)
        shutil.copytree("before", OUT)
        counter = itertools.count()

        def dying(change, counter=counter, steps=steps):
            def call(*arguments, **named):
                if next(counter) >= steps:
                    raise Killed
                return change(*arguments, **named)

            return call

        try:
            with monkeypatch.context() as patched:
                for name in ("rename", "replace", "rmdir", "unlink"):
                    patched.setattr(os, name, dying(getattr(os, name)))
                wsipipe.remove(slide=[namesakes, "X0001-a"], yes=True)
            break
        except Killed:
            wsipipe.remove(slide=[namesakes, "X0001-a"], yes=True)
        assert {path: kept for path, kept in snapshot(OUT).items() if path.suffix != ".tmp"} == expected, steps
        assert naming(namesakes) == naming("Q0003") == []
    assert steps > 10

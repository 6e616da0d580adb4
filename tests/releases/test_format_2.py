"""A study that format 2 stored opens whole."""

import shutil
import tarfile
from pathlib import Path

import pytest

import wsipipe
from tests.outputs import table
from tests.releases.store import MODELS_SINCE_FORMAT_2, SLIDES, TILING, write_weights
from wsipipe.viewer.browser import Browser


def results(*patterns):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for pattern in patterns for path in Path().glob(pattern)}


@pytest.fixture(autouse=True)
def stored(here):
    """Afterwards, no tile, feature or network may have been written again."""
    with tarfile.open(Path(__file__).with_name("format-2.tar.xz")) as tar:
        tar.extractall(filter="data")
    patterns = ("*/tiles/*/*.h5", "*/features/*/*.h5", "*/models/*/*.safetensors")
    before = results(*patterns)
    yield
    assert before.items() <= results(*patterns).items()


def answers(path):
    """By slide: who scored it, the call, and every score."""
    return {
        slide_id: (
            row["basis"],
            row.get("prediction"),
            *(round(float(cell), 4) for name, cell in row.items() if "p_" in name or name == "risk"),
        )
        for slide_id, row in table(path).items()
    }


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for slide_id, answer in found.items():
        assert answer == pytest.approx(expected[slide_id], abs=2e-4)


@pytest.mark.parametrize("name", MODELS_SINCE_FORMAT_2)
def test_its_models_score_as_they_did(name):
    before = answers(f"wsipipe-out/predictions/{name}.csv")
    reused = wsipipe.predict("slides", model=name)
    assert (len(reused.reused), answers(reused.path)) == (SLIDES, before)
    for path in Path(f"wsipipe-out/predictions/{name}/slides").glob("s[0-9]*.json"):
        path.unlink()
    again = wsipipe.predict("slides", model=name)
    assert len(again.done) == SLIDES
    assert_same(answers(again.path), before)


def test_nothing_is_tiled_encoded_drawn_or_explained_again():
    steps = [wsipipe.tile("slides", **TILING), wsipipe.extract(**write_weights("weights.safetensors"))]
    steps.append(wsipipe.explain(model="abmil"))
    assert [(len(step.reused), step.done, step.failed) for step in steps] == [(SLIDES, [], {})] * 3
    assert wsipipe.heatmap("slides/s1.tif", model="abmil", picture_px=400).reused == ["s1"]
    assert len(wsipipe.import_features("clam", workspace="imported").reused) == SLIDES


@pytest.mark.parametrize("name", ["abmil", "mhim", "survival", "grade", "pooled"])
def test_its_models_are_not_trained_again(name):
    assert len(wsipipe.train(name=name, **MODELS_SINCE_FORMAT_2[name]).reused) == SLIDES


def test_status_and_the_viewer_show_all_of_it():
    status = "\n".join(wsipipe.status().lines)
    assert f"1 heatmap, {SLIDES + 2} predictions" in status
    assert "damaged" not in status
    browser = Browser(wsipipe.Workspace(), wsipipe.load_model("abmil"))
    assert [bool(row.prediction) for row in browser.listed.rows] == [True] * (SLIDES + 2)
    assert "held this patient out" in browser.describe("relative")["details"][-1]
    assert "Patterns" in [layer["name"] for layer in browser.describe("s1")["layers"]]
    assert [(mark["slide"], mark["note"]) for mark in browser.review.listed()] == [("s1", "A made note")]


def test_its_outside_predictions_hold():
    before = answers("wsipipe-out/predictions/clinical.csv")
    again = wsipipe.predict("outside", model="clinical", labels="outside.csv")
    assert (sorted(again.reused), answers(again.path)) == (["relative", "stranger"], before)


def test_its_export_scores_a_new_slide_as_its_source_did():
    expected = answers("wsipipe-out/predictions/clinical.csv")["stranger"]
    shutil.copytree("outside", "elsewhere")
    weights = write_weights("weights.safetensors")["weights"]
    scored = wsipipe.predict("elsewhere", model="release", labels="outside.csv", weights=weights, workspace="theirs")
    assert answers(scored.path)["stranger"][1:] == pytest.approx(expected[1:], abs=2e-3)


def test_its_threshold_with_covariates_is_out_of_date_and_set_again():
    assert "Model clinical: out of date, as its training method" in str(wsipipe.status())
    shutil.copytree("wsipipe-out", "copy")
    assert wsipipe.train(name="clinical", workspace="copy", **MODELS_SINCE_FORMAT_2["clinical"]).done

"""A study that format 1 stored opens whole."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
import safetensors.numpy

import wsipipe
from tests.made_slides import damage_tiles
from tests.outputs import table
from tests.releases.store import MODELS, TILING, write_weights
from tests.slides.formats.test_tiff_writers import libvips_jpeg_2000
from wsipipe.slides.fingerprint import fingerprint
from wsipipe.slides.formats.tiff_pixels import TiffPixels
from wsipipe.viewer.browser import Browser
from wsipipe.workspace import freshness


def results(*patterns):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for pattern in patterns for path in Path().glob(pattern)}


@pytest.fixture(params=["small", "large"])
def stored(here, monkeypatch, request):
    """Afterwards, no tile or feature may have been written again."""
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as tar:
        tar.extractall(filter="data")
    monkeypatch.setattr(freshness, "SMALL_SLIDE_BYTES", {"small": 10**9, "large": 0}[request.param])
    before = results("*/tiles/*/*.h5", "*/features/*/*.h5")
    yield
    assert before.items() <= results("*/tiles/*/*.h5", "*/features/*/*.h5").items()


def scores(path):
    return {name: (row.get("basis"), float(row.get("p_tumor") or row["risk"])) for name, row in table(path).items()}


@pytest.mark.parametrize("name", MODELS)
def test_its_models_score_as_they_did_without_the_weights(stored, name):
    before = scores(f"wsipipe-out/predictions/{name}.csv")
    reused = wsipipe.predict("slides", model=name)
    assert (len(reused.reused), scores(reused.path)) == (8, before)
    for number in range(8):
        Path(f"wsipipe-out/predictions/{name}/slides/s{number}.json").unlink()
    again = wsipipe.predict("slides", model=name)
    assert len(again.done) == 8
    for slide_id, (basis, score) in scores(again.path).items():
        assert (basis, score) == (before[slide_id][0], pytest.approx(before[slide_id][1], abs=1e-4))


def test_nothing_is_tiled_encoded_or_drawn_again(stored):
    folds, weights = results("wsipipe-out/models/*/*.safetensors"), write_weights("weights.safetensors")
    for _ in range(2):
        steps = [wsipipe.tile("slides", **TILING), wsipipe.tile("slides"), wsipipe.extract(**weights)]
        assert [(len(step.reused), step.done, step.failed) for step in steps] == [(8, [], {})] * 3
        assert wsipipe.heatmap("slides/s1.tif", model="abmil", picture_px=400).reused == ["s1"]
        shutil.copytree("slides", "copies", copy_function=shutil.copy)
        shutil.rmtree("slides")
        Path("copies").rename("slides")
    assert results("wsipipe-out/models/*/*.safetensors") == folds
    by_fold = [part.metrics["c_index"] for part in wsipipe.load_model("survival").evaluation.by_fold]
    assert wsipipe.load_model("survival").metrics.loc["slide"].value["c_index"] == pytest.approx(sum(by_fold) / 2)


def test_status_and_the_viewer_show_all_of_it(stored):
    status = "\n".join(wsipipe.status().lines)
    assert "mean of 2 folds" in status
    assert "1 heatmap, 10 predictions" in status
    browser = Browser(wsipipe.Workspace(), wsipipe.load_model("abmil"))
    assert [bool(row.prediction) for row in browser.listed.rows] == [True] * 10
    assert "held this patient out" in browser.describe("relative")["details"][-1]


def test_its_imported_features_are_not_copied_again(stored):
    before = scores("imported/predictions/abmil.csv")
    steps = [wsipipe.import_features("clam", workspace="imported"), wsipipe.predict(workspace="imported")]
    assert [len(step.reused) for step in steps] == [8] * 2
    assert scores(steps[-1].path) == before


def test_other_weights_with_the_same_fingerprint_get_features_of_their_own(stored):
    (original,), weights = wsipipe.Workspace().feature_sets().values(), write_weights(Path("weights.safetensors"))
    state = safetensors.numpy.load_file(weights["weights"])
    for name in sorted(name for name in state if "bn" in name and name.endswith(".bias")):
        safetensors.numpy.save_file(state | {name: state[name] + 1}, weights["weights"])
        if fingerprint(weights["weights"]) == original.recipe.weights_file:
            break
    assert fingerprint(weights["weights"]) == original.recipe.weights_file
    assert len(wsipipe.extract(**weights).done) == 8


def test_a_slide_that_changes_afterwards_is_noticed(here):
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as tar:
        tar.extractall(filter="data")
    wsipipe.tile("slides")
    damage_tiles(Path("slides/s1.tif"), [5])
    assert wsipipe.tile("slides").done == ["s1"]


def test_a_slide_that_was_misread_is_processed_again(here, monkeypatch):
    libvips_jpeg_2000(here / "a.tif")
    with monkeypatch.context() as patched:
        patched.setattr(TiffPixels, "holds_ycbcr", lambda _: False)
        wsipipe.tile("a.tif")
    record = json.loads((path := Path("wsipipe-out/slides/a.json")).read_text())
    since_format_2 = ("stamp", "content_hash", "overview_hash", "predates_hashes")
    path.write_text(json.dumps({name: value for name, value in record.items() if name not in since_format_2}))
    assert (wsipipe.tile("a.tif").done, wsipipe.tile("a.tif").reused) == (["a"], ["a"])


@pytest.mark.parametrize("name", MODELS)
def test_train_gives_the_present_recipe_and_keeps_the_stored_model(stored, name):
    assert "Model unbalanced: out of date" in "\n".join(wsipipe.status().lines)
    weights = Path(f"wsipipe-out/models/{name}/fold-0.safetensors").read_bytes()
    assert len(wsipipe.train(name=name, **MODELS[name]).done) == 8
    (kept,) = Path("wsipipe-out/models/.replaced").glob(f"{name}-*/fold-0.safetensors")
    assert kept.read_bytes() == weights


def test_other_settings_do_not_replace_a_stored_model_unasked(stored):
    name, options = next(iter(MODELS.items()))
    with pytest.raises(wsipipe.WsipipeError, match=r"other settings: .*hidden"):
        wsipipe.train(name=name, **options | {"set": {"hidden": 24}})

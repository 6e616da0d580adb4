"""Changed inputs are noticed, unchanged ones are not read again, and damaged outputs are made again."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import shapely
import tifffile

import wsipipe
from tests.conftest import QUICK_TRAINING
from tests.made_slides import GENERIC, damage_tiles, section, write_slide
from tests.outputs import arrays, table
from wsipipe import WsipipeError
from wsipipe.slides import fingerprint
from wsipipe.steps.crossval import study as study_module
from wsipipe.viewer.browser import Browser
from wsipipe.workspace import freshness


@pytest.fixture(params=["small", "large"])
def any_size(monkeypatch, request):
    """A large slide is not hashed until it is extracted. Its fingerprint here samples next to nothing."""
    monkeypatch.setattr(freshness, "SMALL_SLIDE_BYTES", {"small": 10**9, "large": 0}[request.param])
    for name, value in {"_WHOLE_FILE_BYTES": 0, "_SAMPLES": 0, "_END_BYTES": 8}.items():
        monkeypatch.setattr(fingerprint, name, value)


def rewrite_keeping_the_date(path, content):
    before = path.stat()
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def flip(path, share=0.9):
    content = bytearray(path.read_bytes())
    content[int(len(content) * share)] ^= 1
    path.write_bytes(content)


def status():
    return "\n".join(wsipipe.status().lines)


def test_a_recopied_slide_gets_its_lost_patches_back(here, encoder, any_size):
    whole = (path := write_slide(here / "a.tif", section(2048, 2048), GENERIC)).read_bytes()
    damage_tiles(path, [19])
    count = len(arrays(wsipipe.tile(path).path / "a.h5")["coords"])
    assert len(arrays(wsipipe.extract(**encoder).path / "a.h5")["coords"]) == count - 1
    rewrite_keeping_the_date(path, whole)
    assert len(arrays(wsipipe.extract(**encoder).path / "a.h5")["coords"]) == count


def test_a_slide_that_changes_before_it_is_extracted_is_tiled_again(here, any_size):
    pixels = section()
    tifffile.imwrite("a.tif", pixels)
    before = len(arrays(wsipipe.tile("a.tif", slide_mpp=0.5).path / "a.h5")["coords"])
    pixels[100:600] = pixels[0, 0]
    tifffile.imwrite("a.tif", pixels)
    assert len(arrays(wsipipe.tile("a.tif").path / "a.h5")["coords"]) < before


def test_a_copied_cohort_is_not_recomputed_and_an_idle_rerun_reads_no_slide(here, encoder, any_size, monkeypatch):
    write_slide(here / "x/a.svs", section())
    wsipipe.tile("x")
    shutil.copytree("x", "y", copy_function=shutil.copy)
    assert wsipipe.tile("y").reused == ["a"]
    wsipipe.extract(**encoder)
    shutil.copytree("y", "z", copy_function=shutil.copy)
    assert wsipipe.extract(**encoder, slides="z").reused == ["a"]
    for reader in ("_chunks", "_sampled_bytes"):
        monkeypatch.delattr(fingerprint, reader)
    assert wsipipe.tile("z").reused == wsipipe.extract(**encoder).reused == ["a"]


def test_slides_that_only_share_a_fingerprint_are_not_copies(here, encoder, any_size):
    for seed in range(2):
        tifffile.imwrite(f"{seed}.tif", section(seed=seed))
    wsipipe.tile(here, slide_mpp=0.5)
    wsipipe.extract(**encoder)
    assert "several ids" not in status()


def test_any_change_to_the_weights_gives_new_features(study, encoder, any_size):
    state = safetensors.torch.load_file(encoder["weights"])
    state["layer2.0.conv1.weight"].view(-1)[1] += 1
    safetensors.torch.save_file(state, "tuned.safetensors")
    assert len(wsipipe.extract(encoder="test_resnet", weights="tuned.safetensors").done) == 12
    with pytest.raises(WsipipeError, match="do not match the model"):
        wsipipe.predict(study.slides, weights="tuned.safetensors")


@pytest.mark.parametrize("name", ["TRAINING_VERSION", "weights"])
def test_a_models_key_covers_the_method_and_the_weights(study, monkeypatch, name):
    if name == "weights":
        digest = wsipipe.load_model().card.weights_digest.encode()
        for path in study.features.glob("*.h5"):
            path.write_bytes(path.read_bytes().replace(digest, digest[::-1]))
        assert "out of date" in status()
    else:
        monkeypatch.setattr(study_module, name, 99)
    assert len(wsipipe.train(**QUICK_TRAINING).done) == 12


def test_a_changed_annotation_is_scored_again(study):
    Path("truth").mkdir()
    aucs = []
    for left in (256, 768):
        Path("truth/s01.geojson").write_text(
            shapely.to_geojson(shapely.box(left, 256, left + 512, 768)).center(2_000_000)
        )
        folder = wsipipe.heatmap(study.slides / "s01.svs", annotations="truth", picture_px=400).path
        aucs.append(float(table(folder / "localisation.csv")["s01"]["evidence_auc"]))
    assert aucs[0] == 1 > aucs[1]


@pytest.mark.parametrize(
    "damage", [flip, lambda path: os.truncate(path, 100), Path.unlink], ids=["flip", "cut", "gone"]
)
def test_every_damaged_output_is_made_again(study, encoder, damage):
    tiles, heatmaps = next(study.out.glob("tiles/*")), study.out / "heatmaps/abmil"
    steps = [
        (lambda: wsipipe.tile("slides"), [tiles / "s00.jpg", tiles / "s01.geojson"]),
        (lambda: wsipipe.extract(**encoder), [study.features / "s02.h5"]),
        (lambda: wsipipe.heatmap("slides/s01.svs", picture_px=400), [heatmaps / "s01.png"]),
        (lambda: wsipipe.heatmap("slides/s01.svs", picture_px=400), [heatmaps / "s01.ome.zarr/0/c/0/0/0"]),
        *(
            (lambda: wsipipe.train(**QUICK_TRAINING), [study.out / "models/abmil" / name])
            for name in ("fold-1.safetensors", "novelty.safetensors", "predictions.csv")
        ),
    ]
    for step, paths in steps:
        step()
        sizes = [path.stat().st_size for path in paths]
        for path in paths:
            damage(path)
        assert step().done
        assert [path.stat().st_size for path in paths] == pytest.approx(sizes, abs=8)
        assert not step().done


def test_damage_that_leaves_the_date_alone_is_found_when_the_features_are_read(study, encoder):
    path = study.features / "s03.h5"
    whole = arrays(path)["features"]
    rewrite_keeping_the_date(path, path.read_bytes().replace(whole.tobytes(), whole.tobytes()[:-2] + b"xx"))
    assert "is damaged" in wsipipe.predict("slides").failed["s03"]
    assert wsipipe.extract(**encoder).done == ["s03"]
    np.testing.assert_array_equal(arrays(path)["features"], whole)


def test_a_damaged_card_is_written_again(study):
    before = table(study.out / "models/abmil/predictions.csv")
    os.truncate(study.out / "models/abmil/model.json", 100)
    assert "Model abmil: damaged" in status()
    assert table(wsipipe.train(**QUICK_TRAINING).path / "predictions.csv") == before


def test_nothing_shows_the_results_of_a_replaced_slide(study):
    predictions = wsipipe.predict("slides").path
    write_slide(study.slides / "s01.svs", section(seed=77))
    assert "AUC" not in status()
    assert "Changed since they were processed (1): s01" in status()
    rows = Browser(wsipipe.Workspace(), wsipipe.load_model()).listed.rows
    assert [row.slide_id for row in rows if not row.prediction] == ["s01"]
    with pytest.raises(WsipipeError, match="no features yet for 1 labelled slide: s01"):
        wsipipe.train(**QUICK_TRAINING)
    assert "s01" not in table(predictions)
    assert len(table(wsipipe.predict("slides/s00.svs").path)) == 11


def test_nothing_shows_the_results_of_a_replaced_model(study):
    def compared_with(name):
        return json.loads((study.out / "models" / name / "metrics.json").read_text())["comparisons"]

    wsipipe.train(**QUICK_TRAINING, name="rival")
    predictions, heatmaps = (
        wsipipe.predict("slides", model="abmil").path,
        wsipipe.heatmap("slides/s01.svs", model="abmil").path,
    )
    assert [one["other"] for one in compared_with("rival")] == ["abmil"]
    wsipipe.train(**QUICK_TRAINING, seed=1, overwrite=True)
    assert (compared_with("rival"), predictions.exists(), heatmaps.exists()) == ([], False, False)
    assert "Against other" not in (study.out / "models/rival/report.html").read_text()
    assert list(study.out.glob("heatmaps/.replaced/*/abmil/s01.png"))
    assert status().count("0 heatmaps, 0 predictions") == 2
    assert wsipipe.train(**QUICK_TRAINING, name="rival").reused


def test_status_knows_a_changed_label_from_a_changed_sheet(study):
    sheet = Path("labels.csv")
    sheet.write_text(sheet.read_text().replace(",", ";"))
    assert "AUC" in status()
    sheet.write_text(sheet.read_text().replace("p00;normal", "p00;tumor"))
    assert "the labels in labels.csv have changed" in status()

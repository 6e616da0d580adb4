import errno
import io
import multiprocessing
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import openslide
import pytest
import safetensors.torch
import timm
import xxhash
from PIL import ImageCms

import wsipipe
from tests.conftest import random_weights
from tests.made_slides import APERIO, GENERIC, JPEG_2000, damage_tiles, section, write_slide
from tests.outputs import arrays, cosines
from tests.shared_data import DATA, needs_shared
from tests.usual_pipeline import Patches, usual_features
from wsipipe import WsipipeError
from wsipipe.encoders import loading
from wsipipe.steps.features import stream
from wsipipe.workspace import freshness
from wsipipe.workspace.records import read_record


def lowest_cosine_to_the_usual_pipeline(path, stored, model, **preprocessing):
    side, (width, height) = stored["patch_size_level0"], wsipipe.open_slide(path).size_px
    inside = np.flatnonzero((stored["coords"] + side <= (width, height)).all(1))[:60]
    expected = usual_features(Patches(path, stored["coords"][inside], side, **preprocessing), model.eval(), 4)
    return cosines(stored["features"][inside], expected).min()


@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_features_match_the_usual_pipeline_on_every_kind_of_scan(here, encoder, gpu):
    kinds = {"a": (APERIO, 0.25), "b": (GENERIC, 0.5), "c": (JPEG_2000, 0.2527), "d": (APERIO, 0.46)}
    for seed, (name, (style, mpp)) in enumerate(kinds.items()):
        write_slide(here / f"s/{name}.tif", section(1500, 1700, seed, lesion=(300, 400, 600)), style, mpp)
    wsipipe.tile("s")
    outcome = wsipipe.extract(**encoder, gpu=gpu)
    model = timm.create_model("test_resnet", checkpoint_path=encoder["weights"])
    model.reset_classifier(0)
    config = model.pretrained_cfg
    for name in kinds:
        stored = arrays(outcome.path / f"{name}.h5")
        assert stored["features"].dtype == np.float16
        preprocessing = {"input_px": config["input_size"][1], "mean": config["mean"], "std": config["std"]}
        assert lowest_cosine_to_the_usual_pipeline(here / f"s/{name}.tif", stored, model, **preprocessing) > 0.999
    assert any("patches a second" in line and "The limit was" in line for line in outcome.lines)


@needs_shared
def test_resnet50_matches_the_usual_pipeline_on_real_slides(here):
    paths = sorted((DATA / "slides").glob("*.svs"))
    try:
        wsipipe.list_encoders(fetch="resnet50")
    except WsipipeError:
        pytest.skip("the ResNet-50 weights cannot be downloaded")
    wsipipe.tile(paths, slide_mpp=0.5, size=256, min_tissue=0.9)
    folder = wsipipe.extract().path
    model = timm.create_model("resnet50.tv_in1k", pretrained=True, features_only=True, out_indices=[3])
    for path in paths:
        assert lowest_cosine_to_the_usual_pipeline(path, arrays(folder / f"{path.stem}.h5"), model) > 0.997


def test_a_rerun_loads_no_model_and_a_changed_slide_is_encoded_again(study, encoder, monkeypatch):
    with monkeypatch.context() as patched:
        patched.delattr(loading, "load_backbone")
        assert len(wsipipe.extract(**encoder).reused) == 12
    before = arrays(study.features / "s00.h5")["coords"]
    write_slide(study.slides / "s00.svs", section(900, 900))
    assert wsipipe.extract(**encoder).done == ["s00"]
    assert len(arrays(study.features / "s00.h5")["coords"]) < len(before)
    assert "have changed since" in "\n".join(wsipipe.status().lines)


def test_moved_slides_are_found_with_a_flag(study, encoder):
    (study.features / "s00.h5").unlink()
    study.slides.rename("elsewhere")
    for record in (study.out / "slides").iterdir():  # the fixture's original is still where it was
        record.write_text(record.read_text().replace("/slides/", "/gone/"))
    assert "--slides DIR" in wsipipe.extract(**encoder).failed["s00"]
    assert wsipipe.extract(**encoder, slides="elsewhere").done == ["s00"]


def test_a_corrupt_tile_costs_its_patches_and_many_cost_the_slide(here, encoder):
    for name in ("whole", "one", "many"):
        write_slide(here / f"s/{name}.tif", section(2048, 2048), GENERIC)
    damage_tiles(here / "s/one.tif", [19])
    damage_tiles(here / "s/many.tif", range(17, 31))
    wsipipe.tile("s")
    outcome = wsipipe.extract(**encoder)
    whole, one = (arrays(outcome.path / f"{name}.h5") for name in ("whole", "one"))
    kept = (whole["coords"] != (768, 512)).any(1)
    assert not kept.all()
    np.testing.assert_array_equal(one["coords"], whole["coords"][kept])
    np.testing.assert_array_equal(one["features"], whole["features"][kept])
    assert "is damaged" in outcome.failed["many"]
    assert not (outcome.path / "many.h5").exists()


def test_features_that_overflow_are_not_stored(here, encoder):
    state = safetensors.torch.load_file(encoder["weights"])
    safetensors.torch.save_file(state | {"bn1.weight": state["bn1.weight"] * 1e9}, "huge.safetensors")
    write_slide(here / "a.svs", section())
    wsipipe.tile("a.svs")
    outcome = wsipipe.extract(encoder="test_resnet", weights="huge.safetensors")
    assert "not finite" in outcome.failed["a"]
    assert not list(outcome.path.glob("*.h5"))


def test_an_encoder_gets_its_own_grid_unless_the_user_chose_one(here, monkeypatch):
    tiny = loading.load_backbone(
        wsipipe.encoders.catalog.encoder_recipe("test_vit"),
        random_weights(here / "w.safetensors", name="test_vit")["weights"],
    )
    monkeypatch.setattr(loading, "load_backbone", lambda *_: tiny)
    write_slide(here / "a.svs", section())
    for options, side in (({}, 224), ({"size": 256}, 256)):
        shutil.rmtree("wsipipe-out", ignore_errors=True)
        wsipipe.tile("a.svs", **options)
        assert arrays(wsipipe.extract(encoder="midnight").path / "a.h5")["patch_size_level0"] == side


def test_several_tilings_are_listed_and_never_picked_by_date(study, encoder):
    wsipipe.tile(study.slides, mpp=1)
    with pytest.raises(WsipipeError, match=r"(?s)several.*--tiling 256px-0.5mpp.*--tiling 256px-1mpp"):
        wsipipe.extract(**encoder)
    assert arrays(wsipipe.extract(**encoder, tiling="256px-1mpp").path / "s00.h5")["patch_size_level0"] == 512


def test_a_colour_profile_is_applied_only_on_request(here, encoder):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"?XYZ").replace(b"gXYZ", b"rXYZ").replace(b"?XYZ", b"gXYZ")
    write_slide(here / "s/plain.tif", section(), GENERIC)
    write_slide(here / "s/tagged.tif", section(), GENERIC, iccprofile=swapped)
    wsipipe.tile("s")
    for icc in (False, True):
        folder = wsipipe.extract(**encoder, icc=icc).path
        plain, tagged = (arrays(folder / f"{name}.h5")["features"] for name in ("plain", "tagged"))
        assert np.array_equal(plain, tagged) != icc
    assert (wsipipe.tile("s").path / "index.html").read_text().count("has a colour profile") == 2  # card and table


def test_extraction_needs_no_shared_memory_and_no_file_locks(study, encoder, monkeypatch):
    """Docker allows worker processes only 64 MB, and NFS may grant no lock."""
    open_hdf5 = h5py.File

    def without_locks(file, *arguments, locking=None, **options):
        if locking is not False and not isinstance(file, io.IOBase):
            raise OSError(errno.ENOLCK, "No locks available")
        return open_hdf5(file, *arguments, locking=locking, **options)

    monkeypatch.setattr(h5py, "File", without_locks)
    monkeypatch.delattr(multiprocessing.process.BaseProcess, "start")
    outcome = wsipipe.extract(**encoder, precision="float32")
    assert len(outcome.done) == len(wsipipe.predict("slides").done) == 12
    assert f'"openslide":"{openslide.__library_version__}"'.encode() in (outcome.path / "s00.h5").read_bytes()


def test_two_runs_at_once_on_the_same_slides_leave_what_one_leaves(study, encoder):
    with ThreadPoolExecutor(2) as pool:
        outcomes = list(pool.map(lambda _: wsipipe.tile("slides", workspace="twice"), range(2)))
    assert [outcome.failed for outcome in outcomes] == [{}, {}]
    assert len(wsipipe.tile("slides", workspace="twice").reused) == 12
    for path in study.features.glob("*.h5"):
        np.testing.assert_array_equal(arrays(outcomes[0].path / path.name)["coords"], arrays(path)["coords"])


@pytest.fixture
def unhashed_slides(here, monkeypatch):
    """Tiled slides that count as large."""
    monkeypatch.setattr(freshness, "SMALL_SLIDE_BYTES", 0)
    paths = [write_slide(here / f"s/{number}.svs", section(700, 700, number)) for number in range(6)]
    wsipipe.tile("s")
    return paths


def test_encoding_goes_on_while_several_slides_are_hashed(unhashed_slides, encoder, monkeypatch):
    all_encoded, together = threading.Event(), threading.Barrier(2)

    def finished_jobs(*arguments, run=stream.Encoding._finished_jobs):
        yield from run(*arguments)
        all_encoded.set()

    def stalled_hash(path, run=stream.whole_hash):
        together.wait(30)
        assert all_encoded.wait(30)
        return run(path)

    monkeypatch.setattr(stream.Encoding, "_finished_jobs", finished_jobs)
    monkeypatch.setattr(stream, "whole_hash", stalled_hash)
    assert wsipipe.extract(**encoder).done == [path.stem for path in unhashed_slides]
    for path in unhashed_slides:
        assert read_record(wsipipe.Workspace(), path.stem).content_hash == xxhash.xxh3_128_hexdigest(path.read_bytes())


def test_a_slide_that_is_rewritten_before_its_hash_ends_is_not_stored(unhashed_slides, encoder, monkeypatch):
    def hash_of_a_changing_file(path, run=stream.whole_hash):
        found = run(path)
        if path.stem == "2":
            path.write_bytes(path.read_bytes() + b"more")
        return found

    monkeypatch.setattr(stream, "whole_hash", hash_of_a_changing_file)
    monkeypatch.setattr(stream, "_MOST_UNWRITTEN_BYTES", 0)
    outcome = wsipipe.extract(**encoder)
    assert "changed while it was being read" in outcome.failed["2"] and len(outcome.done) == 5
    assert not (outcome.path / "2.h5").exists() and read_record(wsipipe.Workspace(), "2").content_hash is None

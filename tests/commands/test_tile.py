import errno
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import wsipipe
from tests.made_annotations import freehand, ndpa, write_ndpi
from tests.made_slides import GENERIC, GLASS, position_coded, section, write_slide
from tests.outputs import arrays
from wsipipe import WsipipeError


def test_20x_and_40x_scans_give_the_same_physical_patches(here):
    scene = section(2200, 2800, margin=360)
    write_slide(here / "s/a.svs", scene, mpp=0.25)
    write_slide(here / "s/b.tif", scene, GENERIC, 0.25, downsamples=(1, 2))
    write_slide(here / "s/c.svs", scene[::2, ::2], mpp=0.5)
    folder = wsipipe.tile("s").path
    a, b, c = (arrays(folder / f"{name}.h5") for name in "abc")
    assert [found["patch_size_level0"] for found in (a, b, c)] == [512, 512, 256]
    assert a["coords"].dtype == np.int64
    assert a["coords"].tolist() == b["coords"].tolist() == (2 * c["coords"]).tolist()
    assert [256, 256] in c["coords"].tolist()
    assert Image.open(folder / "a.jpg").width >= 600


def test_every_bad_slide_is_named_and_costs_only_itself(here):
    for name in ("a", "<img src=x>"):
        write_slide(here / f"s/{name}.svs", section(seed=len(name)))
    write_slide(here / "s/blank.svs", np.full((900, 900, 3), GLASS, np.uint8))
    write_slide(here / "s/coarse.svs", section(), mpp=4)
    write_slide(here / "s/unknown.svs", section(seed=5), mpp=None)
    write_slide(here / "s/dark.svs", section() // 12)
    (here / "s/empty.svs").touch()
    (here / "s/link.svs").symlink_to("nowhere")
    outcome = wsipipe.tile("s")
    causes = {
        "blank": "no tissue",
        "coarse": "too coarse",
        "unknown": "--slide-mpp",
        "dark": "fluorescence",
        "empty": "is empty",
        "link": "cannot be read",
    }
    assert sorted(outcome.done) == ["<img src=x>", "a"]
    assert outcome.failed.keys() == causes.keys()
    page, status = (outcome.path / "index.html").read_text(), "\n".join(wsipipe.status().lines)
    for slide_id, cause in causes.items():
        assert f"{slide_id}.svs" in outcome.failed[slide_id]
        for text in (outcome.failed[slide_id], page, status):
            assert cause in text
    assert "<img src=x>" not in page
    assert "8 slides" in status


def test_a_compressed_slide_fails_and_other_archives_are_named(here):
    write_slide(here / "s/a.svs", section())
    for name in "a.svs.gz", "b.SVS.gz", "c.ome.zarr.zip", "batch.2.tar.gz", "labels.csv.gz":
        (here / "s" / name).write_text("packed")
    outcome = wsipipe.tile("s")
    assert (outcome.done, [Path(path).name for path in outcome.failed]) == (["a"], ["b.SVS.gz", "c.ome.zarr.zip"])
    (line,) = [line for line in outcome.lines if line.startswith("Passed over (2)")]
    assert "a.svs.gz" in line and "batch.2.tar.gz" in line
    with pytest.raises(WsipipeError, match=r"b\.SVS\.gz.*Unpack it"):
        wsipipe.tile("s/b.SVS.gz")


def test_only_changed_slides_are_tiled_again_wherever_they_lie(here):
    for seed, name in enumerate("ab"):
        write_slide(here / f"s/{name}.svs", section(seed=seed))
    first = wsipipe.tile("s").path
    (here / "s").rename("moved")
    write_slide(here / "moved/b.svs", section(seed=9))
    again = wsipipe.tile("moved")
    assert (again.path, again.reused, again.done) == (first, ["a"], ["b"])
    (first / "a.h5").write_bytes((first / "a.h5").read_bytes()[:-9])
    assert wsipipe.tile("moved").done == ["a"]
    assert wsipipe.tile("moved", mpp=1).path != first


def test_a_sheet_beats_the_file_and_slide_mpp_only_fills_gaps(here):
    for seed, (name, mpp) in enumerate({"right": 0.5, "wrong": 0.5, "none": None}.items()):
        write_slide(here / f"s/{name}.svs", section(seed=seed), mpp=mpp)
    Path("mpp.csv").write_text("Slide ID;MPP\nwrong.svs;0,25\n")
    folder = wsipipe.tile("s", slide_mpp=0.4, mpp_sheet="mpp.csv").path
    sizes = [arrays(folder / f"{name}.h5")["patch_size_level0"] for name in ("right", "wrong", "none")]
    assert sizes == [256, 512, 320]
    assert wsipipe.tile("s").done == []
    Path("mpp.csv").write_text("Slide ID;MPP\nwrong.svs;\n")
    assert wsipipe.tile("s", mpp_sheet="mpp.csv").done == ["wrong"]


def test_regions_start_at_the_scanned_bounds_and_the_outline_can_be_fed_back(here, caplog):
    write_slide(here / "s/a.tif", section(1536, 1536, margin=300), GENERIC, missing=range(6))
    folder = wsipipe.tile("s").path
    whole = arrays(folder / "a.h5")["coords"].tolist()
    (here / "roi").mkdir()
    shutil.copy(folder / "a.geojson", "roi")
    assert wsipipe.tile("s", roi="roi").done == ["a"]
    assert arrays(folder / "a.h5")["coords"].tolist() == whole
    square = [[512, 256], [768, 256], [768, 512], [512, 512], [512, 256]]
    Path("roi/a.geojson").write_text(
        json.dumps({"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [square]}})
    )
    wsipipe.tile("s", roi="roi")
    assert arrays(folder / "a.h5")["coords"].tolist() == [[512, 512]]
    again = wsipipe.tile("s")
    assert (again.reused, "An earlier --roi still holds (1): a" in again.lines) == (["a"], True)
    Path("roi/a.geojson").write_text('{"type": "FeatureCollection", "features": []}')
    wsipipe.tile("s", roi="roi")
    assert "a.geojson has no areas" in caplog.text


def test_ndpa_regions_lie_where_the_slide_lay_on_the_glass(here):
    write_ndpi(here / "s/a.ndpi", section(1280, 1536), (12_000_000, -700_000))
    write_slide(here / "s/b.svs", section())
    # From the image's centre at (768, 640) px: 256 px to the right, and 128 to 384 px up
    corners_nm = [(12_000_000 + x, -700_000 - y) for x, y in ((0, 64e3), (128e3, 64e3), (128e3, 192e3), (0, 192e3))]
    for name in "a.ndpi", "b.svs":
        (here / f"s/{name}.ndpa").write_text(ndpa(("1", "freehand", freehand(corners_nm))))
    outcome = wsipipe.tile("s", roi="s")
    assert arrays(outcome.path / "a.h5")["coords"].tolist() == [[768, 256]]
    assert "the slide does not say where it lay" in outcome.failed["b"]
    assert "not read" not in str(outcome)


def test_regions_that_cannot_be_read_fail_their_slide_and_other_files_are_named(here):
    for seed, name in enumerate("abc"):
        write_slide(here / f"s/{name}.svs", section(seed=seed))
    (here / "roi").mkdir()
    for name in "a.svs.qpdata", "b.geojson.gz", "c_mask.png", ".DS_Store":
        (here / "roi" / name).write_text("other")
    outcome = wsipipe.tile("s", roi="roi")
    assert outcome.done == ["c"]
    assert "a.svs.qpdata holds" in outcome.failed["a"] and "uncompressed" in outcome.failed["b"]
    assert "(3): a.svs.qpdata, b.geojson.gz, c_mask.png" in str(outcome)


def test_exported_patches_show_the_place_in_their_name(here):
    pixels = np.full((2400, 3000, 3), GLASS, np.uint8)
    pixels[400:-300, 500:-300] = position_coded(2400, 3000)[400:-300, 500:-300]
    write_slide(here / "a.svs", pixels, mpp=0.25)
    wsipipe.tile("a.svs", export_patches=True)
    patch = np.asarray(Image.open(next(Path("wsipipe-out/patches").glob("*/a/x2048_y1024.png"))))
    assert patch.shape == (256, 256, 3)
    assert np.abs(patch.astype(int) - pixels[1024:1536:2, 2048:2560:2]).mean() < 1.5


def test_one_slide_under_two_ids_is_tiled_under_both_and_reported(here):
    shutil.copy(write_slide(here / "s/a.svs", section()), "s/b.svs")
    outcome = wsipipe.tile("s")
    assert outcome.done == ["a", "b"]
    assert any("a = b" in line for line in outcome.lines)


def test_a_second_folder_cannot_replace_a_cohort_slide_by_its_name(here):
    write_slide(here / "x/a.svs", section())
    write_slide(here / "y/a.svs", section(seed=1))
    wsipipe.tile("x")
    assert "Rename one" in wsipipe.tile("y").failed["a"]


def test_a_full_disk_stops_the_run_and_leaves_nothing_that_looks_finished(here, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_slide(here / "a.svs", section())
    with monkeypatch.context() as patched:
        patched.setattr("os.fsync", full)
        with pytest.raises(WsipipeError, match=r"Cannot write .*a\.h5: No space"):
            wsipipe.tile("a.svs")
    assert not [*here.rglob("*.h5"), *here.rglob("*.tmp")]
    assert wsipipe.tile("a.svs").done == ["a"]

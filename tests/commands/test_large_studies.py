"""Manifests and pilots."""

import shutil
from pathlib import Path

import pytest
import shapely

import wsipipe
from tests.conftest import QUICK_TRAINING
from tests.made_slides import section, write_slide
from tests.outputs import arrays, table
from wsipipe import UsageError, WsipipeError


def test_an_archive_of_namesakes_goes_through_every_command(study, encoder):
    rows = ["ID,Slide path"]
    for path in sorted(study.slides.iterdir()):
        (folder := Path("archive", f"case {path.stem}")).mkdir(parents=True)
        shutil.copy(path, folder / "slide.tiff")
        rows.append(f"{path.stem},{folder.name}\\slide.tiff")
    Path("archive/manifest.csv").write_text("\n".join([*rows, "lost,nowhere/slide.tiff"]))
    with pytest.raises(WsipipeError, match="--manifest"):
        wsipipe.tile("archive", workspace="out")
    outcome = wsipipe.run(manifest="archive/manifest.csv", workspace="out", **encoder, **QUICK_TRAINING)
    assert len(outcome.done) == 12 and "nowhere/slide.tiff" in outcome.failed["lost"]
    assert (
        arrays(next(Path("out/features").glob("*/s03.h5")))["features"].tolist()
        == arrays(study.features / "s03.h5")["features"].tolist()
    )
    predicted = wsipipe.predict("archive/case s03/slide.tiff", workspace="out")
    assert table(predicted.path)["s03"]["basis"] == "held out"
    assert len(wsipipe.tile("archive", workspace="out").reused) == 12


def test_a_manifest_gives_resolutions_and_regions(here):
    for name in "abc":
        write_slide(here / name / "slide.svs", section())
    Path("area.geojson").write_text(shapely.to_geojson(shapely.box(180, 180, 700, 700)))
    Path("m.csv").write_text("slide_id;path;mpp;roi\na;a/slide.svs;0,25;\nb;b;;area.geojson\nc;c/slide.svs;;gone.xml")
    outcome = wsipipe.tile(manifest="m.csv")
    assert arrays(outcome.path / "a.h5")["patch_size_level0"] == 512
    assert arrays(outcome.path / "b.h5")["coords"].max() < 700
    assert "gone.xml" in outcome.failed["c"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("slide_id,path\na,x.svs\na,y.svs", "row 3: 'a' is .*y.svs here"),
        ("slide_id,path\na,", "row 2: the path is blank"),
        ("slide_id,path\n..,x.svs", "starts with a dot"),
        ("slide_id,label\na,b", "no column is named 'path'"),
        ("path,label\na,b", "no column is named 'slide_id'"),
    ],
)
def test_a_bad_manifest_names_its_row(here, text, message):
    Path("m.csv").write_text(text)
    with pytest.raises(WsipipeError, match=f"m.csv.*{message}"):
        wsipipe.tile(manifest="m.csv")


def test_slides_come_from_paths_or_a_manifest(here):
    Path("m.csv").write_text("slide_id,path\na,a.svs")
    for arguments in ({}, {"slides": ".", "manifest": "m.csv"}):
        with pytest.raises(UsageError, match="or --manifest"):
            wsipipe.tile(**arguments)


def test_a_pilot_has_its_own_recipe_which_new_slides_follow_and_can_still_draw_a_whole_map(study, encoder):
    pilot = wsipipe.tile("slides", max_patches=5).path
    features = wsipipe.extract(**encoder, tiling=pilot.name).path
    whole = arrays(study.features / "s01.h5")["coords"].tolist()
    sample = arrays(features / "s01.h5")["coords"].tolist()
    assert len(sample) == 5 < len(whole) and all(corner in whole for corner in sample)
    assert (
        "At most 5 patches"
        in (wsipipe.train(features=features.name, name="p", **QUICK_TRAINING).path / "report.html").read_text()
    )
    write_slide(Path("new.svs"), section(seed=50))
    drawn = wsipipe.heatmap("new.svs", model="p", weights=encoder["weights"], overlap=0, picture_px=400).path
    assert len(arrays(features / "new.h5")["coords"]) == 5 < len(arrays(drawn / "new.h5")["coords"])

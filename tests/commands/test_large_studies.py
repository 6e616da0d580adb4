"""Manifests, pilots and removal."""

import shutil
from pathlib import Path

import pytest
import shapely
from click.testing import CliRunner

import wsipipe
from tests.conftest import QUICK_TRAINING
from tests.made_slides import section, write_slide
from tests.outputs import arrays, table
from wsipipe import UsageError, WsipipeError
from wsipipe.cli.main import main


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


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

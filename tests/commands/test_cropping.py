"""Regions cost no features, give no label away, and can make each core of a tissue microarray a slide."""

import json
from pathlib import Path

import numpy as np
import pandas
import pytest
import shapely

import wsipipe
from tests.conftest import QUICK_TRAINING
from tests.made_slides import GLASS, section, textured, write_slide
from tests.outputs import arrays, cosines
from wsipipe import WsipipeError
from wsipipe.encoders.pipeline import Pipeline

LEFT, MIDDLE = (256, 256, 768, 768), (512, 256, 1280, 768)


def outline(path, box, name="Tumor"):
    Path(path).parent.mkdir(exist_ok=True)
    geometry = json.loads(shapely.to_geojson(shapely.box(*box)))
    Path(path).write_text(json.dumps({"type": "Feature", "geometry": geometry, "properties": {"name": name}}))


def by_corner(path):
    stored = arrays(path)
    return dict(zip(map(tuple, stored["coords"].tolist()), stored["features"].tolist(), strict=True))


@pytest.fixture
def encoded(monkeypatch):
    """The number of patches in each piece that reaches the encoder."""
    counts, encode = [], Pipeline.encode

    def counting(self, pieces):
        return encode(self, (counts.append(len(pixels)) or (tag, pixels) for tag, pixels in pieces))

    monkeypatch.setattr(Pipeline, "encode", counting)
    return counts


def test_cropping_and_undoing_it_encode_nothing_and_the_model_holds_again(study, encoder, encoded):
    whole = by_corner(study.features / "s01.h5")
    for box, count in ((LEFT, 4), (MIDDLE, 6)):
        outline("roi/s01.geojson", box)
        wsipipe.tile("slides", roi="roi")
        assert wsipipe.extract(**encoder).done == ["s01"]
        cropped = by_corner(study.features / "s01.h5")
        assert len(cropped) == count and cropped.items() < whole.items()
    assert "out of date" in str(wsipipe.status())
    Path("roi/s01.geojson").unlink()
    wsipipe.tile("slides", roi="roi")
    wsipipe.extract(**encoder)
    assert by_corner(study.features / "s01.h5") == whole and len(wsipipe.train(**QUICK_TRAINING).reused) == 12

    outline("roi/s03.geojson", LEFT)
    assert wsipipe.predict("slides/s03.svs", roi="roi").done == ["s03~adjusted"]
    assert sum(encoded) == 0
    wsipipe.remove(slide="s01", yes=True)
    assert not list(study.features.rglob("s01*"))


def test_wider_regions_encode_only_the_new_patches(here, encoder, encoded):
    write_slide(Path("a.svs"), section())
    for box, workspace in ((LEFT, "grown"), (MIDDLE, "grown"), (MIDDLE, "fresh")):
        outline("roi/a.geojson", box)
        wsipipe.tile("a.svs", roi="roi", workspace=workspace)
        wsipipe.extract(**encoder, workspace=workspace)
    grown, fresh = (wsipipe.open_features(workspace=name)["a"] for name in ("grown", "fresh"))
    assert sum(encoded) == 4 + 4 + 6 and grown.coords.tolist() == fresh.coords.tolist()
    assert (
        grown.features == pytest.approx(fresh.features, abs=0.02)
        and cosines(grown.features, fresh.features).min() > 0.999
    )


def test_a_replaced_slide_takes_nothing_from_its_earlier_features(study, encoder, encoded):
    outline("roi/s01.geojson", LEFT)
    for _ in range(2):
        wsipipe.tile("slides", roi="roi")
        wsipipe.extract(**encoder)
        write_slide(Path("slides/s01.svs"), section(seed=99))
    assert sum(encoded) == 4


def test_outlines_on_only_some_slides_stop_training_but_exclusions_do_not(study, encoder):
    def train(name, slides, **options):
        for number in slides:
            outline(f"roi/s{number:02d}.geojson", LEFT, name)
        wsipipe.tile("slides", roi="roi")
        wsipipe.extract(**encoder)
        return wsipipe.train(model="linear", folds=3, **options)

    assert len(train("Artefact", range(1, 12, 2)).done) == 12
    with pytest.raises(WsipipeError, match=r"6 of the 12 slides are cut down.*s00, s02.*--mixed-roi"):
        train("Tumor", range(1, 12, 2))
    assert len(train("Tumor", [], mixed_roi=True).done) == len(train("Tumor", range(12)).done) == 12
    write_slide(Path("new.svs"), section(seed=99))
    said = str(wsipipe.predict(["new.svs", "slides/s00.svs"], model="linear", weights=encoder["weights"]))
    assert "trained within regions; give theirs with --roi (1): new" in said


@pytest.fixture
def cores(here, encoder):
    """A manifest of two arrays with six cores each, of which all but the last are tiled and encoded."""
    rows = []
    for array in "ab":
        pixels = np.full((1280, 1792, 3), GLASS, np.uint8)
        for core in range(6):
            x, y, name = 256 + 512 * (core % 3), 256 + 512 * (core // 3), f"core{len(rows)}"
            pixels[y : y + 256, x : x + 256] = textured(256, 256, len(rows))
            outline(f"cores/{name}.geojson", (x, y, x + 256, y + 256), "")
            rows.append((name, f"{array}.svs", f"cores/{name}.geojson", f"p{len(rows)}", core % 2))
        write_slide(Path(f"{array}.svs"), pixels)
    manifest = pandas.DataFrame(rows, columns=["slide_id", "path", "regions", "case_id", "label"])
    assert "several ids" not in str(wsipipe.tile(manifest=manifest[:-1]))
    wsipipe.extract(**encoder)
    return manifest


def test_the_cores_of_an_array_are_their_own_patients(cores, encoder):
    trained = wsipipe.train(labels=cores, model="linear", folds=3)
    assert trained.lines[0].startswith("11 slides of 11 patients") and "copies" not in str(trained)
    table = wsipipe.predict(manifest=cores, labels=cores, weights=encoder["weights"]).predictions.set_index("slide_id")
    expected = trained.model.predictions.set_index("slide_id")
    assert table.p_1[expected.index].to_numpy() == pytest.approx(expected.p_1.to_numpy(), abs=1e-4)
    assert table.basis["core11"] == "new" and set(table.basis[expected.index]) == {"held out"}


def test_cores_that_overlap_or_name_no_patient_stay_together(cores, encoder):
    with pytest.raises(WsipipeError, match="Slides of one scan count as one patient, unless"):
        wsipipe.train(labels=cores.drop(columns="case_id"), model="linear", folds=3)
    outline("cores/core2.geojson", (256, 256, 1536, 512), "")
    wsipipe.tile(manifest=cores)
    wsipipe.extract(**encoder)
    folds = wsipipe.train(labels=cores, model="linear", folds=3).model.predictions.set_index("slide_id").fold
    assert folds["core0"] == folds["core1"] == folds["core2"]


def test_an_array_is_found_where_it_has_moved_and_is_never_taken_for_one_core(cores, encoder):
    wsipipe.train(labels=cores, model="linear", folds=3)
    assert "several slides of a manifest" in wsipipe.tile("a.svs").failed["a"]
    assert "same scans" not in str(wsipipe.remove(slide="core0"))
    Path("moved").mkdir()
    for name in ("a.svs", "b.svs"):
        Path(name).rename(Path("moved", name))
    assert len(wsipipe.extract(slides="moved", **encoder).reused) == 11


def test_a_box_around_a_whole_slide_is_no_outline(study, encoder):
    for number in range(12):
        outline(f"roi/s{number:02d}.geojson", LEFT if number % 2 else (0, 0, 1400, 1100))
    wsipipe.tile("slides", roi="roi")
    wsipipe.extract(**encoder)
    with pytest.raises(WsipipeError, match="6 of the 12 slides are cut down"):
        wsipipe.train(model="linear", folds=3)


def test_an_outside_cohort_with_some_outlines_is_scored_but_not_evaluated_unasked(study, encoder):
    for number in range(4):
        write_slide(Path(f"new/n{number}.svs"), section(seed=40 + number))
        outline(f"roi/n{number % 2}.geojson", LEFT)
    sheet = pandas.DataFrame({"slide_id": ["n0", "n1", "n2", "n3"], "label": ["tumor"] * 2 + ["normal"] * 2})
    with pytest.raises(WsipipeError, match="2 of the 4 slides are cut down"):
        wsipipe.predict("new", labels=sheet, roi="roi", weights=encoder["weights"])
    outcome = wsipipe.predict("new", labels=sheet, mixed_roi=True)
    assert len(outcome.reused) == 4 and "Held out, 4 slides" in str(outcome)


@pytest.mark.parametrize("name", ["Vocal fold carcinoma", "invasive tumour, exclude necrosis"])
def test_a_name_that_could_mean_either_keeping_or_excluding_fails_its_slide(here, name):
    outline("roi/a.geojson", LEFT, name)
    assert "Tumor or Exclude" in wsipipe.tile(write_slide(Path("a.svs"), section()), roi="roi").failed["a"]


def test_heatmap_names_the_classes_that_it_did_not_take_for_tumour(study):
    for slide_id, name in {"s01": "Tumor", "s03": "Invasive", "s05": "Odd", "s07": "Peritumoral"}.items():
        outline(f"roi/{slide_id}.geojson", LEFT, name)
    said = str(wsipipe.heatmap(["slides/s01.svs", "slides/s03.svs"], annotations="roi", picture_px=400))
    assert "any that is (2): Odd, Peritumoral" in said and "for 2 lesions" in said

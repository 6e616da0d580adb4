import json
from pathlib import Path

import cv2
import numpy as np
import pytest
import shapely
from ome_zarr.io import parse_url
from ome_zarr.reader import Reader
from ome_zarr_models import open_ome_zarr
from PIL import Image

import wsipipe
from tests.conftest import QUICK_TRAINING, lesion_of
from tests.made_slides import GENERIC, GLASS, position_coded, section, write_slide
from tests.outputs import arrays, table
from wsipipe.results import Maps
from wsipipe.steps.inference.ensemble import Ensemble

HEIGHT, WIDTH, MARK = 2560, 4608, (3584, 1536)


def test_coordinates_patches_and_every_heatmap_line_up(study, encoder, monkeypatch):
    """A 40x slide whose colours encode position, with a bounds offset and a marked patch near the far corner."""
    pixels = np.full((HEIGHT, WIDTH, 3), GLASS, np.uint8)
    pixels[512:-512, 512:-512] = position_coded(HEIGHT, WIDTH)[512:-512, 512:-512]
    path = write_slide(Path("coded.tif"), pixels, GENERIC, 0.25, missing=range(2 * WIDTH // 256))
    # Features are each patch's mean red and green, and attention is their nearness to the mark's.
    monkeypatch.setattr(
        "wsipipe.encoders.engine.Engine.encode",
        lambda _, pieces: np.tile(np.concatenate([piece.mean((1, 2))[:, :2] for piece in pieces]), 48).astype(
            np.float16
        ),
    )
    explain = Ensemble.explain

    def places(features):
        return (features[:, :2].astype(float) - (150, 60)) / 80 * (WIDTH, HEIGHT) - 256

    def nearness(ensemble, features, *others):
        score, maps = explain(ensemble, features, *others)
        return score, Maps(-np.linalg.norm(places(features) - MARK, axis=1).astype(np.float32), maps.evidence)

    monkeypatch.setattr(Ensemble, "explain", nearness)
    folder = wsipipe.heatmap(path, weights=encoder["weights"], picture_px=900).path
    stored, drawn = arrays(study.features / "coded.h5"), arrays(folder / "coded.h5")
    assert np.abs(places(stored["features"]) - stored["coords"]).max() < 40
    assert tuple(drawn["coords"][drawn["attention"].argmax()]) == MARK

    tiles = json.loads((folder / "coded.geojson").read_text())["features"]
    hottest = max(tiles, key=lambda tile: tile["properties"]["measurements"]["attention"])
    assert shapely.geometry.shape(hottest["geometry"]).bounds == (3584, 1024, 4096, 1536)  # QuPath starts at y = 512

    (image,) = Reader(parse_url(folder / "coded.ome.zarr"))()
    scale, translation = (step[step["type"]] for step in image.metadata["coordinateTransformations"][0])
    attention = np.asarray(image.data[0][0])
    centre_um = np.array(np.unravel_index(np.nanargmax(attention), attention.shape)) * scale[1:] + translation[1:]
    assert centre_um[::-1] / 0.25 == pytest.approx(np.add(MARK, 256))
    assert np.isfinite(attention).sum() == len(drawn["coords"])
    assert open_ome_zarr(folder / "coded.ome.zarr").ome_zarr_version == "0.5"

    picture = np.asarray(Image.open(folder / "coded.png")).astype(int)
    glass = cv2.morphologyEx((np.abs(picture - GLASS).max(2) < 3).astype(np.uint8), cv2.MORPH_OPEN, np.ones((9, 9)))
    top, left = np.argwhere(glass).min(0)
    cell = 512 * 900 // WIDTH
    # Viridis grows lighter with rank, and yellower.
    yellowness = (picture[..., 0] + picture[..., 1] - picture[..., 2])[
        top + cell * 3 // 4 :: cell, left + cell // 2 :: cell
    ][:3, 1:8]
    assert np.unravel_index(yellowness.argmax(), yellowness.shape) == ((MARK[1] - 512) // 512, MARK[0] // 512 - 1)


def test_maps_are_scored_against_annotations_and_reused(study):
    Path("truth").mkdir()
    Path("truth/s01.geojson").write_text(shapely.to_geojson(shapely.box(256, 256, 768, 768)))
    outcome = wsipipe.heatmap([study.slides / "s01.svs", study.slides / "s00.svs"], annotations="truth")
    (row,) = table(outcome.path / "localisation.csv").values()
    assert (row["slide_id"], float(row["attention_auc"]), float(row["evidence_auc"])) == ("s01", 1, 1)
    drawn = arrays(outcome.path / "s01.h5")
    lesion = ((drawn["coords"] >= 256) & (drawn["coords"] < 768)).all(1)
    assert (drawn["evidence"][lesion, 1] > 0).all()
    assert (drawn["evidence"][lesion, 0] < 0).all()
    (outcome.path / "s00.png").unlink()
    again = wsipipe.heatmap([study.slides / "s01.svs", study.slides / "s00.svs"], annotations="truth")
    assert (again.done, again.reused) == (["s00"], ["s01"])


def test_overlap_gives_a_finer_map_and_leaves_the_score_and_the_study_alone(study, encoder):
    coarse = wsipipe.heatmap(study.slides / "s01.svs")
    count = len(arrays(coarse.path / "s01.h5")["coords"])
    fine = wsipipe.heatmap(study.slides / "s01.svs", overlap=0.5, weights=encoder["weights"])
    assert len(arrays(fine.path / "s01.h5")["coords"]) > 3 * count
    assert fine.lines[0] == coarse.lines[0]
    assert len(wsipipe.extract(**encoder).reused) == len(wsipipe.train(**QUICK_TRAINING).reused) == 12


@pytest.mark.parametrize(
    "options",
    [
        *({"model": model} for model in ("mhim", "transmil", "dsmil", "clam", "mean", "max")),
        {"target": "grade"},
        {"target": "months", "task": "regression"},
        {"time": "months", "event": "dead"},
    ],
    ids=str,
)
def test_every_model_and_task_is_trained_drawn_and_predicted(study, options):
    rows = (f"s{n:02d},{('=a', '<b>')[n % 2]},{'xyz'[n % 3]},{30 - 20 * (n % 2) + n},{int(n != 4)}" for n in range(12))
    Path("more.csv").write_text("\n".join(["slide_id,label,grade,months,dead", *rows]))
    brief = QUICK_TRAINING["set"] | {"epochs": 1, "min_steps": 2}
    trained = table(wsipipe.train(folds=3, set=brief, labels="more.csv", name="m", **options).path / "predictions.csv")[
        "s01"
    ]
    drawn = arrays(wsipipe.heatmap(study.slides / "s01.svs", model="m", picture_px=400).path / "s01.h5")
    columns = max(1, sum(name.startswith("p_") for name in trained))
    assert drawn["evidence"].shape == (len(drawn["attention"]), columns)
    assert np.isfinite(drawn["attention"]).all()
    predicted = table(wsipipe.predict(study.slides / "s01.svs", model="m").path)["s01"]
    score = "risk" if "risk" in trained else list(trained)[-1]
    assert float(predicted[score]) == pytest.approx(float(trained[score]), rel=1e-4)
    assert not any(cell.startswith("=") for cell in predicted.values())


def test_a_slide_of_one_patch_and_a_bad_slide_do_not_stop_a_batch(study, encoder):
    write_slide(Path("new/speck.svs"), section(768, 768, margin=208))
    Path("new/bad.svs").write_text("not a slide")
    outcome = wsipipe.heatmap("new", weights=encoder["weights"])
    assert (outcome.done, list(outcome.failed)) == (["speck"], ["bad"])
    assert len(arrays(outcome.path / "speck.h5")["attention"]) == 1


def test_a_model_of_overlapping_patches_draws_with_its_own_grid_unless_told_otherwise(study, encoder):
    wsipipe.tile("slides", overlap=0.25, workspace="w")
    stored = arrays(wsipipe.extract(**encoder, workspace="w").path / "s01.h5")
    trained = table(wsipipe.train(**QUICK_TRAINING, workspace="w").path / "predictions.csv")["s01"]
    drawn = wsipipe.heatmap("slides/s01.svs", workspace="w", picture_px=400)
    assert f"p = {float(trained['p_tumor']):.3f}" in drawn.lines[0]
    assert arrays(drawn.path / "s01.h5")["coords"].tolist() == stored["coords"].tolist()
    wsipipe.heatmap("slides/s01.svs", workspace="w", picture_px=400, overlap=0, weights=encoder["weights"])
    assert len(arrays(drawn.path / "s01.h5")["coords"]) < len(stored["coords"])


def test_froc_counts_lesions_and_takes_unannotated_normal_slides_as_free_of_tumour(study):
    Path("outlines").mkdir()
    for number in (1, 3):
        x, y, side = lesion_of(number)
        Path(f"outlines/s{number:02d}.geojson").write_text(shapely.to_geojson(shapely.box(x, y, x + side, y + side)))
    slides = [next(study.slides.glob(f"s{number:02d}.*")) for number in (0, 1, 3, 5)]
    wsipipe.heatmap(slides[0], picture_px=400)
    outcome = wsipipe.heatmap(slides, annotations="outlines", picture_px=400)
    assert "FROC score for 2 lesions on 3 slides: 1.0" in str(outcome) and "left out of it (1): s05" in str(outcome)
    found = table(outcome.path / "detections.csv")
    assert (found.keys(), found["s00"]["lesion"]) == ({"s00", "s01", "s03"}, "none")
    assert (outcome.path / "froc.pdf").exists()

import json
import subprocess
import sys

import numpy as np
import pytest
import shapely
from shapely import box

from wsipipe.slides.tissue.annotations import read_annotations
from wsipipe.slides.tissue.lesions import covered_share, tumour_area
from wsipipe.slides.tissue.regions import apply_regions, outline_geojson
from wsipipe.slides.tissue.shapes import Annotation

LEFT_HALF = np.tile(np.arange(10) < 5, (10, 1))
TOP_ROWS = np.tile(np.arange(10)[:, None] < 3, (1, 10))


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        ("Tissue", TOP_ROWS),
        *[(label, LEFT_HALF & TOP_ROWS) for label in ("Tumor", "", "Appendix", "Pink area", "Adipose tissue")],
        *[(label, LEFT_HALF & ~TOP_ROWS) for label in ("Ignore*", "pen_mark", "Artefacts", "EXCLUDE", "Tissue fold")],
    ],
)
def test_the_class_decides_what_an_area_does(label, expected):
    mask = LEFT_HALF.copy()
    assert np.array_equal(apply_regions(mask, [Annotation(label, box(-1e7, 0, 1e7, 248))], (100, 200), 16), expected)
    assert np.array_equal(mask, LEFT_HALF)


def test_no_annotations_change_nothing():
    assert np.array_equal(apply_regions(LEFT_HALF, [], (0, 0), 16), LEFT_HALF)


def test_overlapping_areas_with_holes_cover_the_pixels_whose_centres_they_hold():
    shapes = [shapely.Point(300, 400).buffer(250) - shapely.Point(310, 390).buffer(99), box(280, 0, 900, 333).reverse()]
    rows, columns = np.indices((50, 60)) + 0.5
    expected = shapely.contains_xy(shapely.union_all(shapes), 90 + columns * 10.3, 120 + rows * 10.3)
    found = apply_regions(np.ones((50, 60), bool), [Annotation("", shape) for shape in shapes], (90, 120), 10.3)
    assert np.array_equal(found, expected)


def test_the_outline_follows_pixel_edges_relative_to_the_bounds():
    mask = np.ones((3, 4), bool)
    mask[1, 1] = False
    (feature,) = json.loads(outline_geojson(mask, (150, 270), 10, (100, 200)))["features"]
    assert shapely.geometry.shape(feature["geometry"]).equals(box(50, 70, 90, 100) - box(60, 80, 70, 90))
    assert feature["properties"]["classification"]["name"] == "Tissue"


@pytest.mark.parametrize("density", [0, 0.1, 0.5, 0.9, 1])
def test_any_outline_is_valid_and_comes_back_as_the_mask(tmp_path, density):
    mask = (np.random.default_rng(0).random((20, 25)) < density).repeat(8, axis=0).repeat(8, axis=1)
    path = tmp_path / "outline.geojson"
    path.write_bytes(outline_geojson(mask, (900, 40), 31.7, (800, 30)))
    assert all(shapely.geometry.shape(f["geometry"]).is_valid for f in json.loads(path.read_bytes())["features"])
    restored = apply_regions(np.zeros_like(mask), read_annotations(path, (800, 30)), (900, 40), 31.7)
    assert restored[mask].all()
    assert (restored != mask).mean() < 0.005


def test_the_outline_does_not_load_shapely():
    code = (
        "import sys, numpy; from wsipipe.slides.tissue.regions import outline_geojson;"
        "outline_geojson(numpy.ones((2, 2), bool), (0, 0), 1, (0, 0)); print('shapely' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_covered_share_equals_each_patch_intersected_alone():
    tumour = shapely.Point(900, 1000).buffer(800) - box(640, 640, 1000, 900)
    coords = np.random.default_rng(0).permutation(np.indices((40, 40)).reshape(2, -1).T * 48)
    expected = [tumour.intersection(box(x, y, x + 64, y + 64)).area / 64**2 for x, y in coords]
    assert covered_share(tumour, coords, 64) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("widths", "share"),
    [
        ({}, 0),
        ({"": 40}, 0),
        ({"Tissue": 100, "Non-tumor": 90}, 0),
        ({"Tumor": 40, "Necrosis": 90}, 0.4),
        ({"metastases": 40, "normal": 10}, 0.3),
        ({"Triple negative carcinoma": 40, "Stroma": 10}, 0.3),
        ({"stromal tumor": 40, "tumor-associated stroma": 10}, 0.3),
        ({"Non-small cell carcinoma": 40, "Negative for tumour": 10}, 0.3),
        ({"Tumor": 40, "Ignore*": 25}, 0.15),
    ],
)
def test_which_classes_count_as_tumour(widths, share):
    drawn = [Annotation(label, box(0, 0, width, 100)) for label, width in widths.items()]
    assert covered_share(tumour_area(drawn, with_unnamed=False), np.array([[0, 0]]), 100) == pytest.approx([share])


def test_where_no_class_names_a_tumour_only_unknown_classes_stand_for_one():
    widths = {"Lesion": 30, "Tissue": 100, "Region*": 100, "Stroma": 10}
    drawn = [Annotation(label, box(0, 0, width, 100)) for label, width in widths.items()]
    assert tumour_area(drawn, with_unnamed=True).equals(box(10, 0, 30, 100))

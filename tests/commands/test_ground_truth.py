"""`heatmap --annotations`: what counts as tumour, and what the figures cover."""

import json
import shutil
from pathlib import Path

import pytest
import shapely
from sklearn.metrics import roc_auc_score

import wsipipe
from tests.conftest import lesion_of
from tests.made_annotations import freehand, ndpa, write_ndpi
from tests.made_slides import section
from tests.outputs import arrays, table
from wsipipe.results import Target
from wsipipe.steps.inference.ground_truth import tumour_classes

SLIDES = ["slides/s00.svs", "slides/s01.svs", "slides/s03.svs", "slides/s04.svs"]
FIGURES = ("froc.csv", "localisation.csv", "detections.csv")


def outline(number, name="Tumor", square=None):
    x, y, side = square or lesion_of(number)
    geometry = shapely.geometry.mapping(shapely.box(x, y, x + side, y + side))
    feature = {"type": "Feature", "geometry": geometry, "properties": {"classification": name}}
    Path("outlines").mkdir(exist_ok=True)
    Path(f"outlines/s{number:02d}.geojson").write_text(json.dumps(feature))


def draw(slides=SLIDES, **options):
    return wsipipe.heatmap(slides, **{"annotations": "outlines", "picture_px": 400} | options)


def figures(outcome):
    return [(outcome.path / name).read_text() for name in FIGURES]


@pytest.fixture(autouse=True)
def no_figure(monkeypatch):
    """Plotting the curve would take most of these tests' time."""
    monkeypatch.setattr("wsipipe.views.exhibits.figures.curves_figure", lambda *_, **__: NoFiles)


class NoFiles:
    files = dict


@pytest.mark.parametrize(
    ("names", "shares", "tumour", "free"),
    [
        ("tumor normal", None, "tumor", "normal"),
        ("pos neg", None, "pos", "neg"),
        ("LUAD LUSC normal", None, "LUAD LUSC", "normal"),
        ("adenocarcinoma melanoma", None, "adenocarcinoma melanoma", ""),
        ("0 1", (0.3, 1), "1", "0"),
        ("0 1", (1, 0), "0", "1"),
        ("1 0", (0, 0), "1", "0"),
        ("a b", (0.5, 0), "a", "b"),
        ("a b", (0, 0), "b", "a"),
        ("a b", (1, 0.4), "a", ""),
        ("wt mutant", (0.9, 1), "wt mutant", ""),
        ("tumor other", (0, 0), "tumor", "other"),
        ("0 1 2", (0, 1, 1), "1 2", "0"),
        ("inflamed normal tumor", (0, 0, 1), "tumor", "normal"),
    ],
)
def test_names_and_then_outlines_say_which_classes_mean_tumour(names, shares, tumour, free):
    classes = names.split()
    found = tumour_classes(Target(classes=tuple(classes)), lambda: shares)
    assert [" ".join(classes[index] for index in indices) for indices in found] == [tumour, free]


@pytest.mark.parametrize(
    ("grades", "shares", "expected"),
    [
        ("0 1 2", (0, 0, 1), ([1, 2], [0])),
        ("1 2 3", (1, 1, 1), ([0, 1, 2], [])),
        ("macro micro none", None, ([0, 1], [2])),
    ],
)
def test_the_lowest_grade_is_free_of_tumour_unless_it_is_outlined(grades, shares, expected):
    assert tumour_classes(Target("ordinal", classes=tuple(grades.split())), lambda: shares) == expected


def test_the_evidence_of_the_outlined_class_is_judged_though_the_other_is_positive(study):
    Path("coded.csv").write_text("slide_id,label\n" + "".join(f"s{n:02d},{'ba'[n % 2]}\n" for n in range(12)))
    wsipipe.train(labels="coded.csv", model="linear", folds=3, positive="b")
    outline(1, None)
    outcome = draw(SLIDES[:2], model="linear")
    drawn = arrays(outcome.path / "s01.h5")
    inside = ((drawn["coords"] >= 256) & (drawn["coords"] < 768)).all(1)
    expected = roc_auc_score(inside, drawn["evidence"][:, 0])
    assert float(table(outcome.path / "localisation.csv")["s01"]["evidence_auc"]) == pytest.approx(expected, abs=1e-3)
    assert expected > 0.9
    assert "for 1 lesion on 2 slides: 1.0" in str(outcome)


def test_empty_files_and_other_outlines_make_no_lesion(study):
    outline(1)
    outline(0, "Immune cells", (256, 256, 512))
    outline(4, None, (256, 256, 512))
    Path("outlines/s03.xml").write_text("<ASAP_Annotations><Annotations/></ASAP_Annotations>")
    expected = figures(first := draw())
    assert "for 1 lesion on 3 slides" in str(first) and "left out of it (1): s03" in str(first)
    assert list(table(first.path / "localisation.csv")) == ["s01"]

    outline(1, None)  # now no class in the folder names a tumour, and the labels keep the normal slides clear
    assert figures(draw()) == expected
    for name, content in (("s00.geojson", ""), ("s03.xml", "\n"), ("s04.geojson", "[]")):
        Path("outlines", name).write_text(content)
    assert figures(again := draw()) == expected
    assert len(again.reused) == 4

    outline(0, "Tumor", (256, 256, 512))  # and with this, the unnamed area on s01 stops counting
    assert list(table((last := draw(SLIDES[:1])).path / "localisation.csv")) == ["s00"]
    assert "outlined on them (1): s00" in str(last)


def test_drawing_one_slide_again_changes_no_figure(study, encoder):
    outline(1)
    outline(3)
    expected, weights = figures(draw(SLIDES[:3])), encoder["weights"]
    for options in (
        {"annotations": None, "picture_px": 420},
        {"overlap": 0.25, "weights": weights},
        {"annotations": None, "overlap": 0.25, "picture_px": 420},
        {"roi": "outlines", "weights": weights},
    ):
        assert figures(outcome := draw(SLIDES[1], **options)) == expected
        assert len(outcome.done) == 1 and "for 2 lesions on 3 slides" in str(outcome)

    finer = draw(SLIDES[:3], overlap=0.25, weights=weights)
    for slide_id, row in table(finer.path / "detections.csv").items():
        corner = [float(row[axis]) - 128 for axis in "xy"]
        assert corner in arrays(finer.path / f"{slide_id}.h5")["coords"].tolist()
    assert figures(finer) != expected
    assert figures(finer) == figures(draw(SLIDES[1]))


def test_shards_and_edits_give_the_figures_of_one_fresh_call(study):
    outline(1)
    outline(3)
    assert [bool(draw(shard=f"{index}/2").done) for index in (0, 1)] == [True, True]
    assert "for 2 lesions on 4 slides: 1.0" in str(draw(SLIDES[0]))

    outline(1, square=(768, 512, 450))
    Path("outlines/s03.geojson").unlink()
    edited = draw(SLIDES[0], annotations=None)
    assert "for 1 lesion on 3 slides" in str(edited) and "left out of it (1): s03" in str(edited)
    found = figures(edited)
    shutil.rmtree(edited.path)
    assert figures(draw()) == found

    Path("outlines").rename("moved")
    assert figures(draw(SLIDES[1], annotations=None, picture_px=420)) == found
    Path("moved/s01.geojson").write_text("{")
    damaged = draw(SLIDES[0], annotations="moved")
    assert "Left out of the figures (1): s01" in str(damaged) and not (damaged.path / "froc.csv").exists()


def test_ndpa_outlines_are_judged_where_the_lesion_is(study, encoder):
    slide = write_ndpi(Path("new/a.ndpi"), section(1280, 1536, seed=20, lesion=(256, 256, 512)), (3_000_000, 900_000))
    corners_px = [(256, 256), (768, 256), (768, 768), (256, 768)]
    corners_nm = [(3_000_000 + 500 * (x - 768), 900_000 + 500 * (y - 640)) for x, y in corners_px]
    Path("new/a.ndpi.ndpa").write_text(ndpa(("Tumour", "freehand", freehand(corners_nm))))
    outcome = draw(slide, annotations="new", weights=encoder["weights"])
    assert float(table(outcome.path / "localisation.csv")["a"]["evidence_auc"]) == 1

import itertools
import json
import math

import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.made_annotations import freehand, ndpa
from tests.shared_data import DATA, needs_shared
from wsipipe.errors import SlideError
from wsipipe.slides.tissue.annotations import read_annotations

seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)


def square(low, high):
    return [[low, low], [high, low], [high, high], [low, high]]


def feature(*rings, **properties):
    geometry = {"type": "Polygon", "coordinates": [[*ring, *ring[:1]] for ring in rings]}
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def asap(*shapes):
    body = "".join(
        f'<Annotation Type="{kind}" PartOfGroup="{group}"><Coordinates>'
        + "".join(f'<Coordinate Order="{i}" X="{x}" Y="{y}"/>' for i, (x, y) in enumerate(points))
        + "</Coordinates></Annotation>"
        for kind, group, points in shapes
    )
    return f'<?xml version="1.0"?><ASAP_Annotations><Annotations>{body}</Annotations></ASAP_Annotations>'


def imagescope(**layers):
    def region(kind, negative, points):
        vertices = "".join(f'<Vertex X="{x}" Y="{y}"/>' for x, y in points)
        return f'<Region Type="{kind}" NegativeROA="{negative}"><Vertices>{vertices}</Vertices></Region>'

    body = "".join(
        f'<Annotation Name="{name}"><Regions>{"".join(region(*row) for row in rows)}</Regions></Annotation>'
        for name, rows in layers.items()
    )
    return f"<Annotations>{body}</Annotations>"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("annotations") / "slide.roi"

    def write_and_read(content, origin=(0, 0), encoding="utf-8"):
        path.write_text(content if isinstance(content, str) else json.dumps(content, ensure_ascii=False), encoding)
        return read_annotations(path, origin, lambda nm: nm / 500 + 1000)

    return write_and_read


def areas(found):
    return [(annotation.label, annotation.geometry.area) for annotation in found]


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: [f], lambda f: {"type": "FeatureCollection", "features": [f]}])
def test_qupath_keeps_holes_and_counts_from_the_bounds(read, wrap):
    found = read(wrap(feature(square(0, 100), square(10, 30), classification={"name": "Tumor"})), origin=(500, 70))
    assert areas(found) == [("Tumor", 9600)]
    assert found[0].geometry.bounds == (500, 70, 600, 170)


@pytest.mark.parametrize(
    ("properties", "label"),
    [
        ({}, ""),
        ({"name": "b"}, "b"),
        ({"classification": "Stroma", "name": "b"}, "Stroma"),
        ({"classification": {"names": ["Tumor", "Core"]}}, "Tumor"),
        ({"classification": {"names": ["Tumor", "Negative"]}}, "Tumor"),
        ({"classification": "Tumor: Negative"}, "Tumor"),
        ({"classification": {"name": "Negative", "parentClass": {"name": "Tumor"}}}, "Tumor"),
        ({"classification": {"name": "Tumor", "parentClass": {"name": "Ignore*"}}}, "Ignore*"),
        ({"classification": {"names": ["Tumor", "Stroma"]}}, "Stroma"),
        ({"classification": {"name": "Negative"}}, "Negative"),
        ({"objectType": "tmaCore", "name": "A-1", "isMissing": False}, "Region*"),
        ({"object_type": "tma_core", "name": "A-2", "isMissing": True}, "Exclude"),
    ],
)
def test_qupath_classes_of_every_version(read, properties, label):
    assert areas(read(feature(square(0, 9), **properties))) == [(label, 81)]


@pytest.mark.parametrize("kind", ["Cell", "Tile", "Detection", "Root"])
def test_qupath_objects_that_nobody_drew_are_ignored_in_every_version(read, kind):
    found = [feature(square(0, 9), **{key: kind.lower()}) for key in ("objectType", "object_type", "type")]
    found += [feature(square(0, 9)) | {"id": f"Path{kind}Object"}, feature(square(0, 5)) | {"id": "TMACoreObject"}]
    assert areas(read(found)) == [("Region*", 25)]


@pytest.mark.parametrize("wrap", [lambda root: [root], lambda root: {"root": root, "tmaGrid": {}}])
def test_qupath_children_count_on_any_plane(read, wrap):
    fold = feature(square(0, 2), name="fold", children=[feature(square(0, 1), objectType="cell")])
    fold["geometry"] |= {"plane": {"c": -1, "z": 2, "t": 0}}
    tumour = feature(square(0, 9), classification={"name": "Tumor"}, childObjects=[fold])
    root = {"type": "Feature", "geometry": {}, "properties": {"objectType": "root", "childObjects": [tumour]}}
    assert areas(read(wrap(root))) == [("Tumor", 81), ("fold", 4)]


@pytest.mark.parametrize(
    ("groups", "name", "label"),
    [
        (["Dust", "Other", "Exclusion"], "", "Exclude"),
        (["Tumor", "Artefacts"], "", "Artefacts"),
        (["Focus 1", "Tumor", "Reader A"], "near the ink", "Tumor"),
        (["Stroma", "Tumor"], "", "Stroma"),
        (["Left", "Tissue"], "", "Tissue"),
        (["a", "b", "a"], "Annotation 0", "a"),
        (["None"], "metastasis 2", "metastasis 2"),
    ],
)
def test_asap_classes_come_from_the_groups_around_an_outline(read, groups, name, label):
    tree = "".join(f'<Group Name="{inner}" PartOfGroup="{outer}"/>' for inner, outer in itertools.pairwise(groups))
    text = asap(("Polygon", groups[0], square(0, 9))).replace("Type=", f'Name="{name}" Type=')
    text = text.replace("</Annotations>", f"</Annotations><AnnotationGroups>{tree}</AnnotationGroups>")
    assert areas(read(text)) == [(label, 81)]


@pytest.mark.parametrize(
    ("layer", "of_layer", "text", "of_region", "labels"),
    [
        ('Name="Layer 1"', 'Name="Artifact" Value=""', "", "", ["Artifact"]),
        ("", 'Name="Description" Value="Tumour"', "3", 'Name="1" Value=""', ["Tumour"]),
        ('Name="Tumour"', "", "", 'Name="0" Value="Benign"', ["Benign"]),
        ('Name="Tumour"', 'Name="Blur" Value="no"', "0.93", "", ["Tumour"]),
        ("", 'Name="Description" Value=""', "", 'Name="1" Value=""', [""]),
        ('Type="3" MacroName="Nuclear v9"', 'Name="Percent Positive" Value="4"', "", "", []),
    ],
)
def test_imagescope_classes_come_from_regions_then_layers(read, layer, of_layer, text, of_region, labels):
    document = imagescope(x=[(0, 0, square(0, 9))]).replace('Name="x"', layer).replace("Neg", f'Text="{text}" Neg')
    for tag, attribute in ("<Regions>", of_layer), ("<Vertices>", of_region):
        document = document.replace(tag, f"<Attributes><Attribute {attribute}/></Attributes>{tag}")
    assert [found.label for found in read(document)] == labels


def test_ndpview_shapes(read):
    loop = [[0, 0], [5000, 0], [5000, 5000], [0, 5000], [0, 500]]
    found = read(
        ndpa(
            ("Tumor", "freehand", freehand(square(-5000, 5000))),
            ("fold", "circle", "<x>50000</x><y>-25000</y><radius>10000</radius>"),
            ("", "freehand", freehand(loop, closed=0)),
            ("front", "freehand", freehand(loop[:3], closed=0)),
            ("pin", "pin", "<x>0</x><y>0</y>"),
            ("ruler", "linearmeasure", "<x1>0</x1><y1>0</y1><x2>9000</x2><y2>9000</y2>"),
        )
    )
    assert areas(found) == [("Tumor", 400), ("fold", pytest.approx(math.pi * 400, rel=1e-3)), ("", 100)]
    assert [one.geometry.bounds for one in found[:2]] == [(990, 990, 1010, 1010), (1080, 930, 1120, 970)]
    assert read("<annotations/>") == []


def test_points_lines_and_detected_cells_are_ignored(read):
    line = {"type": "Feature", "geometry": {"type": "LineString", "coordinates": square(0, 9)}, "properties": None}
    assert read([line, {"type": "Feature", "geometry": None}, feature(square(0, 9), objectType="cell")]) == []
    assert read(asap(("PointSet", "a", square(0, 9)), ("Dot", "a", [[1, 1]]))) == []
    assert read(imagescope(arrows=[(3, 0, square(0, 9)), (4, 0, [[0, 0], [9, 9]])])) == []


def test_a_bow_tie_keeps_both_halves(read):
    assert areas(read(feature([[0, 0], [10, 10], [10, 0], [0, 10]]))) == [("", 50)]


@pytest.mark.parametrize("group", ["_2", "Exclusion"])
def test_asap_exclusions_are_holes_that_spare_islands(read, group):
    text = asap(
        ("Polygon", "_0", square(0, 100)), ("Polygon", group, square(20, 80)), ("Rectangle", "_1", square(40, 50))
    )
    found = read(text, origin=(500, 70))
    assert areas(found) == [("_0", 6400), ("_1", 100)]
    assert found[0].geometry.bounds == (0, 0, 100, 100)


def test_an_asap_spline_curves_through_its_knots(read):
    knots = [[100 * math.cos(i * math.pi / 4), 100 * math.sin(i * math.pi / 4)] for i in range(8)]
    assert areas(read(asap(("Spline", "None", knots)))) == [("", pytest.approx(math.pi * 100**2, rel=0.02))]


def test_asap_decimal_commas(read):
    assert areas(read(asap(("Polygon", "a", square(0, "2,5"))))) == [("a", 6.25)]


def test_imagescope_shapes_and_holes_stay_in_their_layer(read):
    text = imagescope(
        tumour=[(0, 0, square(0, 100)), (1, 1, square(10, 30)), (1, 1, [[200, 200], [210, 220]])],
        node=[(2, 0, [[80, 40], [0, 0]])],
    )
    assert areas(read(text)) == [("tumour", 9600), ("Exclude", 200), ("node", pytest.approx(math.pi * 800, rel=1e-3))]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_encodings(read, encoding):
    for content in (feature(square(0, 9), name="Nécrose"), asap(("Polygon", "Nécrose", square(0, 9)))):
        assert areas(read(content, encoding=encoding)) == [("Nécrose", 81)]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ("x,y\n1,2", "neither JSON nor XML"),
        ('{"type": "Feature"', "line 1"),
        ("<Annotations><Annotation>", "line 1"),
        ("<svg/>", "<svg>"),
        ("<annotations><image/></annotations>", "<annotations>"),
        (ndpa(("a", "circle", "<x>0</x><y>0</y>")), "'radius' is missing"),
        (ndpa(("a", "pin", "")).replace("nanometers", "pixels"), "not in nanometers"),
        ('{"shapes": []}', "'type' is missing"),
        ('<!DOCTYPE a [<!ENTITY b "c">]><Annotations>&b;</Annotations>', "Entities"),
        (asap(("Polygon", "a", square(0, "nan"))), "not a position"),
    ],
)
def test_errors_name_the_file_the_cause_and_the_fix(read, content, cause):
    with pytest.raises(SlideError, match=rf"slide\.roi: .*{cause}.*Export"):
        read(content)


@pytest.mark.parametrize(
    ("limit", "value", "cause"), [("shapes.MAX_POINTS", 8, "8 points"), ("annotations.MAX_FILE_MB", 1e-5, "larger")]
)
def test_limits(read, monkeypatch, limit, value, cause):
    monkeypatch.setattr(f"wsipipe.slides.tissue.{limit}", value)
    with pytest.raises(SlideError, match=cause):
        read([feature(square(0, 9))] * 2)


def test_a_missing_file(tmp_path):
    with pytest.raises(SlideError, match=r"gone\.xml cannot be read \(No such file"):
        read_annotations(tmp_path / "gone.xml", (0, 0))


@seeded
@given(st.lists(st.lists(st.integers(-50, 50), min_size=2, max_size=2), max_size=9))
def test_any_scribble_gives_the_same_valid_area_in_every_format(read, points):
    files = feature(points), asap(("Polygon", "None", points)), imagescope(layer=[(0, 0, points)])
    found = [[annotation.geometry for annotation in read(content)] for content in files]
    for shapes in found:
        assert all(shape.is_valid and shape.geom_type.endswith("Polygon") for shape in shapes)
        assert shapely.area(shapes).sum() == pytest.approx(shapely.area(found[0]).sum())


GEOJSON_WORDS = st.sampled_from(["Feature", "FeatureCollection", "Polygon", "MultiPolygon", "GeometryCollection"])
GEOJSON_FIELDS = st.sampled_from(["features", "geometry", "geometries", "coordinates", "properties", "classification"])


@seeded
@given(
    st.recursive(
        st.none() | st.floats() | st.integers() | GEOJSON_WORDS | st.just(square(0, 9)),
        lambda inner: (
            st.lists(inner, max_size=3)
            | st.builds(
                lambda kind, rest: {"type": kind, **rest}, GEOJSON_WORDS, st.dictionaries(GEOJSON_FIELDS, inner)
            )
        ),
        max_leaves=8,
    )
)
def test_malformed_geojson_is_read_or_refused_but_never_crashes(read, document):
    try:
        assert all(annotation.geometry.is_valid for annotation in read([document]))
    except SlideError as error:
        assert "slide.roi" in str(error)


@needs_shared
@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("asap_camelyon17.xml", ["Tumor"] * 3),
        ("asap_shapes.xml", ["malignant", "malignant", "benign", "benign"]),
        ("qupath05.geojson", ["UT", "I", "I"]),
    ],
)
def test_real_files(name, labels):
    assert [found.label for found in read_annotations(DATA / "annotations" / name, (0, 0))] == labels

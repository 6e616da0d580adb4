import re
import shutil
from collections import Counter
from pathlib import Path

import h5py
import numpy as np
import pandas
import pytest

import wsipipe
from tests.conftest import QUICK_TRAINING, lesion_of
from tests.made_slides import section, write_slide
from tests.outputs import arrays, as_another_tools
from wsipipe import WsipipeError
from wsipipe.workspace.bag_files import BagFiles

LESIONS, SITE_STAIN, ONE_FOLD = (0, 1), 2, 3
KINDS, WIDTH, PATCHES, SLIDES = 12, 48, 250, 90
AWKWARD = "</script><img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Two lesions of 2% that resemble common tissue, a stain at one site, and a fold of tissue on one slide."""
    folder, rng = tmp_path_factory.mktemp("atlas"), np.random.default_rng(7)
    looks = rng.normal(size=(KINDS, WIDTH))
    looks[:2] = looks[4:6] + 0.7 * rng.normal(size=(2, WIDTH))
    (folder / "features").mkdir()
    rows, kinds_of = [], {}
    for number in range(SLIDES):
        kinds, site = rng.integers(4, KINDS, PATCHES), (AWKWARD, "B", "C")[number % 3]
        kinds[:5] = LESIONS[number // 2 % 2] if number % 2 else kinds[:5]
        kinds[5:40] = SITE_STAIN if site == "B" else ONE_FOLD if number == 0 else kinds[5:40]
        with h5py.File(folder / f"features/b{number}.h5", "w") as file:
            file["features"] = looks[kinds] + 0.4 * rng.normal(size=(PATCHES, WIDTH)) + 0.1 * rng.normal(size=WIDTH)
            file["coords"] = 256 * np.stack(np.divmod(np.arange(PATCHES), 16), 1)
        kinds_of[f"b{number}"] = kinds
        patient = number // 4 * 2 + number % 2
        rows.append((f"b{number}", f"p{patient}", site, ("normal", "tumor")[number % 2]))
    sheet = pandas.DataFrame(rows, columns=["slide_id", "case_id", "site", "label"]).set_index("slide_id")
    sheet.to_csv(folder / "labels.csv")
    place = {"workspace": folder / "out"}
    wsipipe.import_features(folder / "features", **place)
    model = wsipipe.train(labels=folder / "labels.csv", folds=3, group_by="patient", **place).model
    atlas = wsipipe.explain(**place).path
    patches = pandas.concat(
        pandas.DataFrame({"slide_id": name, "kind": kinds, "pattern": arrays(atlas / f"slides/{name}.h5")["pattern"]})
        for name, kinds in kinds_of.items()
    ).join(sheet, on="slide_id")
    return model, atlas, patches


def test_each_rare_lesion_leads_a_pattern_and_artefacts_are_flagged(made):
    _, atlas, patches = made
    table = pandas.read_csv(atlas / "patterns.csv", index_col="pattern", keep_default_na=False)
    kind_of = patches.groupby("pattern").kind.agg(lambda kinds: kinds.mode()[0])
    assert table.evidence_tumor.is_monotonic_decreasing and set(kind_of[:4]) >= set(LESIONS)
    is_lesion = patches.kind.isin(LESIONS)
    assert (patches.pattern.map(kind_of) == patches.kind)[is_lesion].mean() > 0.95
    is_beyond_chance = table.patches > 30
    flags = {kind: set(table.flag[(kind_of == kind) & is_beyond_chance]) for kind in range(KINDS)}
    assert flags.pop(SITE_STAIN) == {"site B"} and flags.pop(ONE_FOLD) == {"slide b0"}
    assert set().union(*flags.values()) == {""}


def test_the_table_is_that_of_the_patches_and_of_the_folds_that_held_them_out(made):
    model, atlas, patches = made
    table, bags = pandas.read_csv(atlas / "patterns.csv"), wsipipe.open_features(workspace=atlas.parents[1])
    folds = model.predictions.set_index("slide_id").fold
    maps = (model.explain(bags[name].features, [folds[name]])[1] for name in patches.slide_id.unique())
    patches = patches.assign(evidence=np.concatenate([one.evidence[:, 1] for one in maps]))
    by_pattern = patches.groupby("pattern")
    assert table.evidence_tumor.tolist() == pytest.approx(by_pattern.evidence.mean().tolist(), abs=1e-3)
    assert table.share.tolist() == pytest.approx((by_pattern.size() / len(patches)).tolist())
    assert table.patients.tolist() == by_pattern.case_id.nunique().tolist()
    by_label = pandas.crosstab(patches.pattern, patches.label, normalize="columns")
    assert table[["share_normal", "share_tumor"]].to_numpy() == pytest.approx(by_label.to_numpy())
    assert (arrays(atlas / "slides/b3.h5")["coords"] == bags["b3"].coords).all()

    shown = pandas.read_csv(atlas / "patches.csv").merge(patches.reset_index(names="row"), on=["slide_id", "row"])
    examples, strongest = shown[shown.shown_as == "example"], shown[shown.shown_as == "for"]
    assert (examples.of.astype(int) == examples.pattern).all()
    assert not shown.duplicated(["shown_as", "of", "case_id"]).any()
    best_of_patients = patches.groupby("case_id").evidence.max().nlargest(8)
    assert strongest.evidence_x.tolist() == pytest.approx(best_of_patients.tolist(), abs=1e-3)


def test_the_page_works_offline_colours_its_map_and_fits_a_phone(made, page):
    page.context.set_offline(True)
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto((made[1] / "index.html").as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") == 360

    def colour_counts():
        return sorted(
            Counter(
                page.eval_on_selector_all("#map circle", "all => all.map(dot => dot.getAttribute('fill'))")
            ).values()
        )

    assert colour_counts() == [45, 45]
    page.select_option("#colour", "site")
    assert colour_counts() == [30, 30, 30] and AWKWARD in page.inner_text("#legend")
    page.select_option("#colour", "error")
    predictions = made[0].predictions
    assert colour_counts() == sorted((predictions.label == predictions.prediction).value_counts())


@pytest.mark.parametrize(
    ("options", "columns"),
    [
        ({"target": "grade"}, {"evidence_low", "evidence_middle", "evidence_high", "share_high"}),
        ({"target": "months", "task": "regression"}, {"evidence_months", "share_highest_third"}),
        ({"time": "months", "event": "dead", "covariates": "age"}, {"evidence_risk", "share_early_event"}),
        ({"pool_patients": True, "repeats": 2}, {"evidence_recurred", "low_recurred"}),
    ],
    ids=["classes", "regression", "survival", "pooled"],
)
def test_every_task_finds_the_tumour(clinical, options, columns):
    clinical(**options)
    outcome = wsipipe.explain()
    table = pandas.read_csv(outcome.path / "patterns.csv")
    assert columns <= set(table) and not outcome.failed and "Give --slides DIR" in str(outcome)
    column = next(name for name in ("evidence_high", *table) if name in columns and name.startswith("evidence"))
    strongest = table.pattern[table[column].idxmin() if column == "evidence_months" else table[column].idxmax()]
    for name in ("P0000-a", "P0000-b"):
        features, patterns = arrays(f"features/{name}.h5")["features"], arrays(outcome.path / f"slides/{name}.h5")
        assert len(patterns["pattern"]) == len(features)
    chosen = pandas.read_csv(outcome.path / "patches.csv").query(f"shown_as == 'example' and of == '{strongest}'")
    assert all(
        arrays(f"features/{row.slide_id}.h5")["features"][row.row, :4].mean() > 1.5 for row in chosen.itertuples()
    )


def test_under_one_split_only_test_slides_give_evidence_and_nothing_is_read_thrice(clinical, monkeypatch):
    sheet = pandas.read_csv("labels.csv")
    sheet["split"] = np.where(sheet.case_id < "P0030", "test", "train")
    sheet.to_csv("labels.csv", index=False)
    clinical(folds=None)
    reads, read = Counter(), BagFiles.read
    monkeypatch.setattr(BagFiles, "read", lambda files, index: (reads.update([index]), read(files, index))[1])
    folder = wsipipe.explain(memory_gb=0.001).path
    frugal = (folder / "patterns.csv").read_text()
    assert set(reads.values()) == {2} and len(list(folder.glob("slides/*.h5"))) == len(sheet)
    strongest = pandas.read_csv(folder / "patches.csv").dropna(subset="evidence")
    assert set(strongest.slide_id) <= set(sheet.slide_id[sheet.split == "test"])
    assert pandas.read_csv(folder / "patterns.csv").held_out_patients.max() <= 30

    reads.clear()
    assert len(wsipipe.explain().reused) == len(sheet) and not reads
    (folder / "slides/P0001-a.h5").unlink()
    assert len(wsipipe.explain().done) == len(sheet) and set(reads.values()) == {1}
    assert (folder / "patterns.csv").read_text() == frugal


def test_the_strongest_pattern_of_slides_is_their_lesion_and_imports_get_pictures_too(study):
    folder = wsipipe.explain().path
    shown = pandas.read_csv(folder / "patches.csv")
    for patch in shown.query("shown_as == 'example' and of == '0'").itertuples():
        x, y, side = lesion_of(int(patch.slide_id[1:]))
        assert x <= patch.x < x + side and y <= patch.y < y + side
    assert (folder / "index.html").read_text().count("data:image/jpeg") == len(shown)

    as_another_tools(study.features.glob("*.h5"), "bags")
    wsipipe.import_features("bags", workspace="w")
    wsipipe.train(workspace="w", labels="labels.csv", model="linear", folds=2)
    assert "data:image/jpeg" not in (wsipipe.explain(workspace="w").path / "index.html").read_text()
    page = (wsipipe.explain(workspace="w", slides="slides").path / "index.html").read_text()
    assert "data:image/jpeg" in page and "scanners are not known" not in page


def test_a_damaged_or_changed_slide_costs_only_itself(study):
    content = bytearray((study.features / "s02.h5").read_bytes())
    start = content.index(arrays(study.features / "s02.h5")["features"].tobytes()[:64])
    content[start : start + 64] = bytes(64)
    (study.features / "s02.h5").write_bytes(content)
    write_slide(study.slides / "s03.svs", section(seed=99))
    outcome = wsipipe.explain()
    assert sorted(outcome.failed) == ["s02", "s03"] and len(outcome.done) == 10
    assert "2 slides could not be used" in (outcome.path / "index.html").read_text()
    shutil.rmtree(study.features)
    with pytest.raises(WsipipeError, match="none of the features"):
        wsipipe.explain()


def test_no_page_outlives_its_slide_or_its_model(study):
    atlas, index = wsipipe.explain().path, wsipipe.heatmap("slides", picture_px=400).path / "index.html"
    wsipipe.remove(slide="s05", yes=True)
    assert not index.exists() and [path.name for path in atlas.iterdir()] == ["slides"]
    assert not (atlas / "slides/s05.h5").exists() and not (index.parent / ".glimpses").exists()
    wsipipe.explain()
    wsipipe.train(labels="labels.csv", **QUICK_TRAINING)
    assert not atlas.exists()
    wsipipe.explain()
    wsipipe.remove(model="abmil", yes=True)
    assert not atlas.exists()


def test_the_index_of_heatmaps_has_errors_first_and_patches_by_evidence(study, encoder):
    write_slide(Path("outside/<b>&.svs"), section(seed=40, lesion=(512, 256, 512)))
    Path("outside.csv").write_text("slide_id,label\n<b>&,normal\n")
    wsipipe.predict("outside", labels="outside.csv", weights=encoder["weights"])
    folder = wsipipe.heatmap("slides/s00.svs", picture_px=400).path
    assert not (folder / "index.html").exists()
    wsipipe.heatmap(["slides/s01.svs", "slides/s03.svs"], picture_px=400)
    shutil.move("slides", "elsewhere")
    wsipipe.heatmap("outside", picture_px=400)
    page = (folder / "index.html").read_text()
    _, first, *others = page.split("<h3")
    assert "&lt;b&gt;&amp;: tumor" in first and "wrong" in first and len(others) == 3
    stored = arrays(next(path for path in folder.glob("*.h5") if not path.name.startswith("s0")))
    expected = [stored["coords"][np.argsort(-stored["evidence"][:, column])[:6]].tolist() for column in (1, 0)]
    assert [[int(x), int(y)] for x, y in re.findall(r'title="x (\d+), y (\d+)"', first)] == expected[0] + expected[1]
    assert str(Path.cwd()) not in page and not re.search(r'(src|href)="(?!data:|#)', page)

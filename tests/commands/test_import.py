import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from click.testing import CliRunner

import wsipipe
from tests.conftest import QUICK_TRAINING
from tests.outputs import arrays, table
from wsipipe import SlideError, WsipipeError
from wsipipe.cli.main import main
from wsipipe.workspace.bag_files import BagFiles
from wsipipe.workspace.features import FeatureSet


def write_h5(path, attributes=(), **datasets):
    """`attributes` maps a dataset's name, or "/", to its attributes."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.update(datasets)
        for name, values in dict(attributes).items():
            file[name].attrs.update(values)


def write_pt(path, value):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    torch.save(value, path)


def clam(name, features, coords):
    write_h5(f"in/h5_files/{name}.h5", features=features, coords=coords.astype(np.int32))
    write_pt(f"in/pt_files/{name}.pt", torch.from_numpy(features))
    write_h5(
        f"in/patches/{name}.h5",
        {"coords": {"patch_size": 128, "patch_level": 1, "downsample": [2.0001, 2.0003]}},
        coords=coords,
    )


def trident(name, features, coords):
    stated = {"coords": {"patch_size": 256, "patch_size_level0": 256, "target_magnification": 20, "overlap": 0}}
    write_h5(f"in/20x/patches/{name}_patches.h5", stated, coords=coords)
    write_h5(
        f"in/20x/features_uni/{name}.h5", stated | {"features": {"encoder": "uni"}}, features=features, coords=coords
    )
    write_h5(f"in/20x/slide_features_titan/{name}.h5", stated, features=features[0], coords=coords)


def stamp(name, features, coords):
    stated = {"/": {"extractor": "ctranspath", "unit": "um", "tile_size_um": 128.0, "feat_type": "tile"}}
    write_h5(
        f"in/ctranspath-1a2b3c4d/{name}.h5",
        stated,
        feats=features.astype(np.float16),
        coords=coords.astype(np.float32) / 2,
    )


def convert(study, layout):
    originals = {path.stem: arrays(path) for path in study.features.glob("*.h5")}
    for name, stored in originals.items():
        layout(name, stored["features"].astype(np.float32), stored["coords"])
    study.out.rename("earlier")
    return originals


@pytest.mark.parametrize("layout", [clam, trident, stamp])
def test_each_tools_features_train_and_are_drawn_in_place(study, layout):
    originals = convert(study, layout)
    outcome = wsipipe.import_features("in")
    assert (len(outcome.done), outcome.failed, len(wsipipe.Workspace().feature_sets())) == (12, {}, 1)
    np.testing.assert_array_equal(arrays(outcome.path / "s01.h5")["features"], originals["s01"]["features"])
    assert len(wsipipe.import_features("in").reused) == 12
    trained = table(wsipipe.train(**QUICK_TRAINING).path / "predictions.csv")
    heatmap = wsipipe.heatmap(study.slides / "s01.svs", picture_px=400)
    drawn = arrays(heatmap.path / "s01.h5")
    assert (drawn["coords"].tolist(), drawn["patch_size_level0"]) == (originals["s01"]["coords"].tolist(), 256)
    assert f"p = {float(trained['s01']['p_tumor']):.3f}); scored by the fold" in heatmap.lines[0]


def test_bare_tensors_train_and_predict_and_heatmap_says_why_it_cannot_draw(study):
    convert(study, lambda name, features, _: write_pt(f"in/{name}.pt", torch.from_numpy(features)))
    wsipipe.import_features("in")
    trained = table(wsipipe.train(**QUICK_TRAINING).path / "predictions.csv")
    assert float(table(wsipipe.predict().path)["s02"]["p_tumor"]) == pytest.approx(
        float(trained["s02"]["p_tumor"]), rel=1e-4
    )
    assert "without patch coordinates" in wsipipe.heatmap(study.slides / "s01.svs").failed["s01"]
    with pytest.raises(SlideError, match="without patch coordinates"):
        wsipipe.heatmap("s01")
    write_pt("narrow/x.pt", torch.ones(3, 7))
    with pytest.raises(WsipipeError, match=r"width \(96 against 7\)"):
        wsipipe.predict(features=wsipipe.import_features("narrow").path.name)


def test_each_bad_file_costs_only_itself_and_is_accounted_for(here):
    for name in "ab":
        write_pt(f"in/{name}.pt", torch.rand(5, 8))
    bad = {
        "object": ({"features": Path("x")}, "unsafe"),
        "nan": (torch.full((5, 8), torch.nan), "not finite"),
        "huge": (torch.full((5, 8), 1e6), "float16"),
        "empty": (torch.ones(0, 8), "not empty"),
        "narrow": (torch.ones(5, 7), "the others 8"),
    }
    for name, (value, _) in bad.items():
        write_pt(f"in/{name}.pt", value)
    Path("in/cut.h5").write_bytes(b"\x89HDF")
    outcome, status = wsipipe.import_features("in"), "\n".join(wsipipe.status().lines)
    assert outcome.done == ["a", "b"]
    for name, (_, cause) in (bad | {"cut": (None, "truncated")}).items():
        assert cause in outcome.failed[name]
        assert outcome.failed[name] in status


def test_two_unnamed_encoders_are_not_mixed(here):
    for folder in ("resnet", "uni"):
        write_pt(f"{folder}/a.pt", torch.rand(5, 8))
    first = wsipipe.import_features("resnet").path
    assert "--encoder" in wsipipe.import_features("uni").failed["a"]
    assert wsipipe.import_features("uni", encoder="uni").path != first


def test_any_rows_of_a_pooled_bag_are_read_from_disk(here):
    parts = [torch.rand(count, 6).half() for count in (4, 1, 7)]
    for index, part in enumerate(parts):
        write_pt(f"in/{index}.pt", part)
    wsipipe.import_features("in")
    space = wsipipe.Workspace()
    files = FeatureSet(space, *(file.recipe for file in space.feature_sets().values())).account([])[0]
    reader, rows = BagFiles([list(files.values())]), np.array([0, 3, 5, 6, 11])
    np.testing.assert_array_equal(reader.read(0), np.concatenate(parts))
    np.testing.assert_array_equal(reader.read(0, rows), np.concatenate(parts)[rows])


def write_cohort(folder, names, seed=0):
    rng = np.random.default_rng(seed)
    bags = {name: (rng.normal(size=(6, 8)) + at % 2).astype(np.float16) for at, name in enumerate(names)}
    for name, features in bags.items():
        write_h5(f"{folder}/{name}.h5", features=features)
    return bags


@pytest.fixture
def trained(here):
    """A model on the slides a to h of the folder A. Its sheet also labels i to l."""
    write_cohort("A", "abcdefgh")
    Path("labels.csv").write_text(
        "slide_id,label\n" + "".join(f"{name},{at % 2}\n" for at, name in enumerate("abcdefghijkl"))
    )
    folder = wsipipe.import_features("A").path
    wsipipe.train(folds=2)
    return folder


def test_features_of_the_same_id_are_never_replaced_unasked(trained):
    before = arrays(trained / "a.h5")["features"]
    own = table(wsipipe.predict().path)
    shutil.rmtree("A")
    write_cohort("B", "ab", seed=1)
    assert "--name" in wsipipe.import_features("B").failed["a"]
    assert wsipipe.import_features("B", name="outside").done == ["a", "b"]
    np.testing.assert_array_equal(arrays(trained / "a.h5")["features"], before)
    rows = table(wsipipe.predict(features="outside").path)
    assert (len(rows), own.items() < rows.items()) == (10, True)
    assert len(wsipipe.train(folds=2).reused) == 8


def test_a_file_that_changed_a_little_is_imported_again_and_the_earlier_features_are_kept(here):
    features = np.random.default_rng(0).normal(size=(3000, 512)).astype(np.float16)
    write_h5("in/a.h5", features=features)
    wsipipe.import_features("in")
    with h5py.File("in/a.h5", "r+") as file:
        file["features"][1000, 7] = 9
    outcome = wsipipe.import_features("in")
    assert (outcome.done, arrays(outcome.path / "a.h5")["features"][1000, 7]) == (["a"], 9)
    np.testing.assert_array_equal(arrays(next(outcome.path.glob(".replaced/a-*.h5")))["features"], features)


def test_an_outside_cohort_is_predicted_and_joins_the_training_set_only_on_request(trained):
    write_cohort("B", "ijk", seed=1)
    assert wsipipe.import_features("B").next_command == "wsipipe predict"
    assert [row["basis"] for row in table(wsipipe.predict().path).values()] == ["held out"] * 8 + ["new"] * 3
    unchanged = wsipipe.train(folds=2)
    assert (len(unchanged.reused), "--join" in "\n".join(unchanged.lines)) == (8, True)
    Path("A").rename("moved")
    write_cohort("moved", "l", seed=2)
    wsipipe.import_features("moved")
    assert len(wsipipe.train(folds=2).done) == 9
    wsipipe.import_features("B", join=True)
    assert len(wsipipe.train(folds=2).done) == 12


def test_a_batch_of_one_imports_and_is_chosen_by_its_encoders_name(trained):
    features, coords = np.arange(72, dtype=np.float16).reshape(9, 8), np.indices((3, 3)).reshape(2, -1).T * 512
    write_h5("in/x.h5", features=features[None], coords=coords[None])
    stored = arrays(wsipipe.import_features("in", encoder="hipt").path / "x.h5")
    np.testing.assert_array_equal(stored["features"], features)
    assert (stored["coords"].tolist(), stored["patch_size_level0"]) == (coords.tolist(), 512)
    assert wsipipe.predict(features="hipt").done == ["x"]


def test_equal_bags_are_copies_only_if_they_have_enough_patches_to_tell(trained):
    for name in "ij":
        write_h5(f"A/{name}.h5", features=np.ones((9, 8)))
    for name in "kl":
        shutil.copy("A/a.h5", f"A/{name}.h5")
    wsipipe.import_features("A")
    assert [line[:24] for line in wsipipe.train(folds=2).lines if "copies" in line] == ["a and k and l are copies"]


@pytest.mark.parametrize(
    ("stated", "step_um"),
    [
        ({}, 256),
        ({"tile_size": 224}, 256),
        ({"tile_size": 224, "unit": "px"}, 256),
        ({"tile_size": 224, "unit": "um"}, 224),
    ],
)
def test_old_stamp_files_get_their_real_unit(here, stated, step_um):
    cells = np.array([(0, 0), (2, 1), (5, 3)])  # no two are neighbours
    write_h5("in/a.h5", {"/": stated}, feats=np.eye(3, dtype=np.float16), coords=cells * 224)
    outcome = wsipipe.import_features("in")
    np.testing.assert_allclose(arrays(outcome.path / "a.h5")["coords_um"], cells * step_um)
    (declared,) = wsipipe.Workspace().feature_sets().values()
    assert declared.recipe.patch == f"{step_um} µm patches"


def test_tridents_pt_files_of_numpy_arrays_import_and_other_objects_do_not(here):
    Path("in").mkdir()
    for number in range(6):
        torch.save(np.full((5, 4), number + 1, np.float32), f"in/s{number}.pt")
    torch.save(np.array([[Path("a")]]), "in/objects.pt")
    outcome = wsipipe.import_features("in")
    assert (len(outcome.done), list(outcome.failed)) == (6, ["objects"])
    assert arrays(outcome.path / "s2.h5")["features"].tolist() == [[3] * 4] * 5


def encoded_by(typical, folder, names):
    """Bags whose features lie around an encoder's typical ones."""
    rng = np.random.default_rng(len(folder))
    for name in names:
        write_h5(f"{folder}/{name}.h5", features=typical + 0.3 * rng.normal(size=256) + rng.normal(size=(20, 256)))


@pytest.mark.parametrize("at_once", [False, True])
def test_a_folder_of_another_encoder_never_joins_and_one_of_another_hospital_does(here, at_once):
    first, second, stain = np.random.default_rng(0).normal(size=(3, 256))
    encoded_by(first, "in/bern", "abcde")
    encoded_by(first + stain, "in/geneva", "fgh")
    encoded_by(second, "in/uni", "ij")
    for folder in ["in"] if at_once else ["in/bern", "in/geneva", "in/uni"]:
        outcome = wsipipe.import_features(folder)
    assert list(wsipipe.open_features()) == list("abcdefgh") and "--encoder NAME" in outcome.failed["i"]
    assert wsipipe.import_features("in/uni", encoder="uni").done == ["i", "j"]


def test_a_folder_may_be_extracted_again_with_another_encoder_but_not_half_of_it(here):
    first, second = np.random.default_rng(0).normal(size=(2, 256))
    for typical, names, failures in ((first, "abcdef", 0), (second, "ab", 2), (second, "abcdef", 0)):
        encoded_by(typical, "in", names)
        assert len(wsipipe.import_features("in").failed) == failures


@pytest.mark.parametrize("content", [np.full((6, 8), np.nan), np.ones((6, 7)), None])
def test_features_do_not_outlive_a_source_that_has_gone_bad(trained, content):
    before = Path("A/a.h5").read_bytes()
    Path("A/a.h5").write_bytes(before[:99]) if content is None else write_h5("A/a.h5", features=content)
    assert list(wsipipe.import_features("A").failed) == ["a"] and "a" in wsipipe.open_features().missing
    assert "7 done, 1 failed" in str(wsipipe.status()) and list(trained.glob(".replaced/a-*.h5"))
    Path("A/a.h5").write_bytes(before)
    wsipipe.import_features("A")
    assert len(wsipipe.train(folds=2).reused) == 8


def test_an_import_that_fails_whole_is_brief_and_names_no_next_step(here):
    for number in range(80):
        write_h5(f"in/s{number:02}.h5", features=np.ones((0, 8)))
    output = CliRunner().invoke(main, ["import", "in"]).output
    assert "and 40 more\nNothing could be imported" in output and "Next" not in output


@pytest.mark.parametrize("microns", [112, 448])
def test_stamp_1_states_its_patch_size_beside_its_files(here, microns):
    cells = np.indices((2, 2)).reshape(2, -1).T
    write_h5("in/a.h5", feats=np.eye(4, dtype=np.float16), coords=cells * 224)
    Path("in/info.json").write_text(f'{{"extractor": "STAMP-extract-1.1.1", "microns": {microns}}}')
    np.testing.assert_allclose(arrays(wsipipe.import_features("in").path / "a.h5")["coords_um"], cells * microns)
    Path("in/info.json").write_text("{")
    assert "info.json does not give" in wsipipe.import_features("in").failed["a"]

import pickle
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

import wsipipe
from tests.made_slides import section, write_slide
from tests.outputs import arrays


def test_bags_hold_what_the_files_do(study):
    bags = wsipipe.open_features()
    assert list(bags) == [f"s{number:02d}" for number in range(12)] == list(wsipipe.open_features(study.features))
    for slide_id, bag in bags.items():
        stored = arrays(study.features / f"{slide_id}.h5")
        np.testing.assert_array_equal(bag.features, stored["features"])
        np.testing.assert_array_equal(bag.coords, stored["coords"])
        assert (len(bag), bag.patch_size_level0) == (len(stored["coords"]), stored["patch_size_level0"])
    assert repr(bags).startswith("Bags(12 slides")
    with pytest.raises(KeyError, match="s01"):
        bags["s1"]


def test_nothing_is_read_before_it_is_used_and_damage_is_not_passed_on(study):
    bag = wsipipe.open_features()["s01"]
    with h5py.File(bag.path, "r+") as file:
        file["features"][0, 0] += 1
    assert len(bag.coords) == len(bag)
    with pytest.raises(wsipipe.SlideError, match=r"s01\.h5 is damaged"):
        _ = bag.features


def test_features_of_a_replaced_or_unfinished_slide_are_not_offered(study, caplog):
    write_slide(Path("slides/s01.svs"), section(seed=99))
    (study.features / "s03.h5").unlink()
    bags = wsipipe.open_features()
    assert (len(bags), sorted(bags.missing), "s01" in bags) == (10, ["s01", "s03"], False)
    assert "s01, s03" in caplog.text
    with pytest.raises(KeyError, match="has changed"):
        bags["s01"]
    assert len(bags.dataset()) == 10


def test_imported_features_have_whichever_coordinates_their_files_had(here):
    Path("in").mkdir()
    torch.save(torch.rand(5, 8), "in/bare.pt")
    with h5py.File("in/stamp.h5", "w") as file:
        file["feats"], file["coords"], file.attrs["tile_size_um"] = np.ones((2, 4)), [[0, 0], [256, 0]], 256
    wsipipe.import_features("in")
    bare, stamp = wsipipe.open_features("pytorch")["bare"], wsipipe.open_features("stamp")["stamp"]
    assert (bare.features.shape, bare.coords, stamp.coords) == ((5, 8), None, None)
    assert stamp.coords_um.tolist() == [[0, 0], [256, 0]]


def test_a_dataset_pairs_bags_with_labels_through_a_loaders_workers(study):
    bags = wsipipe.open_features()
    dataset = pickle.loads(pickle.dumps(bags.dataset("labels.csv")))
    items = list(torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=1))
    assert [dataset.classes[label] for _, label in items] == ["normal", "tumor"] * 6
    for slide_id, (features, _) in zip(dataset.ids, items, strict=True):
        torch.testing.assert_close(features, torch.from_numpy(bags[slide_id].features).float())


def test_a_dataset_of_pooled_patients_with_times_and_events(study):
    rows = "".join(f"s{n:02d},p{n // 2},{n // 2 + 0.5},{n // 2 % 2}\n" for n in range(12))
    Path("times.csv").write_text(f"slide_id,case_id,months,dead\n{rows}")
    bags = wsipipe.open_features()
    dataset = bags.dataset("times.csv", time="months", event="dead", pool_patients=True)
    features, label = dataset[1]
    assert (dataset.ids[1], label.tolist(), len(features)) == ("p1", [1.5, 1], len(bags["s02"]) + len(bags["s03"]))

"""What the training benchmarks share: their cohorts as workspaces, and one run's figure."""

import json
from pathlib import Path

import h5py
import numpy as np

import wsipipe


def lung_bags(folder):
    """The bags of a folder with bags.npz (features, bag, slide_id), by slide id."""
    data = dict(np.load(folder / "bags.npz"))
    return {slide_id: data["features"][data["bag"] == index] for index, slide_id in enumerate(data["slide_id"])}


def write_bags(bags, folder):
    folder.mkdir(parents=True)
    for slide_id, features in bags:
        with h5py.File(folder / f"{slide_id}.h5", "w") as file:
            file["features"] = features
    return folder


def import_lesions(folder, scratch):
    """Import a folder with features/ and labels.csv, and return the options that train on it."""
    workspace = Path(scratch, f"lesions-{folder.name}")
    wsipipe.import_features(folder / "features", workspace=workspace)
    return {"workspace": workspace, "labels": folder / "labels.csv"}


def import_lung(folder, scratch):
    """Import a folder with bags.npz and clinical.csv, and return the options that train on its subtypes."""
    workspace = Path(scratch, "lung")
    wsipipe.import_features(write_bags(lung_bags(folder).items(), Path(scratch, "lung-bags")), workspace=workspace)
    return {"workspace": workspace, "labels": folder / "clinical.csv", "target": "oncotree_code", "group_by": "patient"}


def read_metrics(model_folder):
    """The held-out metrics by slide, each with its `value`, `low` and `high`."""
    return json.loads((model_folder / "metrics.json").read_text())["evaluation"]["by_slide"]["metrics"]


def train_and_measure(**options):
    return read_metrics(wsipipe.train(name="benchmark", overwrite=True, **options).path)

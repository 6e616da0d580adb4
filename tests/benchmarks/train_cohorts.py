"""What the training benchmarks share: their cohorts as workspaces, and one run's figure."""

import json
import tempfile
from pathlib import Path

import h5py
import numpy as np
import pandas

import wsipipe


def read_bags(path):
    """The bags of an .npz file with `features`, `bag` and `slide_id`, by slide id."""
    data = dict(np.load(path))
    return {slide_id: data["features"][data["bag"] == index] for index, slide_id in enumerate(data["slide_id"])}


def write_bags(bags, folder):
    folder.mkdir(parents=True)
    for slide_id, features in bags:
        with h5py.File(folder / f"{slide_id}.h5", "w") as file:
            file["features"] = features
    return folder


def import_made(folder, scratch):
    """Import a folder with features/ and labels.csv, and return the options that train on it."""
    workspace, sheet = Path(tempfile.mkdtemp(dir=scratch)), folder / "labels.csv"
    wsipipe.import_features(folder / "features", workspace=workspace)
    is_number = pandas.read_csv(sheet).label.dtype.kind == "f"
    return {"workspace": workspace, "labels": sheet, **({"task": "regression"} if is_number else {})}


def import_real(folder, scratch):
    """Import the bags of all tasks in a folder, and return their workspace."""
    bags = {name: bag for part in sorted(folder.glob("bags-*.npz")) for name, bag in read_bags(part).items()}
    wsipipe.import_features(write_bags(bags.items(), Path(scratch, "real-bags")), workspace=Path(scratch, "real"))
    return Path(scratch, "real")


def real_studies(folder, workspace):
    """The options that train on each sheet, with folds by patient and, where every class has five sites, by site."""
    studies = {}
    for sheet in sorted(folder.glob("*.csv")):
        table = pandas.read_csv(sheet, dtype={"site": str})
        survival = {"time": "days", "event": "event"} if "event" in table else {}
        has_sites = survival or table.groupby("label").site.nunique().min() >= 5
        for by in ("patient", "site") if has_sites else ("patient",):
            studies[sheet.stem, f"by {by}"] = {"workspace": workspace, "labels": sheet, "group_by": by, **survival}
    return studies


def is_judged_by_accuracy(model):
    """Made tasks of many classes are too easy for an AUC to tell models apart."""
    return len(model.classes) > 2 and model.card.plan.grouped_by == "split"


def main_figure(model):
    """The mean over the folds of the AUC, the accuracy, R² or the C-index."""
    by_slide = model.metrics.loc["slide"].value
    return by_slide["accuracy"] if is_judged_by_accuracy(model) else by_slide.iloc[0]


def import_lung(folder, scratch):
    """Import a folder with bags.npz and clinical.csv, and return the options that train on its subtypes."""
    workspace = Path(scratch, "lung")
    wsipipe.import_features(
        write_bags(read_bags(folder / "bags.npz").items(), Path(scratch, "lung-bags")), workspace=workspace
    )
    return {"workspace": workspace, "labels": folder / "clinical.csv", "target": "oncotree_code", "group_by": "patient"}


def read_metrics(model_folder):
    """The held-out metrics by slide, each with its `value`, `low` and `high`."""
    return json.loads((model_folder / "metrics.json").read_text())["evaluation"]["by_slide"]["metrics"]


def train_and_measure(**options):
    return read_metrics(wsipipe.train(name="benchmark", overwrite=True, **options).path)

"""Reads wsipipe's outputs as another program would."""

import csv
from pathlib import Path

import h5py
import numpy as np


def arrays(path):
    with h5py.File(path) as file:
        return {name: file[name][()] for name in file} | dict(file["coords"].attrs if "coords" in file else {})


def table(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return {row["slide_id"]: row for row in csv.DictReader(file)}


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def cosines(first, second):
    first, second = np.asarray(first, float), np.asarray(second, float)
    return (first * second).sum(1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)


def as_another_tools(feature_files, folder):
    """Copy features and coordinates to `folder`, without anything that says wsipipe made them."""
    Path(folder).mkdir(exist_ok=True)
    for path in feature_files:
        stored = arrays(path)
        with h5py.File(Path(folder, path.name), "w") as file:
            file.update({name: stored[name] for name in ("features", "coords")})

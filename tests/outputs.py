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


def cosines(first, second):
    first, second = np.asarray(first, float), np.asarray(second, float)
    return (first * second).sum(1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)

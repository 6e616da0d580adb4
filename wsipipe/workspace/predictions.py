"""What a model said of one slide, as `predict` and `heatmap` store it."""

from collections.abc import Collection
from pathlib import Path
from typing import Literal

import numpy as np

from wsipipe.names import file_name
from wsipipe.recipes import digest
from wsipipe.results import LabelledBag, Maps, Score, Value
from wsipipe.workspace.arrays import Header, read_arrays
from wsipipe.workspace.files import Stored, read_json, stems
from wsipipe.workspace.result_folder import ResultFolder

LOCALISATION_FILE, DETECTIONS_FILE = "localisation.csv", "detections.csv"
# The page of a folder's heatmaps, and the folder in which its pictures wait for the next one
INDEX_FILE, GLIMPSES_FOLDER = "index.html", ".glimpses"

SCORING_VERSION = 2
# In an outside report's folder
TESTED_FILE = ".slides.json"

# Who scored a slide: the folds that held its patient out, all folds for a new patient, or folds that learnt from it.
# An exported model, away from its source, cannot tell the last two apart.
Basis = Literal["held out", "new", "trained on", "unknown"]


class Prediction(Stored, frozen=True):
    """One slide's stored score. It holds for as long as `prediction_key` gives its `key`."""

    key: str
    model_key: str
    slide_id: str
    path: str
    basis: Basis
    score: Score
    # The slide's label and patient, where a sheet gave them
    labelled: LabelledBag | None
    # The feature set, and the ids in it of the slides that were scored as one bag. Format 1 has neither.
    features: str = ""
    members: list[str] = []
    # Those that went into the score, and the scan that they were given for
    covariates: dict[str, Value] | None = None
    fingerprint: str = ""
    # As a sheet or a barcode gave it, with a label or without
    case_id: str | None = None
    scoring_version: int = 1

    @property
    def is_misscored(self) -> bool:
        """Scoring version 1 took the category "-" for a blank."""
        return self.scoring_version == 1 and not {"-", "–"}.isdisjoint((self.covariates or {}).values())

    @property
    def patient(self) -> str | None:
        """Its patient's id, or the slide's if its label was given without one."""
        return self.case_id or (self.labelled.case_id if self.labelled else None)


def prediction_key(model_key: str, folds: list[int], basis: Basis, feature_keys: list[str]) -> str:
    """Covers all that a score depends on."""
    return digest(model_key, (folds, "new" if basis == "unknown" else basis), feature_keys)


class TestedSlides(Stored, frozen=True):
    """The slides that an outside report was made from, so that the report goes when one of them is removed."""

    slide_ids: list[str]


class HeatmapHeader(Header, kw_only=True, frozen=True):
    """Of a slide's stored attention [N] and evidence [N, classes or 1]."""

    prediction: Prediction
    # How well attention and evidence find annotated tumour, as AUCs over patches
    localisation: dict[str, float | None] = {}
    # Of a slide that counts in the FROC curve, whose file then holds `detections`
    lesion_count: int | None = None
    # The folder that the slide is judged against, relative to the workspace, and the key of those two results
    annotations: str = ""
    judgement_key: str = ""
    # The --overlap of the maps that were judged
    judged_overlap: float = 0

    @property
    def is_judged(self) -> bool:
        """Whether the slide has been given annotations. Format 2 at first stored only the results."""
        return bool(self.annotations or self.localisation) or self.lesion_count is not None


def heatmap_results(folder: Path) -> ResultFolder[HeatmapHeader]:
    """Each heatmap has a picture and two exports beside its arrays."""
    return ResultFolder(folder, HeatmapHeader, companions=(".png", ".geojson", ".ome.zarr"))


def prediction_path(folder: Path, slide_id: str) -> Path:
    """`folder` is the model's folder of predictions."""
    return folder / "slides" / file_name(slide_id, ".json")


def read_prediction(folder: Path, slide_id: str) -> Prediction | None:
    """What `predict` last stored under this id. It may be out of date."""
    return read_json(prediction_path(folder, slide_id), Prediction)


def read_predictions(folder: Path, leave_out: Collection[str] = ()) -> list[Prediction]:
    """Some may be out of date."""
    names = [name for name in stems(folder / "slides", ".json") if name not in leave_out]
    return list(filter(None, (read_prediction(folder, name) for name in names)))


def read_drawn(folder: Path) -> list[HeatmapHeader]:
    """The headers in a folder of heatmaps. Some may be out of date."""
    return list(filter(None, map(heatmap_results(folder).header, stems(folder, ".h5"))))


def read_maps(path: Path, header: HeatmapHeader) -> tuple[np.ndarray, Maps]:
    """A stored heatmap's corners [N, 2] and maps."""
    stored = read_arrays(path, "coords", "attention", "evidence", header=header)
    return stored["coords"], Maps(stored["attention"], stored["evidence"])

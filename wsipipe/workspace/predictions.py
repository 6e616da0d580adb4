"""What a model said of one slide, as `predict` and `heatmap` store it."""

from pathlib import Path
from typing import Literal

from msgspec import Struct

from wsipipe.results import Bag
from wsipipe.workspace.arrays import Header
from wsipipe.workspace.files import Stored, read_json, stems

# Who scored a slide: the folds that held its patient out, all folds for a new patient, or folds that learnt from it
Basis = Literal["held out", "new", "trained on"]


class Score(Struct, frozen=True):
    # The class probabilities, or one value or risk: the mean over `folds`
    scores: list[float]
    class_shares: tuple[float, ...]
    # The standard deviation between the folds, of the predicted class's probability. None for one fold.
    spread: float | None
    # Above 1, the slide is unlike the training set.
    novelty: float
    folds: list[int]


class Prediction(Stored, frozen=True):
    key: str
    model_key: str
    slide_id: str
    path: str
    basis: Basis
    score: Score
    # The slide's label and patient, where a sheet gave them
    labelled: Bag | None


class HeatmapHeader(Header, kw_only=True, frozen=True):
    prediction: Prediction
    # How well attention and evidence find annotated tumour, as AUCs over patches
    localisation: dict[str, float | None] = {}


def prediction_path(folder: Path, slide_id: str) -> Path:
    return folder / "slides" / f"{slide_id}.json"


def read_predictions(folder: Path, model_key: str) -> list[Prediction]:
    """Those made by this very model, and not by an earlier one of its name."""
    found = (read_json(prediction_path(folder, name), Prediction) for name in stems(folder / "slides", ".json"))
    return [prediction for prediction in found if prediction and prediction.model_key == model_key]

"""A trained model: its folder, and its folds' combined answer."""

import shlex
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from wsipipe.errors import WsipipeError
from wsipipe.names import as_text, name_as_text
from wsipipe.settings import Config, TrainSettings
from wsipipe.stages.context import PathLike, open_workspace
from wsipipe.workspace.files import read_json
from wsipipe.workspace.layout import Workspace
from wsipipe.workspace.models import CARD_FILE, ModelCard, read_card
from wsipipe.workspace.predictions import Score

if TYPE_CHECKING:
    from wsipipe.stages.ensemble import Ensemble, Maps


class Model:
    """Needs nothing but its folder. The weights are read on first use."""

    def __init__(self, folder: Path, gpu: bool = False, threads: int | None = None) -> None:
        self.folder, self.name, self._hardware = folder, name_as_text(folder.resolve().name), (gpu, threads)
        # The flag that picks this model in a later command, if one is needed
        self.option = ""
        self.card = read_card(folder)
        self.target = self.card.cohort.target

    def __repr__(self) -> str:
        return f"Model({str(self.folder)!r})"

    @property
    def classes(self) -> tuple[str, ...]:
        """Empty for regression and survival."""
        return self.target.classes

    @cached_property
    def ensemble(self) -> "Ensemble":
        from wsipipe.stages.ensemble import Ensemble  # imports torch

        return Ensemble(self.folder, self.card, *self._hardware)

    def predict(self, features: np.ndarray, folds: Sequence[int] | None = None) -> Score:
        """Score one bag of features [patches, width], by all folds unless `folds` names some."""
        return self.explain(features, folds)[0]

    def explain(self, features: np.ndarray, folds: Sequence[int] | None = None) -> tuple[Score, "Maps"]:
        """As `predict`, with each patch's attention [N] and evidence [N, classes or 1]."""
        if features.ndim != 2 or features.shape[1] != self.card.width or not len(features):
            raise WsipipeError(
                f"{self.folder} takes features of shape [patches, {self.card.width}], not {list(features.shape)}. "
                "Use the encoder that it was trained with."
            )
        return self.ensemble.explain(features, list(range(len(self.card.results)) if folds is None else folds))


def find_model(
    space: Workspace, config: Config, wanted: str | None, gpu: bool = False, threads: int | None = None
) -> Model:
    """`wanted` is a name in the workspace, or else a folder. Without it: the only model, or the configured one."""
    names, path = space.models(), Path(wanted or "").expanduser()
    wanted = wanted and as_text(wanted)
    if wanted and wanted not in names and (path.exists() or as_text(path.name) != wanted):
        model = Model(path.parent if path.name == CARD_FILE else path, gpu, threads)
        namesake = read_json(space.model_folder(model.name) / CARD_FILE, ModelCard)
        if namesake and namesake.key != model.card.key:
            model.name += f"-{model.card.key[:8]}"  # so that its results do not replace the other's
    else:
        trained = config.given(TrainSettings)
        configured = str(trained.get("name") or trained.get("model"))
        name = space.choose(
            names, wanted or (configured if configured in names else None), flag="--model", made_by="wsipipe train"
        )
        model = Model(space.model_folder(name), gpu, threads)
    model.option = f"--model {shlex.quote(wanted)}" if wanted else ""
    return model


def load_model(
    model: PathLike | None = None,
    *,
    workspace: PathLike | None = None,
    config: PathLike | None = None,
    gpu: bool = False,
) -> Model:
    """Open a model by its folder, or by its name in the workspace."""
    return find_model(*open_workspace(workspace, config), None if model is None else str(model), gpu)

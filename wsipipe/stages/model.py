"""A trained model: its folder, which folds may score whom, and their combined answer."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from wsipipe.cohort.kinship import Kinship
from wsipipe.errors import WsipipeError
from wsipipe.results import Bag
from wsipipe.settings import Config, TrainSettings
from wsipipe.stages.context import PathLike, open_workspace
from wsipipe.workspace.files import read_json
from wsipipe.workspace.layout import Workspace
from wsipipe.workspace.models import CARD_FILE, ModelCard, read_card
from wsipipe.workspace.predictions import Basis, Score

if TYPE_CHECKING:
    from wsipipe.stages.ensemble import Ensemble, Maps


class Model:
    """Needs nothing but its folder. The weights are read on first use."""

    def __init__(self, folder: Path, gpu: bool = False, threads: int | None = None) -> None:
        self.folder, self.name, self._hardware = folder, folder.resolve().name, (gpu, threads)
        # The flag that picks this model in a later command, if one is needed
        self.option = ""
        self.card = read_card(folder)
        self.target = self.card.cohort.target
        self.kinship = Kinship(self.card.cohort)
        self._holding_out: dict[int, set[int]] = defaultdict(set)
        for index, fold in enumerate(self.card.plan.folds):
            for bag in fold.test:
                self._holding_out[self.card.cohort.bags[bag].group].add(index)

    def __repr__(self) -> str:
        return f"Model({str(self.folder)!r})"

    @property
    def classes(self) -> tuple[str, ...]:
        """Empty for regression and survival."""
        return self.target.classes

    def folds_for(self, patients_bag: Bag | None) -> tuple[list[int], Basis]:
        """The folds that score a slide, given its patient's bag in the training cohort, if there is one."""
        if patients_bag and (folds := self._holding_out.get(patients_bag.group)):
            return sorted(folds), "held out"
        return list(range(len(self.card.results))), "trained on" if patients_bag else "new"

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
        return self.ensemble.explain(features, self.folds_for(None)[0] if folds is None else list(folds))


def find_model(
    space: Workspace, config: Config, wanted: str | None, gpu: bool = False, threads: int | None = None
) -> Model:
    """`wanted` is a name in the workspace, or else a folder. Without it: the only model, or the configured one."""
    names, path = space.models(), Path(wanted or "").expanduser()
    if wanted and wanted not in names and (path.exists() or path.name != wanted):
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

"""A trained model: its folder, and its folds' combined answer."""

import shlex
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike

from wsipipe.errors import DamagedModelError, UsageError, WsipipeError
from wsipipe.names import as_text, name_as_text
from wsipipe.recipes import ImportedRecipe
from wsipipe.results import Evaluation, Maps, Score, Value, counted
from wsipipe.settings import AggregatorClass, Config, PathLike, TrainSettings
from wsipipe.steps.inference.covariates import KnownCovariates
from wsipipe.views.frames import (
    arms_frame,
    comparisons_frame,
    data_frame,
    hazards_frame,
    metrics_frame,
    parts_frame,
    subgroups_frame,
)
from wsipipe.views.summary import main_figure
from wsipipe.views.tables import held_out_rows, split_rows
from wsipipe.views.verdict import BASES
from wsipipe.workspace.files import read_json
from wsipipe.workspace.layout import Workspace
from wsipipe.workspace.models import CARD_FILE, METRICS_FILE, Metrics, ModelCard, read_card
from wsipipe.workspace.predictions import Prediction

if TYPE_CHECKING:
    import pandas

    from wsipipe.steps.inference.ensemble import Ensemble


class Model:
    """A cross-validated model. It needs nothing but its folder, and reads its weights on first use."""

    def __init__(
        self, folder: Path, gpu: bool = False, threads: int | None = None, aggregator: AggregatorClass | None = None
    ) -> None:
        self.folder, self.name = folder, name_as_text(folder.resolve().name)
        self._gpu, self._threads, self._aggregator = gpu, threads, aggregator
        # The flag that picks this model in a later command, if one is needed
        self.option = ""
        self.card = read_card(folder)
        self.target = self.card.cohort.target
        if aggregator and not self.card.recipe.aggregator:
            raise UsageError(f"{folder} holds a built-in network. Leave out aggregator=, or name another model.")

    def __repr__(self) -> str:
        predicts = f"{self.target.column} ({', '.join(self.classes) or self.target.task})"
        slides = counted(self.card.counts[-1].slides, "slide")
        try:
            figure = main_figure(self.evaluation)
        except DamagedModelError as error:
            figure = str(error)
        return (
            f"Model {self.name} in {self.folder}\n{self.card.network} for {predicts}, on {slides}\nHeld out: {figure}"
        )

    def __fspath__(self) -> str:
        return str(self.folder)

    @property
    def classes(self) -> tuple[str, ...]:
        """In the order of a score's probabilities. Empty for regression and survival."""
        return self.target.classes

    @cached_property
    def findings(self) -> Metrics:
        """metrics.json, as it is stored."""
        if stored := read_json(self.folder / METRICS_FILE, Metrics):
            return stored
        raise DamagedModelError(
            f"{self.folder / METRICS_FILE} is missing or damaged. Repeat the model's `wsipipe train`."
        )

    @cached_property
    def evaluation(self) -> Evaluation:
        """All that is known of the held-out predictions, curves included."""
        if self.findings.format_version > 1:
            return self.findings.evaluation
        from wsipipe.stats.evaluation import evaluate

        return evaluate(self.card.cohort, self.card.held_out)  # format 1 pooled its figures over the folds

    @property
    def predictions(self) -> "pandas.DataFrame":
        """predictions.csv: each slide's score from the fold that held it out."""
        self.require_cohort()
        return data_frame(held_out_rows(self.card.cohort, self.card.held_out, self.card.alone))

    @property
    def splits(self) -> "pandas.DataFrame":
        """splits.csv: each slide's part in every fold."""
        self.require_cohort()
        return data_frame(split_rows(self.card.cohort, self.card.plan))

    @property
    def metrics(self) -> "pandas.DataFrame":
        """The figures of metrics.json, indexed by "slide" or "patient" and then by metric."""
        return metrics_frame(self.evaluation)

    @property
    def comparisons(self) -> "pandas.DataFrame":
        """Paired differences to the earlier models of its workspace that had the same folds, indexed by their names."""
        return comparisons_frame(self.findings.comparisons)

    @property
    def parts(self) -> "pandas.DataFrame":
        """The main metric of the "network" and of the "linear" model on the same folds, with the network's lead."""
        return parts_frame(self.findings.parts)

    @property
    def arms(self) -> "pandas.DataFrame":
        """With covariates: the main metric from the "slide", the "covariates" and "both"."""
        return arms_frame(self.findings.covariates)

    @property
    def subgroups(self) -> "pandas.DataFrame":
        """Every metric in each subgroup, indexed by column and then by value."""
        return subgroups_frame(self.findings.subgroups)

    @property
    def hazard_ratios(self) -> "pandas.DataFrame":
        """For survival: those of the held-out risk and, with covariates, the adjusted ones."""
        return hazards_frame(self.findings.hazard_ratios)

    @cached_property
    def covariates(self) -> KnownCovariates:
        """Its `names` are those that the model needs beside a slide."""
        return KnownCovariates(self.card)

    def basis_text(self, prediction: Prediction) -> str:
        """Who scored a slide, and from what."""
        basis = BASES[prediction.basis]
        return f"{basis}, from the slide alone" if self.card.recipe.covariates and not prediction.covariates else basis

    def require_cohort(self) -> None:
        """Refuse an exported model, for work that needs its training slides."""
        if self.card.exported:
            raise WsipipeError(
                f"{self.folder} is an exported model, which knows nothing of its slides and their predictions. "
                "Name the model that it was exported from."
            )

    def require_aggregator(self) -> None:
        """Refuse at once to score with a user's own network whose class was not given."""
        if (name := self.card.recipe.aggregator) and not self._aggregator:
            raise WsipipeError(
                f"{self.folder} was trained with your own {name}, and a model folder holds no code. "
                f"Call this from Python, with aggregator={name}."
            )

    @cached_property
    def ensemble(self) -> "Ensemble":
        """The folds' networks."""
        from wsipipe.steps.inference.ensemble import Ensemble  # imports torch

        self.require_aggregator()
        return Ensemble(self.folder, self.card, self._gpu, self._threads, self._aggregator)

    def predict(
        self, features: ArrayLike, folds: Sequence[int] | None = None, covariates: Mapping[str, object] | None = None
    ) -> Score:
        """Score one bag of features [N, width], by all folds unless `folds` names some.

        Folds have the numbers of the `fold` column, and those of further repeats count on from there.
        A model with covariates needs their values. Given none at all, it scores the slide alone.
        """
        return self._numbered(
            self.ensemble.predict(self.as_bag(features), self._indices(folds), self._as_trained(covariates))
        )

    def explain(
        self, features: ArrayLike, folds: Sequence[int] | None = None, covariates: Mapping[str, object] | None = None
    ) -> tuple[Score, Maps]:
        """As `predict`, with each patch's attention [N] and evidence [N, classes or 1]."""
        score, maps = self.ensemble.explain(self.as_bag(features), self._indices(folds), self._as_trained(covariates))
        return self._numbered(score), maps

    def _as_trained(self, covariates: Mapping[str, object] | None) -> dict[str, Value] | None:
        if covariates is not None and not self.covariates.names:
            raise UsageError(f"{self.name} was trained without covariates. Leave them out.")
        return None if covariates is None else self.covariates.as_trained(covariates)

    def as_bag(self, features: ArrayLike) -> np.ndarray:
        """[patches, width]. A model of slide embeddings also takes one as [width]."""
        bag, recipe = np.asarray(features), self.card.recipe.features
        if bag.ndim == 1 and isinstance(recipe, ImportedRecipe) and recipe.is_slide_level:
            bag = bag[None]
        if bag.ndim != 2 or bag.shape[1] != self.card.width or not len(bag):
            raise WsipipeError(
                f"{self.folder} takes features of shape [patches, {self.card.width}], not {list(bag.shape)}. "
                "Use the encoder that it was trained with."
            )
        return bag

    @cached_property
    def _fold_numbers(self) -> list[int]:
        """What a user calls each fold of the plan."""
        own = [fold.fold for fold in self.card.plan.folds]
        return [fold.fold + fold.repeat * (max(own) - min(own) + 1) for fold in self.card.plan.folds]

    def _indices(self, folds: Sequence[int] | None) -> list[int]:
        numbers = self._fold_numbers
        chosen = numbers if folds is None else [int(fold) for fold in folds]
        if not chosen or not set(chosen) <= set(numbers):
            raise UsageError(f"folds is {chosen}, and {self.name} has the folds {numbers[0]} to {numbers[-1]}.")
        return [numbers.index(number) for number in chosen]

    def _numbered(self, score: Score) -> Score:
        return replace(score, folds=[self._fold_numbers[index] for index in score.folds])


def find_model(
    space: Workspace,
    config: Config,
    wanted: PathLike | None,
    *,
    gpu: bool = False,
    threads: int | None = None,
    aggregator: AggregatorClass | None = None,
) -> Model:
    """`wanted` is a name in the workspace, or else a folder. Without it: the only model, or the configured one."""
    names, path, spelt = space.models(), Path(wanted or "").expanduser(), as_text(wanted or "")
    is_folder = spelt and spelt not in names and (path.exists() or as_text(path.name) != spelt)
    if is_folder:
        folder = path.parent if path.name == CARD_FILE else path
    else:
        name = space.choose(names, spelt or _configured_name(config, names), flag="--model", made_by="wsipipe train")
        folder = space.model_folder(name)
    model = Model(folder, gpu, threads, aggregator)
    namesake = read_json(space.model_folder(model.name) / CARD_FILE, ModelCard) if is_folder else None
    if namesake and namesake.key != model.card.key:
        model.name += f"-{model.card.key[:8]}"  # so that its results do not replace the other's
    model.option = f"--model {shlex.quote(spelt)}" if spelt else ""
    return model


def _configured_name(config: Config, names: list[str]) -> str | None:
    trained = config.given(TrainSettings)
    name = str(trained.get("name") or trained.get("model"))
    return name if name in names else None

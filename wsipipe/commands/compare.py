"""`wsipipe compare`: several models on the patients that all of them tested."""

import itertools
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from wsipipe.errors import UsageError
from wsipipe.recipes import digest
from wsipipe.results import METRIC_TITLES, counted, format_p_value
from wsipipe.settings import Config, PathLike
from wsipipe.stats.comparison import Contender, holm
from wsipipe.stats.evaluation import evaluate
from wsipipe.steps.context import folder_name, open_workspace
from wsipipe.steps.inference.model import find_model
from wsipipe.steps.reports.common_ground import common_ground
from wsipipe.steps.reports.methods import inputs_text, intervals_sentence
from wsipipe.steps.reports.pages import write_document
from wsipipe.views.comparisons import ComparedModel, PairedTest, comparison_document, differences_table, models_table
from wsipipe.views.exhibits.digits import estimate_text
from wsipipe.views.frames import data_frame
from wsipipe.views.tables import Row
from wsipipe.views.verdict import SYNTHETIC_WARNING
from wsipipe.workspace.layout import Workspace
from wsipipe.workspace.models import ModelCard
from wsipipe.workspace.outcome import Outcome, some_of

if TYPE_CHECKING:
    import pandas

MAX_MODELS = 40
_PAIRS_SHOWN = 10
_LONGEST_NAME_BYTES = 120


@dataclass(repr=False)
class CompareOutcome(Outcome):
    """What `compare` made."""

    rows: list[Row] = field(default_factory=list)
    pairs: list[Row] = field(default_factory=list)

    @property
    def table(self) -> "pandas.DataFrame":
        """comparison.csv: a row for each model."""
        return data_frame(self.rows)

    @property
    def differences(self) -> "pandas.DataFrame":
        """differences.csv: a row for each pair."""
        return data_frame(self.pairs)


def compare(
    models: PathLike | Iterable[PathLike],
    *more_models: PathLike,
    name: str | None = None,
    workspace: PathLike | None = None,
    config: PathLike | None = None,
) -> CompareOutcome:
    """Compare the held-out predictions of models, given by name or folder. `name` names the result."""
    space, loaded = open_workspace(workspace, config)
    cards = _cards(space, loaded, [*([models] if isinstance(models, str | os.PathLike) else models), *more_models])
    folder = space.comparison_folder(folder_name(name or _default_name(list(cards))))
    cohort, held_out, warnings = common_ground(cards)
    contenders = [Contender(model, cohort, own) for model, own in held_out.items()]
    tests = _paired_tests(contenders)
    if unpaired := [f"{test.name} and {test.comparison.other}" for test in tests if not test.has_same_folds]:
        warnings.append(
            f"The folds differ between {some_of(unpaired)}, so part of a difference may come from the folds and not "
            "from the models. To rule that out, train one with --splits and the other's splits.csv."
        )
    warnings += [SYNTHETIC_WARNING] * cohort.is_synthetic
    compared = [
        ComparedModel(model, card.network, inputs_text(card), card.plan.description, evaluate(cohort, held_out[model]))
        for model, card in cards.items()
    ]
    size = cohort.counts[-1]
    subtitle = (
        f"on the {counted(size.slides, 'slide')} of {counted(size.patients, 'patient')} that every model held out"
    )
    methods = (
        f"Figures are by {'patient' if cohort.pooled else 'slide'}. "
        f"{intervals_sentence(any(len(own) > 1 for own in held_out.values()))} All models met the same resamples. "
        "Differences were taken within each fold or, where the folds differ, between the means, and tested two-sided."
    )
    space.create()
    page = write_document(folder, comparison_document(folder.name, subtitle, compared, tests, warnings, methods))

    lines = [f"Compared {subtitle}"]
    lines += [f"{one.name}: {METRIC_TITLES[one.metric]} {estimate_text(one.estimate)}" for one in contenders]
    lines += [
        f"{test.name} less {test.comparison.other}: {estimate_text(test.comparison.difference)}, "
        f"{'corrected ' * (len(tests) > 1)}{format_p_value(test.p_holm)}"
        for test in (tests if len(tests) <= _PAIRS_SHOWN else ())
    ]
    lines += [*warnings, f"Comparison: {page}"]
    return CompareOutcome(
        folder, lines, rows=models_table(compared).plain_rows, pairs=differences_table(tests).plain_rows
    )


def _cards(space: Workspace, config: Config, wanted: list[PathLike]) -> Mapping[str, ModelCard]:
    if not 2 <= len(wanted) <= MAX_MODELS:
        raise UsageError(f"Name from 2 to {MAX_MODELS} models. {space.root} has: {some_of(space.models()) or 'none'}.")
    models = [find_model(space, config, one) for one in wanted]
    if len({model.folder.resolve() for model in models}) < len(models):
        raise UsageError("One model is named twice. Leave one out.")
    for model in models:
        model.require_cohort()
    names = [model.name for model in models]
    return {
        f"{model.name} ({number})" if names.count(model.name) > 1 else model.name: model.card
        for number, model in enumerate(models, 1)
    }


def _default_name(names: list[str]) -> str:
    joined = "-vs-".join(names)
    return joined if len(joined.encode()) <= _LONGEST_NAME_BYTES else f"{len(names)}-models-{digest(names)[:8]}"


def _paired_tests(contenders: list[Contender]) -> list[PairedTest]:
    pairs = list(itertools.combinations(contenders, 2))
    comparisons = [one.minus(other) for one, other in pairs]
    corrected = holm([comparison.p_value for comparison in comparisons])
    return [
        PairedTest(one.name, comparison, p_holm, one.has_folds_of(other))
        for (one, other), comparison, p_holm in zip(pairs, comparisons, corrected, strict=True)
    ]

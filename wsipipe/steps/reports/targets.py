"""The one table of a `train` with several targets."""

from collections.abc import Mapping
from pathlib import Path

from wsipipe.results import MAIN_METRIC, METRIC_TITLES
from wsipipe.stats.comparison import Contender, holm
from wsipipe.steps.reports.methods import intervals_sentence
from wsipipe.steps.reports.pages import write_document
from wsipipe.views.comparisons import targets_document
from wsipipe.views.exhibits.table import Entry, Table
from wsipipe.views.text_table import text_table
from wsipipe.views.verdict import SYNTHETIC_WARNING
from wsipipe.workspace.models import Metrics, ModelCard


def write_targets(folder: Path, models: Mapping[str, tuple[ModelCard, Metrics]], failed: Mapping[str, str]) -> Table:
    """`models` are by name, and `failed` gives the reason for each target that has none."""
    cards = [card for card, _ in models.values()]
    metric = MAIN_METRIC[cards[0].cohort.target.task]
    tested = "spearman" if metric == "r2" else metric  # R² has no fixed value by chance
    p_values = [Contender("", card.cohort, card.held_out, tested).p_against_chance() for card in cards]
    rows = []
    for (name, (card, metrics)), p_value, corrected in zip(models.items(), p_values, holm(p_values), strict=True):
        rows.append(_row(card, metrics, [metric, tested]) | {"p_value": p_value, "p_holm": corrected, "model": name})
    note = (
        f"p is from a two-sided test of {METRIC_TITLES[tested]} against chance. It is corrected by Holm's method for "
        f"the {len(p_values) - p_values.count(None):,} targets that were tested. The intervals are not corrected."
    )
    titles = {"linear": f"{METRIC_TITLES[metric]} of a linear model"}
    table = Table("targets", "Held out, with 95% intervals", rows, note, titles)
    warnings = [f"{target} has no model: {reason}" for target, reason in failed.items()]
    warnings += [SYNTHETIC_WARNING] * cards[0].is_synthetic
    methods = f"Each model's own report has its methods. {intervals_sentence(len(cards[0].results) > 1)}"
    write_document(folder, targets_document(folder.name, table, metric, warnings, methods))
    return table


def _row(card: ModelCard, metrics: Metrics, shown: list[str]) -> dict[str, Entry]:
    target, counts = card.cohort.target, card.counts
    row: dict[str, Entry] = {"target": target.column, "patients": counts[-1].patients}
    if target.is_binary:
        row |= {"positive_class": target.classes[1], "positive_patients": counts[1].patients}
    estimates = metrics.evaluation.by_bag.metrics
    row |= {metric: estimates[metric] for metric in shown}
    return row | {part.name: part.estimate for part in metrics.parts if part.name == "linear"}


def target_lines(table: Table) -> list[str]:
    """The table, for a terminal."""
    header, *rows = next(table.panels())
    texts = ([f"{cell.text} ({cell.small})" if cell.small else cell.text for cell in row] for row in rows)
    return text_table([cell.text for cell in header], texts)

"""Results as pandas tables. pandas is imported on first use, since it is slow to import and no command needs it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec.structs import asdict

from wsipipe.findings import CovariateFindings, HazardRatio, Subgroup
from wsipipe.results import Comparison, Evaluation, ModelPart
from wsipipe.views.exhibits.table import Entry, Table
from wsipipe.views.tables import Row, column_names, spell

if TYPE_CHECKING:
    import pandas


def data_frame(rows: Sequence[Row]) -> "pandas.DataFrame":
    """The table that `csv_text` writes. Text stays as it was given, so that the id 007 and the class None survive."""
    import pandas

    columns = {}
    for name in column_names(rows):
        cells = [row.get(name) for row in rows]
        is_text = any(isinstance(cell, str) for cell in cells)
        columns[name] = cells if is_text else pandas.to_numeric([spell(cell) for cell in cells])
    return pandas.DataFrame(columns)


def metrics_frame(evaluation: Evaluation) -> "pandas.DataFrame":
    """A row for each metric, by slide and by patient. An undefined figure is NaN."""
    import pandas

    rows = [
        {"by": unit, "metric": metric, **asdict(estimate), "count": metric_set.count}
        for unit, metric_set in evaluation.by_unit.items()
        for metric, estimate in metric_set.metrics.items()
    ]
    table = pandas.DataFrame(rows).set_index(["by", "metric"])
    return table.astype(dict.fromkeys(("value", "low", "high", "sd"), float))


def comparisons_frame(comparisons: Sequence[Comparison]) -> "pandas.DataFrame":
    """A row for each other model. `low` and `high` bound the difference."""
    import pandas

    figures = ["value", "other_value", "difference", "low", "high", "p_value"]
    rows = []
    for paired in comparisons:
        difference = (paired.difference.value, paired.difference.low, paired.difference.high)
        rows.append((paired.other, paired.metric, paired.value, paired.other_value, *difference, paired.p_value))
    table = pandas.DataFrame(rows, columns=["other", "metric", *figures]).set_index("other")
    return table.astype(dict.fromkeys(figures, float))


def parts_frame(parts: Sequence[ModelPart]) -> "pandas.DataFrame":
    """A row for each part. `lead` is the whole model's figure less the part's."""
    import pandas

    figures = ["weight", "value", "low", "high", "lead", "p_value"]
    rows = []
    for part in parts:
        own, lead = part.estimate, part.difference.value if part.difference else None
        rows.append((part.name, part.metric, part.weight, own.value, own.low, own.high, lead, part.p_value))
    table = pandas.DataFrame(rows, columns=["part", "metric", *figures]).set_index("part")
    return table.astype(dict.fromkeys(figures, float))


def arms_frame(findings: CovariateFindings | None) -> "pandas.DataFrame":
    """A row for "slide", "covariates" and "both". It is empty without covariates."""
    import pandas

    leads = {
        one.other: (one.difference.value, one.p_value) for one in (findings.differences["both"] if findings else ())
    }
    rows = {
        arm: (own.value, own.low, own.high, *leads.get(arm, (None, None)))
        for arm, own in (findings.estimates if findings else {}).items()
    }
    columns = ["value", "low", "high", "lead_of_both", "p_value"]
    return pandas.DataFrame.from_dict(rows, "index", float, columns).rename_axis("arm")


def subgroups_frame(subgroups: Sequence[Subgroup]) -> "pandas.DataFrame":
    """A row for each subgroup, with `<metric>`, `<metric>_low` and `<metric>_high`."""
    import pandas

    rows: list[dict[str, Entry]] = [{"patients": one.patients, **one.result.metrics} for one in subgroups]
    index = pandas.MultiIndex.from_tuples([(one.column, one.value) for one in subgroups], names=["column", "value"])
    return pandas.DataFrame(Table("", "", rows).plain_rows, index, dtype=float)


def hazards_frame(hazards: Sequence[HazardRatio]) -> "pandas.DataFrame":
    """A row for each term of a Cox model."""
    import pandas

    rows = [
        (
            one.source,
            one.contrast,
            one.is_adjusted,
            one.ratio.value,
            one.ratio.low,
            one.ratio.high,
            one.p_value,
            one.patients,
            one.events,
        )
        for one in hazards
    ]
    columns = ["source", "contrast", "is_adjusted", "value", "low", "high", "p_value", "patients", "events"]
    return pandas.DataFrame(rows, columns=columns).astype(dict.fromkeys(columns[3:7], float))

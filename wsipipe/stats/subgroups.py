"""A model's held-out figures within each group of its cohort."""

from collections.abc import Sequence

import numpy as np

from wsipipe.findings import Subgroup
from wsipipe.results import Cohort, HeldOut, natural_order
from wsipipe.stats.evaluation import metric_set
from wsipipe.stats.scored_rows import ScoredRows, by_repeat


def evaluate_subgroups(cohort: Cohort, held_out: Sequence[HeldOut]) -> list[Subgroup]:
    """Each is evaluated as a whole cohort would be: within the folds, and with their thresholds."""
    repeats, subgroups = by_repeat(cohort, held_out) if cohort.subgroups else [], []
    for column, by_bag in cohort.subgroups.items():
        values = np.array([by_bag[cohort.bags[bag].name] for bag in repeats[0].bag])
        for value in sorted(set(values.tolist()), key=_display_order):
            members = [rows[values == value] for rows in repeats]
            counts = _patient_count(cohort, members[0].bag), _positive_patients(cohort, members[0])
            subgroups.append(Subgroup(column, value, *counts, metric_set(cohort.target.task, members)))
    return subgroups


def _display_order(value: str) -> tuple[bool, bool, str]:
    """Blanks come last, and the upper half of a measurement after the lower."""
    return value.startswith("("), value.startswith("above "), natural_order(value.casefold())


def _patient_count(cohort: Cohort, bags: np.ndarray) -> int:
    return len({cohort.bags[bag].case_id for bag in bags})


def _positive_patients(cohort: Cohort, rows: ScoredRows) -> int | None:
    if cohort.target.task == "survival":
        return _patient_count(cohort, rows.bag[rows.event])
    return _patient_count(cohort, rows.bag[rows.value == 1]) if len(cohort.target.classes) == 2 else None

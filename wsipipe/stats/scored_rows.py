"""Lines held-out predictions up with their labels, as arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import numpy as np

from wsipipe.errors import WsipipeError
from wsipipe.results import Cohort, HeldOut


@dataclass(frozen=True)
class ScoredRows:
    """One row for each bag or patient."""

    bag: np.ndarray  # index into Cohort.bags
    group: np.ndarray
    fold: np.ndarray
    value: np.ndarray
    event: np.ndarray
    scores: np.ndarray  # [rows, classes], or [rows, 1]
    class_shares: np.ndarray  # like scores
    risk_cutoff: np.ndarray

    def __len__(self) -> int:
        return len(self.bag)

    def __getitem__(self, rows: np.ndarray) -> "ScoredRows":
        return ScoredRows(*(getattr(self, field.name)[rows] for field in fields(self)))

    @property
    def is_high_risk(self) -> np.ndarray:
        """Whether each row's risk is above its fold's cut-off."""
        return self.scores[:, 0] > self.risk_cutoff

    def once_each(self) -> "ScoredRows":
        """Each bag's first row. Given folds may test a bag several times, and counts must not."""
        return self[np.sort(np.unique(self.bag, return_index=True)[1])]

    def fold_members(self) -> list[np.ndarray]:
        """The rows of each fold."""
        return [np.flatnonzero(self.fold == fold) for fold in np.unique(self.fold)]


def by_repeat(cohort: Cohort, held_out: Sequence[HeldOut]) -> list[ScoredRows]:
    """Each repeat's rows, in the cohort's order, so that rows match between repeats."""
    index = {bag.name: at for at, bag in enumerate(cohort.bags)}
    repeats = []
    for repeat in sorted({part.repeat for part in held_out}):
        parts = [part for part in held_out if part.repeat == repeat]
        indices = np.array([index[name] for part in parts for name in part.bag_names])
        bags = [cohort.bags[at] for at in indices]
        sizes = [len(part.bag_names) for part in parts]
        rows = ScoredRows(
            bag=indices,
            group=np.array([bag.group for bag in bags]),
            fold=np.repeat([part.fold for part in parts], sizes),
            value=np.array([bag.value for bag in bags]),
            event=np.array([bag.event for bag in bags]),
            scores=np.array([scores for part in parts for scores in part.scores], dtype=float),
            class_shares=np.repeat([part.class_shares or (1.0,) for part in parts], sizes, axis=0),
            risk_cutoff=np.repeat([part.risk_cutoff or 0.0 for part in parts], sizes),
        )
        if len(broken := indices[~np.isfinite(rows.scores).all(1)]):
            raise WsipipeError(
                f"The model gave no finite score for {cohort.bags[broken[0]].name}. "
                "Check that slide's features, or train with a lower learning rate."
            )
        repeats.append(rows[np.argsort(indices, kind="stable")])
    return repeats


def by_patient(cohort: Cohort, rows: ScoredRows) -> tuple[ScoredRows, int]:
    """Mean scores of the patients whose slides agree in label, and the number of patients whose slides do not."""
    cases = [cohort.bags[index].case_id for index in rows.bag]
    in_fold = np.unique(cases, return_inverse=True)[1] * (rows.fold.max() + 1) + rows.fold
    _, first, patient = np.unique(in_fold, return_index=True, return_inverse=True)
    differs = (rows.value != rows.value[first][patient]) | (rows.event != rows.event[first][patient])
    agrees = np.bincount(patient, differs) == 0
    means = np.stack([np.bincount(patient, column) for column in rows.scores.T], 1) / np.bincount(patient)[:, None]
    return replace(rows[first], scores=means)[agrees], len({cases[row] for row in first[~agrees]})

"""The kinds of bag that every side of a split should hold in proportion, and validation sets that do."""

from dataclasses import dataclass

import numpy as np

from wsipipe.cohort.groups import link
from wsipipe.cohort.targets import in_usual_order
from wsipipe.errors import WsipipeError
from wsipipe.results import Cohort, counted
from wsipipe.stats.partition import partition

VALIDATION_SHARE = 0.15
ATTEMPTS = 20


@dataclass(frozen=True)
class Strata:
    """A number for each bag, by its class, its range of values, or its event and time."""

    of_bag: np.ndarray
    needed: dict[str, np.ndarray]  # a description and a mask for each kind of bag that every set must hold

    def lacking(self, bags: np.ndarray) -> str | None:
        """The first needed kind that these bags lack."""
        return next((name for name, mask in self.needed.items() if not mask[bags].any()), None)

    def scarcest(self, groups: np.ndarray) -> tuple[int, str]:
        """The needed kind that the fewest groups hold, after their number."""
        return min((len(np.unique(groups[mask])), name) for name, mask in self.needed.items())


def site_groups(cohort: Cohort) -> np.ndarray:
    """A number for each bag. Sites that share a patient count as one."""
    return np.array(link([[bag.group, bag.site] if bag.site else [bag.group] for bag in cohort.bags]))


def stratify(cohort: Cohort) -> Strata:
    """Raises WsipipeError if there is nothing to learn."""
    target = cohort.target
    values = np.array([bag.value for bag in cohort.bags])
    if target.task == "survival":
        events = np.array([bag.event for bag in cohort.bags])
        return Strata(events * (1 + (values > np.median(values))), {"with an event": events})
    if values.min() == values.max():
        raise WsipipeError(
            f"{cohort.sheet}: all {counted(len(values), 'usable example')} have the same {target.column}, so there is "
            "nothing to learn. Check --target, and that the other slides have features."
        )
    if target.task == "regression":
        bins = np.clip(len({bag.group for bag in cohort.bags}) // 10, 1, 4)  # quartiles, or fewer in a small cohort
        ranges = np.searchsorted(np.quantile(values, np.arange(1, bins) / bins), values)
        return Strata(ranges, {"with a value": np.ones(len(values), dtype=bool)})
    # The folds must not depend on which class is called positive.
    names = in_usual_order(target.classes) if target.is_binary else target.classes
    ranks = np.array([names.index(name) for name in target.classes])[values.astype(int)]
    return Strata(ranks, {f"of class {name!r}": ranks == rank for rank, name in enumerate(names)})


def hold_out_validation(
    bags: np.ndarray, strata: Strata, groupings: list[np.ndarray], rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray] | None:
    """Whole sites where they make a set of about the right size and mix, else whole patients."""
    if strata.lacking(bags):
        return None
    for groups in groupings:
        for _ in range(ATTEMPTS):
            in_val = partition(groups[bags], strata.of_bag[bags], [1 - VALIDATION_SHARE, VALIDATION_SHARE], rng) == 1
            train, val = bags[~in_val], bags[in_val]
            if strata.lacking(train) or strata.lacking(val):
                continue
            shares = [mask[val].sum() / mask[bags].sum() / VALIDATION_SHARE for mask in strata.needed.values()]
            if groups is groupings[-1] or all(0.6 <= share <= 1.6 for share in shares):
                return train, val
    return None

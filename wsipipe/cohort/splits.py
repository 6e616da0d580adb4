"""Plans which bags each fold trains on, stops early on and is tested on."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from msgspec.structs import replace

from wsipipe.cohort.groups import link
from wsipipe.errors import UsageError, WsipipeError
from wsipipe.results import Cohort, Fold, Plan, counted
from wsipipe.stats.partition import partition

VALIDATION_SHARE = 0.15
_ATTEMPTS = 20
_SIDES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


@dataclass(frozen=True)
class _Strata:
    of_bag: np.ndarray
    needed: dict[str, np.ndarray]  # a description and a mask for each kind of bag that every set must hold

    def lacking(self, bags: np.ndarray) -> str | None:
        return next((name for name, mask in self.needed.items() if not mask[bags].any()), None)

    def scarcest(self, groups: np.ndarray) -> tuple[int, str]:
        return min((len(np.unique(groups[mask])), name) for name, mask in self.needed.items())


def plan_folds(
    cohort: Cohort,
    folds: int = 5,
    repeats: int = 1,
    group_by: Literal["auto", "patient", "site"] = "auto",
    seed: int = 0,
) -> Plan:
    """Stratified cross-validation that keeps patients or sites whole, or the sheet's own split if it has one."""
    if repeats < 1:
        raise UsageError(f"--repeats is {repeats}. It must be 1 or more.")
    strata = _stratify(cohort)
    patients = np.array([bag.group for bag in cohort.bags])
    rngs = [np.random.default_rng([abs(seed), repeat]) for repeat in range(repeats)]
    if any(bag.split for bag in cohort.bags):
        if group_by == "site":
            _require_whole_sites(cohort)
            return _given_split(cohort, strata, [_sites(cohort), patients], rngs)
        return _given_split(cohort, strata, [patients], rngs)
    if folds < 2:
        raise UsageError(f"--folds is {folds}. Cross-validation needs 2 or more; for one split, add a split column.")
    if problem := _shortage(strata, patients, folds, "patient"):
        raise WsipipeError(f"{cohort.sheet}: {problem}")

    sites = _sites(cohort)
    obstacle = _site_obstacle(cohort, strata, sites, folds)
    if group_by == "site" and obstacle:
        raise WsipipeError(f"{cohort.sheet}: cannot group by site, because {obstacle}. Use --group-by patient.")
    by_site = group_by != "patient" and not obstacle
    groupings = [sites, patients] if by_site else [patients]
    planned = [
        fold
        for repeat, rng in enumerate(rngs)
        for fold in _cross_validate(cohort, strata, groupings, folds, repeat, rng)
    ]
    description = f"{folds}-fold cross-validation grouped by {'site' if by_site else 'patient'}"
    if repeats > 1:
        description += f", repeated {repeats} times"
    if group_by == "auto" and obstacle and any(bag.site for bag in cohort.bags):
        description += f" (not by site, because {obstacle})"
    return Plan(tuple(planned), "site" if by_site else "patient", description)


def without_validation(fold: Fold, cohort: Cohort) -> Fold:
    """For a model that needs no validation set: its bags train too, unless the sheet itself set them aside."""
    is_given = any(_SIDES.get((cohort.bags[bag].split or "").casefold()) == "val" for bag in fold.val)
    return fold if is_given else replace(fold, train=sorted(fold.train + fold.val), val=[])


def _sites(cohort: Cohort) -> np.ndarray:
    """A number for each bag. Sites that share a patient count as one."""
    return np.array(link([[bag.group, bag.site] if bag.site else [bag.group] for bag in cohort.bags]))


def _stratify(cohort: Cohort) -> _Strata:
    target = cohort.target
    values = np.array([bag.value for bag in cohort.bags])
    if target.task == "survival":
        events = np.array([bag.event for bag in cohort.bags])
        return _Strata(events * (1 + (values > np.median(values))), {"with an event": events})
    if values.min() == values.max():
        raise WsipipeError(
            f"{cohort.sheet}: all {counted(len(values), 'usable example')} have the same {target.column}, so there is "
            "nothing to learn. Check --target, and that the other slides have features."
        )
    if target.task == "regression":
        bins = np.clip(len({bag.group for bag in cohort.bags}) // 10, 1, 4)  # quartiles, or fewer in a small cohort
        ranges = np.searchsorted(np.quantile(values, np.arange(1, bins) / bins), values)
        return _Strata(ranges, {"with a value": np.ones(len(values), dtype=bool)})
    return _Strata(values, {f"of class {name!r}": values == index for index, name in enumerate(target.classes)})


def _shortage(strata: _Strata, groups: np.ndarray, folds: int, unit: str) -> str | None:
    count, kind = strata.scarcest(groups)
    if count >= folds and count - math.ceil(count / folds) >= 2:
        return None
    found = f"only {counted(count, unit)} {kind}"
    if count < 3:
        return f"{found}. Training, validation and testing need one each: add more, or clear those labels."
    return f"{found}, which does not suit {folds} folds. The largest usable count is --folds {count}."


def _site_obstacle(cohort: Cohort, strata: _Strata, sites: np.ndarray, folds: int) -> str | None:
    if unknown := sum(len(bag.slide_ids) for bag in cohort.bags if not bag.site):
        return f"the site is unknown for {counted(unknown, 'slide')}"
    count, kind = strata.scarcest(sites)
    if count < folds:
        hint = f", enough for --folds {count}" if count > 1 else ""
        return f"patients {kind} come from only {counted(count, 'separate site')}{hint}"
    return None


def _cross_validate(
    cohort: Cohort, strata: _Strata, groupings: list[np.ndarray], folds: int, repeat: int, rng: np.random.Generator
) -> list[Fold]:
    for _ in range(_ATTEMPTS):
        parts = partition(groupings[0], strata.of_bag, [1 / folds] * folds, rng)
        planned = []
        for fold in range(folds):
            test = np.flatnonzero(parts == fold)
            inner = _hold_out_validation(np.flatnonzero(parts != fold), strata, groupings, rng)
            if inner is None or not len(test):
                break
            planned.append(Fold(repeat, fold, inner[0].tolist(), inner[1].tolist(), test.tolist()))
        else:
            return planned
    raise WsipipeError(
        f"{cohort.sheet}: there are too few patients {strata.scarcest(groupings[-1])[1]} to give each of {folds} folds "
        "a training and a validation set. Add patients, change --folds, or use --group-by patient."
    )


def _hold_out_validation(
    bags: np.ndarray, strata: _Strata, groupings: list[np.ndarray], rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray] | None:
    """Whole sites where they make a set of about the right size and mix, else whole patients."""
    if strata.lacking(bags):
        return None
    for groups in groupings:
        for _ in range(_ATTEMPTS):
            in_val = partition(groups[bags], strata.of_bag[bags], [1 - VALIDATION_SHARE, VALIDATION_SHARE], rng) == 1
            train, val = bags[~in_val], bags[in_val]
            if strata.lacking(train) or strata.lacking(val):
                continue
            shares = [mask[val].sum() / mask[bags].sum() / VALIDATION_SHARE for mask in strata.needed.values()]
            if groups is groupings[-1] or all(0.6 <= share <= 1.6 for share in shares):
                return train, val
    return None


def _require_whole_sites(cohort: Cohort) -> None:
    is_tested: dict[str | None, bool] = {}
    for bag, side in zip(cohort.bags, _read_sides(cohort), strict=True):
        if not bag.site or is_tested.setdefault(bag.site, side == "test") != (side == "test"):
            problem = f"puts site {bag.site} on both sides" if bag.site else f"has no site for {bag.name}"
            raise WsipipeError(f"{cohort.sheet}: the split column {problem}. Change it, or leave out --group-by site.")


def _given_split(cohort: Cohort, strata: _Strata, groupings: list[np.ndarray], rngs: list[np.random.Generator]) -> Plan:
    sides = _read_sides(cohort)
    train, val, test = (np.flatnonzero(sides == side) for side in ("train", "val", "test"))
    if not len(test):
        raise WsipipeError(f"{cohort.sheet}: no usable slide has split 'test'. Mark some, or remove the column.")
    for side, bags in {"train": train, "val": val if len(val) else train}.items():
        if kind := strata.lacking(bags):
            raise WsipipeError(f"{cohort.sheet}: the {side} rows have no patient {kind}. Change the split column.")
    planned = []
    for repeat, rng in enumerate(rngs):
        inner = (train, val) if len(val) else _hold_out_validation(train, strata, groupings, rng)
        if inner is None:
            raise WsipipeError(
                f"{cohort.sheet}: the train rows have too few patients to set some aside for validation. "
                "Every class needs two. Add patients, or mark some rows 'val'."
            )
        planned.append(Fold(repeat, 0, inner[0].tolist(), inner[1].tolist(), test.tolist()))
    repeated = f", repeated {len(rngs)} times" if len(rngs) > 1 else ""
    return Plan(tuple(planned), "split", f"the train and test sets of the sheet's split column{repeated}")


def _read_sides(cohort: Cohort) -> np.ndarray:
    sides = []
    first_of_group: dict[int, int] = {}
    for index, bag in enumerate(cohort.bags):
        side = _SIDES.get((bag.split or "").casefold())
        if side is None:
            raise WsipipeError(
                f"{cohort.sheet}: the split of {bag.name} is {bag.split or 'blank'}. "
                "Write train, val or test, or remove the split column to cross-validate."
            )
        sides.append(side)
        first = first_of_group.setdefault(bag.group, index)
        if sides[first] != side:
            other = cohort.bags[first]
            tie = f"belong to patient {bag.case_id}" if bag.case_id == other.case_id else "share a patient or a scan"
            raise WsipipeError(
                f"{cohort.sheet}: {other.name} is in {sides[first]} and {bag.name} is in {side}, but both {tie}. "
                "Put them on one side."
            )
    return np.array(sides)

"""Plans which bags each fold trains on, stops early on and is tested on."""

import math
from typing import Literal

import numpy as np
from msgspec.structs import replace

from wsipipe.cohort.given_plan import folds_of_split_column, plan_given
from wsipipe.cohort.strata import ATTEMPTS, Strata, hold_out_validation, site_groups, stratify
from wsipipe.errors import UsageError, WsipipeError
from wsipipe.results import INNER_FOLDS, Cohort, Fold, LabelledBag, Plan, counted
from wsipipe.stats.partition import partition


def plan_folds(
    cohort: Cohort,
    folds: int = 5,
    repeats: int = 1,
    group_by: Literal["auto", "patient", "site"] = "auto",
    seed: int = 0,
    earlier: tuple[Cohort, Plan] | None = None,
) -> Plan:
    """Stratified cross-validation that keeps patients or sites whole, or the sheet's own split if it has one.

    Patients of an `earlier` plan with these settings stay in their folds.
    """
    if repeats < 1:
        raise UsageError(f"--repeats is {repeats}. It must be 1 or more.")
    strata = stratify(cohort)
    patients = np.array([bag.group for bag in cohort.bags])
    rngs = [np.random.default_rng([abs(seed), repeat]) for repeat in range(repeats)]
    if any(bag.split for bag in cohort.bags):
        return plan_given(cohort, folds_of_split_column(cohort), repeats, group_by, seed)
    if folds < 2:
        raise UsageError(f"--folds is {folds}. Cross-validation needs 2 or more; for one split, add a split column.")
    if problem := _shortage(strata, patients, folds, "patient"):
        are_merged = len(set(patients)) < len({bag.case_id for bag in cohort.bags})
        remark = " Slides of one scan count as one patient, unless they share no patch and each has a case_id."
        raise WsipipeError(f"{cohort.sheet}: {problem}{remark if are_merged else ''}")

    sites = site_groups(cohort)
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
    plan = Plan(tuple(planned), "site" if by_site else "patient", description)
    if earlier and earlier[1].grouped_by == plan.grouped_by:
        return _with_known_patients_in_place(plan, cohort, earlier, strata, groupings, seed)
    return plan


def without_validation(fold: Fold, plan: Plan) -> Fold:
    """For a model that needs no validation set: its bags train too, unless the user set them aside."""
    return fold if fold.fold in plan.given_validation else replace(fold, train=sorted(fold.train + fold.val), val=[])


def inner_test_sets(cohort: Cohort, fold: Fold, by_site: bool) -> list[np.ndarray]:
    """Masks over `fold.train` for a cross-validation within it, which keeps sites whole if it should and can.

    There are none if it has too few patients.
    """
    cohort = replace(cohort, bags=tuple(cohort.bags[bag] for bag in fold.train))
    strata, rng = stratify(cohort), np.random.default_rng([fold.repeat, fold.fold])
    patients = np.array([bag.group for bag in cohort.bags])
    for groups in [site_groups(cohort), patients] if by_site else [patients]:
        for _ in range(ATTEMPTS):
            parts = partition(groups, strata.of_bag, [1 / INNER_FOLDS] * INNER_FOLDS, rng)
            masks = [parts == part for part in np.unique(parts)]
            if not any(strata.lacking(~mask) for mask in masks):
                return masks
    return []


def _earlier_folds(cohort: Cohort, earlier: tuple[Cohort, Plan], repeat: int, by_site: bool) -> np.ndarray:
    """For each bag, the fold that tested its slide, its scan, its patient or its site; or else -1."""

    def keys(bag: LabelledBag) -> list[tuple[str, str | None]]:
        own = [*(("slide", name) for name in bag.slide_ids), *(("scan", scan) for scan in bag.fingerprints if scan)]
        return [*own, ("patient", bag.case_id), *[("site", bag.site)] * by_site]

    old_cohort, old_plan = earlier
    tested = (
        (fold.fold, old_cohort.bags[bag]) for fold in old_plan.folds if fold.repeat == repeat for bag in fold.test
    )
    known = {key: fold for fold, bag in tested for key in keys(bag)}
    return np.array([next((known[key] for key in keys(bag) if key in known), -1) for bag in cohort.bags])


def _with_known_patients_in_place(
    fresh: Plan, cohort: Cohort, earlier: tuple[Cohort, Plan], strata: Strata, groupings: list[np.ndarray], seed: int
) -> Plan:
    """New patients go where they are most needed. If that leaves a fold unusable, the `fresh` plan stands."""
    fold_count, planned = fresh.folds[-1].fold + 1, []
    for repeat in range(fresh.folds[-1].repeat + 1):
        placed = _earlier_folds(cohort, earlier, repeat, by_site=fresh.grouped_by == "site")
        rng = np.random.default_rng([abs(seed), repeat])
        parts = partition(groupings[0], strata.of_bag, [1 / fold_count] * fold_count, rng, placed)
        # Seeded anew, so that the next run, in which every patient is known, gives the very same plan
        folds = _folds_of(parts, fold_count, strata, groupings, repeat, np.random.default_rng([abs(seed), repeat, 1]))
        if folds is None or (placed < 0).all():
            return fresh
        planned += folds
    if [fold.test for fold in planned] == [fold.test for fold in fresh.folds]:
        return fresh
    description = f"{fresh.description}, in which patients kept the folds of an earlier run"
    return replace(fresh, folds=tuple(planned), description=description)


def _folds_of(
    parts: np.ndarray, count: int, strata: Strata, groupings: list[np.ndarray], repeat: int, rng: np.random.Generator
) -> list[Fold] | None:
    """Each tests one of the `parts`. None if one would lack a test, a training or a validation set."""
    planned = []
    for fold in range(count):
        test = np.flatnonzero(parts == fold)
        inner = hold_out_validation(np.flatnonzero(parts != fold), strata, groupings, rng)
        if inner is None or not len(test):
            return None
        planned.append(Fold(repeat, fold, inner[0].tolist(), inner[1].tolist(), test.tolist()))
    return planned


def _shortage(strata: Strata, groups: np.ndarray, folds: int, unit: str) -> str | None:
    count, kind = strata.scarcest(groups)
    if count >= folds and count - math.ceil(count / folds) >= 2:
        return None
    found = f"only {counted(count, unit)} {kind}"
    if count < 3:
        return f"{found}. Training, validation and testing need one each: add more, or clear those labels."
    return f"{found}, which does not suit {folds} folds. The largest usable count is --folds {count}."


def _site_obstacle(cohort: Cohort, strata: Strata, sites: np.ndarray, folds: int) -> str | None:
    if unknown := sum(len(bag.slide_ids) for bag in cohort.bags if not bag.site):
        return f"the site is unknown for {counted(unknown, 'slide')}"
    count, kind = strata.scarcest(sites)
    if count < folds:
        hint = f", enough for --folds {count}" if count > 1 else ""
        return f"patients {kind} come from only {counted(count, 'separate site')}{hint}"
    return None


def _cross_validate(
    cohort: Cohort, strata: Strata, groupings: list[np.ndarray], folds: int, repeat: int, rng: np.random.Generator
) -> list[Fold]:
    for _ in range(ATTEMPTS):
        parts = partition(groupings[0], strata.of_bag, [1 / folds] * folds, rng)
        if planned := _folds_of(parts, folds, strata, groupings, repeat, rng):
            return planned
    raise WsipipeError(
        f"{cohort.sheet}: there are too few patients {strata.scarcest(groupings[-1])[1]} to give each of {folds} folds "
        "a training and a validation set. Add patients, change --folds, or use --group-by patient."
    )

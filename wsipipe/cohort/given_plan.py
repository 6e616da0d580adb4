"""Checks folds that the user gave, and makes a plan of them."""

from pathlib import Path

import numpy as np
from msgspec.structs import replace

from wsipipe.cohort.fold_sheets import SIDES, GivenFolds, Position
from wsipipe.cohort.ids import id_key
from wsipipe.cohort.strata import Strata, hold_out_validation, site_groups, stratify
from wsipipe.errors import WsipipeError
from wsipipe.names import name_as_text
from wsipipe.results import Cohort, Exclusion, Fold, Grouping, Plan

IN_NO_FOLD = "in none of the given folds"


def folds_of_split_column(cohort: Cohort) -> GivenFolds:
    """The one fold that the label sheet's `split` column makes."""
    sides: dict[str, str] = {}
    for bag in cohort.bags:
        if (side := SIDES.get((bag.split or "").casefold())) is None:
            raise WsipipeError(
                f"{cohort.sheet}: the split of {bag.name} is {bag.split or 'blank'}. "
                "Write train, val or test, or remove the split column to cross-validate."
            )
        sides |= dict.fromkeys(bag.slide_ids, side)
    return GivenFolds(cohort.sheet, {Position(0, 0): sides})


def within_folds(cohort: Cohort, given: GivenFolds) -> Cohort:
    """The cohort without the bags that no fold uses. Their patients stay known, so that a prediction cannot leak."""
    used = set().union(*given.sides.values())
    kept, left = (
        [bag for bag in cohort.bags if used.isdisjoint(bag.slide_ids) == is_left] for is_left in (False, True)
    )
    if not kept:
        raise WsipipeError(
            f"{given.source} gives a fold to none of the labelled slides, such as {cohort.slide_ids[0]}. "
            "Check that its ids are those of the label sheet."
        )
    numbers = {group: number for number, group in enumerate(dict.fromkeys(bag.group for bag in kept))}
    patients = {id_key(slide_id): bag.case_id for bag in left if not bag.case_is_assumed for slide_id in bag.slide_ids}
    return replace(
        cohort,
        bags=tuple(replace(bag, group=numbers[bag.group]) for bag in kept),
        exclusions=(*cohort.exclusions, *(Exclusion(bag.name, IN_NO_FOLD) for bag in left)),
        spare_rows=None if cohort.spare_rows is None else cohort.spare_rows | patients,
    )


def _sides_of_bags(cohort: Cohort, sides: dict[str, str], where: str) -> np.ndarray:
    """Blank for a bag that the fold does not use. A patient or a scan on two sides is an error."""
    first_of_group: dict[int, tuple[str, str]] = {}
    for bag in cohort.bags:
        for slide_id in filter(sides.__contains__, bag.slide_ids):
            other, its_patient = first_of_group.setdefault(bag.group, (slide_id, bag.case_id))
            if sides[other] != sides[slide_id]:
                tie = f"belong to patient {bag.case_id}" if bag.case_id == its_patient else "share a patient or a scan"
                raise WsipipeError(
                    f"{where}: {other} is in {sides[other]} and {slide_id} is in {sides[slide_id]}, but both {tie}. "
                    "Put them on one side."
                )
    return np.array([next(filter(None, map(sides.get, bag.slide_ids)), "") for bag in cohort.bags])


def _shared_site(cohort: Cohort, sides: np.ndarray) -> str | None:
    """What keeps this fold from testing only on sites that it never saw."""
    is_tested: dict[str, bool] = {}
    for bag, side in zip(cohort.bags, sides, strict=True):
        if side and not bag.site:
            return f"has no site for {bag.name}"
        if side and is_tested.setdefault(str(bag.site), side == "test") != (side == "test"):
            return f"puts site {bag.site} on both sides"
    return None


def _division(
    sides: np.ndarray, strata: Strata, groupings: list[np.ndarray], rng: np.random.Generator, where: str
) -> list[list[int]]:
    train, val, test = (np.flatnonzero(sides == side) for side in ("train", "val", "test"))
    if not len(test):
        raise WsipipeError(f"{where}: no usable slide has split 'test'. Mark those that the figures should come from.")
    for side, bags in {"train": train, "val": val if len(val) else train}.items():
        if kind := strata.lacking(bags):
            raise WsipipeError(
                f"{where}: the {side} rows have no patient {kind}. Change the folds or the split column."
            )
    if (inner := (train, val) if len(val) else hold_out_validation(train, strata, groupings, rng)) is None:
        raise WsipipeError(
            f"{where}: the train rows have too few patients to set some aside for validation. "
            "Every class needs two. Add patients, or mark some rows 'val'."
        )
    return [bags.tolist() for bags in (*inner, test)]


def plan_given(cohort: Cohort, given: GivenFolds, repeats: int, group_by: str, seed: int) -> Plan:
    """Folds keep the user's numbers. Each of `repeats` trains them all again, with other random numbers."""
    strata, patients = stratify(cohort), np.array([bag.group for bag in cohort.bags])
    fold_count = len({position.fold for position in given.sides})
    own_repeats = sorted({position.repeat for position in given.sides})
    where = {at: given.source + (f", fold {at.fold}" if fold_count > 1 else "") for at in sorted(given.sides)}
    sides = {at: _sides_of_bags(cohort, given.sides[at], place) for at, place in where.items()}
    shared = next((f"{where[at]} {found}" for at in where if (found := _shared_site(cohort, sides[at]))), None)
    if group_by == "site" and shared:
        raise WsipipeError(f"The split of {shared}. Change it, or leave out --group-by site.")
    groupings = [site_groups(cohort), patients] if group_by == "site" else [patients]

    folds = []
    for repeat, own in enumerate(own_repeats * repeats):
        rng = np.random.default_rng([abs(seed), repeat])
        for at in (at for at in where if at.repeat == own):
            folds.append(Fold(repeat, at.fold, *_division(sides[at], strata, groupings, rng, where[at])))
    tested = [
        sorted(bag for fold in folds if fold.repeat == repeat for bag in fold.test)
        for repeat in range(len(own_repeats))
    ]
    if any(bags != tested[0] for bags in tested):
        raise WsipipeError(f"{given.source}: its repeats test different slides. Number them as folds instead.")

    validated = tuple(at.fold for at in where if "val" in sides[at])
    grouped_by: Grouping = "split" if fold_count == 1 else "patient" if shared else "site"
    description = _description(cohort, given, folds, has_overlap=len(set(tested[0])) < len(tested[0]))
    return Plan(tuple(folds), grouped_by, description, is_given=True, given_validation=validated)


def _description(cohort: Cohort, given: GivenFolds, folds: list[Fold], *, has_overlap: bool) -> str:
    name, fold_count = name_as_text(Path(given.source).name), len({fold.fold for fold in folds})
    repeated = f", repeated {folds[-1].repeat + 1} times" if folds[-1].repeat else ""
    if fold_count > 1:
        return f"the {fold_count} folds given in {name}{', whose test sets overlap' if has_overlap else ''}{repeated}"
    is_own_column = any(bag.split for bag in cohort.bags) and name == cohort.sheet
    source = "the sheet's split column" if is_own_column else name
    return f"the train and test sets of {source}{repeated}"

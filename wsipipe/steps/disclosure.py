"""Checks that a model can be released without telling of a site or of a single patient.

What would tell cannot be left out of an export, since the model needs it to score. So such a model is refused.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import numpy as np

from wsipipe.cohort.cells import text_key
from wsipipe.cohort.sheets import is_site_heading
from wsipipe.errors import WsipipeError
from wsipipe.results import Cohort, Plan, Value, counted
from wsipipe.workspace.models import ModelCard

_NAMES_A_HOSPITAL = re.compile(r"(?<![a-z])(hospital|institut(e|ion)|cent(er|re)|clinic|lab(oratory)?)(?![a-z])", re.I)
_FEWEST_PATIENTS = 3
# Above the fewest, a category is still rare while it is below both of these.
_RARE_PATIENTS, _RARE_SHARE = 5, 0.1
# A patient's leverage is 1 over the size of the smallest group that sums of the folds' means can single them out in.
# A mean and a standard deviation give away both values of a pair.
_MOST_LEVERAGE = 0.499


def require_anonymous(folder: Path, card: ModelCard) -> None:
    """Raise an error that gives every obstacle, with its remedy."""
    if obstacles := [*_names_of_sites(card.cohort), *_rare_categories(card.cohort), *_telling_means(card)]:
        raise WsipipeError(f"{folder} cannot be released as it is. {' '.join(obstacles)} Then export that model.")


def _named_sites(cohort: Cohort, values: Mapping[str, Value]) -> set[tuple[str, str]]:
    """Each category with each site that it occurs at."""
    pairs = ((values[bag.name], bag.site) for bag in cohort.bags)
    return {(text_key(value), text_key(site or "")) for value, site in pairs if isinstance(value, str)}


def _holds_sites(cohort: Cohort, column: str, values: Mapping[str, Value]) -> bool:
    """By its heading, or because its categories go one to one with the sites. Two could do that by chance."""
    pairs = _named_sites(cohort, values)
    categories, sites = {category for category, _ in pairs}, {site for _, site in pairs}
    follows_sites = len(pairs) == len(categories) == len(sites) > (1 if "site" in column.casefold() else 2)
    has_heading = is_site_heading(column) or bool(_NAMES_A_HOSPITAL.search(column))
    return bool(pairs) and (has_heading or follows_sites or _spell_sites(pairs))


def _spell_sites(pairs: set[tuple[str, str]]) -> bool:
    """Whether the categories are their sites, or any has its site's name in it. A site's short code is no name."""
    names = ((category, site) for category, site in pairs if len(site) > 2 and not site.isdigit())
    has_name = any(re.search(rf"(?<![^\W_]){re.escape(site)}(?![^\W_])", category) for category, site in names)
    return has_name or (bool(pairs) and all(category == site for category, site in pairs))


def _classes_of_bags(cohort: Cohort) -> dict[str, Value]:
    classes = cohort.target.classes
    return {bag.name: classes[int(bag.value)] if classes else None for bag in cohort.bags}


def _names_of_sites(cohort: Cohort) -> Iterator[str]:
    for column, values in cohort.covariates.items():
        if _holds_sites(cohort, column, values):
            yield f"Its covariate {column} names the sites, and is of no use at a new one: train it without that."
    if _spell_sites(_named_sites(cohort, _classes_of_bags(cohort))):
        yield "Its classes name the sites: train it on a column of codes for them."


def _rare_categories(cohort: Cohort) -> Iterator[str]:
    fewest = max(_FEWEST_PATIENTS, min(_RARE_PATIENTS, _RARE_SHARE * cohort.counts[-1].patients))
    for column, values in ({cohort.target.column: _classes_of_bags(cohort)} | cohort.covariates).items():
        patients = defaultdict(set)
        for bag in cohort.bags:
            if (value := values[bag.name]) is not None:
                patients[value].add(bag.case_id)
        # The mean of a column of 0 and 1 counts its patients as a category's name would.
        if len(patients) > 2 and not any(isinstance(value, str) for value in patients):
            continue
        rare = [f"{name!r} ({counted(len(own), 'patient')})" for name, own in patients.items() if len(own) < fewest]
        if rare and not _holds_sites(cohort, column, values):
            yield (
                f"Its column {column} has categories that point to a few patients, such as {rare[0]}: merge them "
                "with others or clear them, and train it again."
            )


def _telling_means(card: ModelCard) -> Iterator[str]:
    """Each fold stores the means of its training patients' features, labels and covariates."""
    cohort, plan = card.cohort, card.plan
    if _can_single_out(cohort, plan, range(len(cohort.bags))):
        is_repeated = any(fold.repeat for fold in plan.folds)
        remedy = "fewer --repeats" if is_repeated else f"folds that each test at least {_FEWEST_PATIENTS} patients"
        yield (
            f"It has {counted(len(plan.folds), 'fold')} for {counted(cohort.counts[-1].patients, 'patient')}, and the "
            f"differences between the folds' means would give single patients' values away: train it with {remedy}."
        )
        return
    for column, values in cohort.covariates.items():
        if (bags := _bags_that_move_the_mean(cohort, values)) and _can_single_out(cohort, plan, bags):
            yield (
                f"Its covariate {column} is known, or differs from its usual value, for so few patients that the "
                "folds' means would give their values away: train it without that, or with fewer --folds."
            )


def _bags_that_move_the_mean(cohort: Cohort, values: Mapping[str, Value]) -> list[int]:
    """Those with a number. If most have the same one of many, such as 0, a mean is in effect the sum of the others."""
    numbers = {at: value for at, bag in enumerate(cohort.bags) if isinstance(value := values[bag.name], float)}
    counts = Counter(numbers.values())
    usual = [value for value, count in counts.items() if 2 * count > len(numbers) and len(counts) > 2]
    return [at for at, value in numbers.items() if value not in usual]


def _can_single_out(cohort: Cohort, plan: Plan, bags: Collection[int]) -> bool:
    """Whether sums and differences of the folds' means over these bags can isolate one or two patients."""
    patient_of_bag = np.full(len(cohort.bags), -1)
    patient_of_bag[list(bags)] = np.unique([cohort.bags[bag].case_id for bag in bags], return_inverse=True)[1]
    membership = np.zeros((len(plan.folds), patient_of_bag.max() + 1))
    for row, fold in zip(membership, plan.folds, strict=True):
        patients = patient_of_bag[fold.train]
        row[patients[patients >= 0]] = 1
    leverages = (np.linalg.pinv(membership, rcond=1e-9).T * membership).sum(0)
    return bool(leverages.max() > _MOST_LEVERAGE)

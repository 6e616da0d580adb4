"""Checks whether a model could score well by recognising the site instead of the disease."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from wsipipe.results import (
    MAIN_METRIC,
    METRIC_TITLES,
    Cohort,
    HeldOut,
    LabelledBag,
    SiteAudit,
    SiteRow,
    Task,
    format_number,
)
from wsipipe.stats.metrics import metrics
from wsipipe.stats.partition import partition
from wsipipe.stats.scored_rows import ScoredRows, by_repeat

_FOLDS = 5
_MAX_BAGS_FOR_FEATURES = 5000
_MAX_SITES_FOR_FEATURES = 200
_CONFOUNDED_FROM = {"auc": 0.65, "r2": 0.1, "c_index": 0.6, "quadratic_kappa": 0.2}
_SITE_METRICS = {
    "classification": ("accuracy", "auc"),
    "ordinal": ("accuracy", "quadratic_kappa"),
    "regression": ("mae", "r2"),
    "survival": ("c_index",),
}


def audit_sites(
    cohort: Cohort, held_out: Sequence[HeldOut], mean_features: np.ndarray | None = None
) -> SiteAudit | None:
    """`mean_features` is [len(cohort.bags), features]. None when fewer than two sites are known."""
    indices_by_site = defaultdict(list)
    for index, bag in enumerate(cohort.bags):
        if bag.site:
            indices_by_site[bag.site].append(index)
    if len(indices_by_site) < 2:
        return None
    task = cohort.target.task
    repeats = by_repeat(cohort, held_out)
    site_rows = []
    for site, indices in sorted(indices_by_site.items(), key=lambda item: (-len(item[1]), item[0])):
        bags = [cohort.bags[index] for index in indices]
        tested = np.flatnonzero(np.isin(repeats[0].bag, indices))
        results = _metrics_of_site(task, [rows[tested] for rows in repeats]) if len(tested) else {}
        shown = {name: results.get(name) for name in _SITE_METRICS[task]}
        site_rows.append(SiteRow(site, len({bag.case_id for bag in bags}), _labels(cohort, bags), shown))

    known = np.concatenate(list(indices_by_site.values()))
    sites = np.repeat(np.arange(len(indices_by_site)), [len(indices) for indices in indices_by_site.values()])
    groups = np.array([cohort.bags[index].group for index in known])
    from_site = _label_from_site(cohort, known, sites, groups)
    from_features, compared = (
        (None, 0) if mean_features is None else _site_from_features(mean_features[known], sites, groups)
    )
    sentence, confounded = _verdict(cohort, site_rows, from_site)
    titles = list(cohort.target.classes) or (["Mean"] if task == "regression" else ["Events", "Censored"])
    return SiteAudit(sentence, confounded, titles, site_rows, from_site, from_features, compared)


def _metrics_of_site(task: Task, repeats: list[ScoredRows]) -> dict[str, float | None]:
    """A site has few slides in each fold, so only the figures that rank scores are taken fold by fold."""
    pooled = metrics(task, [replace(rows, fold=0 * rows.fold) for rows in repeats])
    return pooled | {name: value for name, value in metrics(task, repeats).items() if name in ("auc", "c_index")}


def _labels(cohort: Cohort, bags: list[LabelledBag]) -> list[float]:
    if cohort.target.task == "regression":
        return [float(np.mean([bag.value for bag in bags]))]
    if cohort.target.task == "survival":
        with_event = {bag.case_id for bag in bags if bag.event}
        return [len(with_event), len({bag.case_id for bag in bags} - with_event)]
    return np.bincount([int(bag.value) for bag in bags], minlength=len(cohort.target.classes)).tolist()


def _label_from_site(cohort: Cohort, known: np.ndarray, sites: np.ndarray, groups: np.ndarray) -> float | None:
    """Predict each patient by the average of other patients at their site, or for survival by their event rate."""
    task = cohort.target.task
    value = np.array([cohort.bags[index].value for index in known])
    event = np.array([cohort.bags[index].event for index in known])
    if cohort.target.classes:
        outcome, strata = np.eye(len(cohort.target.classes))[value.astype(int)], value
    else:
        outcome, strata = (event if task == "survival" else value)[:, None].astype(float), event
    exposure = value + 1e-9 if task == "survival" else np.ones(len(value))
    folds = partition(groups, strata, [1 / _FOLDS] * _FOLDS, np.random.default_rng(0))
    if not np.ptp(folds):
        return None
    scores = np.empty_like(outcome)
    for fold in np.unique(folds):
        seen = folds != fold
        # Each site starts with one average patient, which also covers a site that the other folds lack.
        totals = np.tile(outcome[seen].mean(0), (sites.max() + 1, 1))
        np.add.at(totals, sites[seen], outcome[seen])
        sizes = np.bincount(sites[seen], exposure[seen], len(totals)) + exposure[seen].mean()
        scores[~seen] = (totals / sizes[:, None])[sites[~seen]]
    rows = ScoredRows(known, groups, folds, value, event, scores, np.ones_like(scores), np.zeros(len(scores)))
    return metrics(task, [rows])[MAIN_METRIC[task]]


def _site_from_features(features: np.ndarray, sites: np.ndarray, groups: np.ndarray) -> tuple[float | None, int]:
    """Balanced accuracy of a linear classifier on held-out patients, among sites with a patient for every fold."""
    from sklearn.linear_model import RidgeClassifier  # slow to import, and most cohorts have no sites
    from sklearn.metrics import balanced_accuracy_score
    from sklearn.preprocessing import scale

    rng = np.random.default_rng(0)
    shuffled = rng.permutation(len(groups))
    kept = shuffled[np.unique(groups[shuffled], return_index=True)[1]]  # one bag for each patient
    kept = rng.permutation(kept)[:_MAX_BAGS_FOR_FEATURES]
    sizes = np.bincount(sites[kept])
    compared = [site for site in np.argsort(-sizes)[:_MAX_SITES_FOR_FEATURES] if sizes[site] >= _FOLDS]
    if len(compared) < 2:
        return None, 0
    kept = kept[np.isin(sites[kept], compared)]
    features, sites = scale(features[kept].astype(np.float64)), sites[kept]
    folds = partition(groups[kept], sites, [1 / _FOLDS] * _FOLDS, rng)
    guesses = np.empty_like(sites)
    for fold in range(_FOLDS):
        classifier = RidgeClassifier(alpha=features.shape[1] / 10, class_weight="balanced")
        guesses[folds == fold] = classifier.fit(features[folds != fold], sites[folds != fold]).predict(
            features[folds == fold]
        )
    return float(balanced_accuracy_score(sites, guesses)), len(compared)


def _verdict(cohort: Cohort, sites: list[SiteRow], from_site: float | None) -> tuple[str, bool]:
    metric = MAIN_METRIC[cohort.target.task]
    alone = f"site alone predicts {cohort.target.column} with {METRIC_TITLES[metric]} {format_number(from_site)}"
    danger = "so a model can score well by recognising the site"
    several_classes = cohort.target.classes and len({bag.value for bag in cohort.bags if bag.site}) > 1
    if several_classes and all(np.count_nonzero(site.labels) == 1 for site in sites):
        return f"Each of the {len(sites)} sites has only one class: {alone}, {danger}.", True
    if from_site is not None and from_site >= _CONFOUNDED_FROM[metric]:
        return f"The {len(sites)} sites differ in their labels: {alone}, {danger}.", True
    return f"Across {len(sites)} sites, {alone}.", False

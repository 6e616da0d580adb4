"""Times a report on made predictions: every statistic, figure and table, without training.

python -m tests.benchmarks.report_speed [--slides 20000]
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from msgspec.structs import replace
from scipy.special import softmax

from tests.made_cohorts import BINARY, REGRESSION, SURVIVAL, hold_out, make_cohort
from wsipipe.mil.config import resolve
from wsipipe.recipes import ImportedRecipe
from wsipipe.results import Fold, Plan, Target
from wsipipe.stats.covariates import Coding, CovariateModel, LinearRule
from wsipipe.steps.reports.writing import write_evaluation
from wsipipe.workspace.models import FoldResult, ModelCard, TrainingRecipe

TARGETS = {
    "Two classes": BINARY,
    "Ten classes": Target(classes=tuple("abcdefghij")),
    "Five grades": Target("ordinal", classes=tuple("abcde")),
    "A number": REGRESSION,
    "Survival": SURVIVAL,
}


def made_card(target, count, is_clinical):
    """Five folds, 100 sites, and a fifth of the patients with two slides."""
    rng, patient = np.random.default_rng(0), np.arange(count) * 5 // 6
    outcome = rng.integers(len(target.classes), size=count) if target.classes else rng.exponential(size=count)
    values, events, folds = outcome[patient], (rng.random(count) < 0.5)[patient], patient % 5
    cohort = make_cohort(values, target, patients=patient, sites=patient % 100, events=events)
    names = [bag.name for bag in cohort.bags]

    def held_out():
        if not target.classes:
            return hold_out(cohort, rng.normal(values), folds=folds)
        return hold_out(cohort, softmax(rng.normal(np.eye(len(target.classes))[values]), 1), folds=folds)

    results = [FoldResult("", None, own, [], linear) for own, linear in zip(held_out(), held_out(), strict=True)]
    if is_clinical:
        ages, sexes = rng.normal(60, 10, count)[patient].tolist(), rng.choice(["f", "m"], count)[patient].tolist()
        by_sex, by_stage = dict(zip(names, sexes, strict=True)), dict(zip(names, map(str, patient % 4), strict=True))
        covariates = {"age": dict(zip(names, ages, strict=True)), "sex": by_sex}
        cohort = replace(cohort, covariates=covariates, subgroups={"sex": by_sex, "stage": by_stage})
        model = CovariateModel([Coding("age", 60), Coding("sex", "f", ("f", "m"))], *[LinearRule([], [])] * 2)
        arms = zip(results, held_out(), held_out(), strict=True)
        results = [replace(one, alone={"slide": a, "covariates": b}, covariate_model=model) for one, a, b in arms]
    features = ImportedRecipe("CLAM", "", "", 1024)
    recipe = TrainingRecipe(features, "", target, resolve("abmil").flat(), 5, 1, 0, "auto", False)
    plan = Plan(tuple(Fold(0, fold, [], [], []) for fold in range(5)), "patient", "five folds")
    return ModelCard("", "", "", recipe, None, 1024, cohort, plan, results)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slides", type=int, default=20_000)
    count = parser.parse_args().slides
    means = np.random.default_rng(0).normal(size=(count, 1024)).astype(np.float32)
    print("| Report (s) | Plain | With two covariates and two columns of subgroups |\n|---|---|---|")
    for title, target in TARGETS.items():
        seconds = []
        for is_clinical in (False, True):
            card = made_card(target, count, is_clinical)
            with tempfile.TemporaryDirectory() as folder:
                start = time.perf_counter()
                write_evaluation(Path(folder), "made", card, means)
                seconds.append(f"{time.perf_counter() - start:.1f}")
        print(f"| {title} | {' | '.join(seconds)} |", flush=True)


if __name__ == "__main__":
    main()

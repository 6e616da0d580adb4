"""Trains on features that say nothing of the label, under every kind of fold, and reports the headline over many seeds.

    python -m tests.benchmarks.noise [--seeds 50]

The cohorts are made: 150 patients at five sites that differ in prevalence and in hazard.
"""

import argparse
import csv
import tempfile
from pathlib import Path

import numpy as np
from lifelines.utils import concordance_index
from sklearn.metrics import roc_auc_score

import wsipipe
from tests.benchmarks.common import row, start_table
from tests.benchmarks.train_cohorts import read_metrics, write_bags

PATIENTS = 150
SITE_LEVELS = np.array([0.15, 0.3, 0.5, 0.7, 0.85])
TASKS = {"AUC": {}, "C-index": {"time": "months", "event": "dead"}}
FOLDS = {"by site": {"group_by": "site"}, "by patient": {"group_by": "patient"}, "one given split": {}}


def write_cohort(folder, seed):
    rng, sites = np.random.default_rng(seed), np.arange(PATIENTS) % len(SITE_LEVELS)
    bags = ((f"s{n}", rng.normal(size=(8, 16)) + rng.normal(size=16)) for n in range(PATIENTS))
    wsipipe.import_features(write_bags(bags, folder / "bags"), workspace=folder / "out")
    levels = SITE_LEVELS[sites]
    columns = zip(
        sites,
        np.arange(PATIENTS) < levels * PATIENTS,
        rng.exponential(1 / levels),
        rng.random(PATIENTS) < 0.7,
        strict=True,
    )
    header, rows = (
        "slide_id,site,label,months,dead",
        [f"s{n},{','.join(map(str, cells))}" for n, cells in enumerate(columns)],
    )
    (folder / "folds.csv").write_text("\n".join([header, *rows]))
    sided = [f"{line},{'train' if n % 3 else 'test'}" for n, line in enumerate(rows)]
    (folder / "split.csv").write_text("\n".join([f"{header},split", *sided]))


def pooled(model_folder):
    """The figure that ranking all folds' scores together would give."""
    with (model_folder / "predictions.csv").open() as file:
        rows = list(csv.DictReader(file))
    if "risk" not in rows[0]:
        return roc_auc_score([line["label"] == "True" for line in rows], [float(line["p_True"]) for line in rows])
    time, event, risk = np.array([[line[name] for name in ("time", "event", "risk")] for line in rows], float).T
    return concordance_index(time, -risk, event)


def holds_one(model_folder):
    """Whether the interval of the hazard ratio between the risk groups does."""
    return not (wsipipe.load_model(model_folder).hazard_ratios.p_value[:1] < 0.05).any()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=50)
    results = {(metric, kind): [] for metric in TASKS for kind in FOLDS}
    for seed in range(parser.parse_args().seeds):
        with tempfile.TemporaryDirectory() as scratch:
            write_cohort(folder := Path(scratch), seed)
            for (metric, kind), found in results.items():
                options = {
                    "labels": folder / ("folds.csv" if FOLDS[kind] else "split.csv"),
                    **TASKS[metric],
                    **FOLDS[kind],
                }
                model = wsipipe.train(workspace=folder / "out", seed=seed, overwrite=True, **options).path
                headline = next(iter(read_metrics(model).values()))
                found.append(
                    (headline["value"], headline["low"] <= 0.5 <= headline["high"], pooled(model), holds_one(model))
                )
    start_table(
        "Noise",
        "Headline",
        "Its standard error",
        "Intervals that hold 0.5",
        "Pooled over folds",
        "Hazard ratios that hold 1",
    )
    for (metric, kind), found in results.items():
        values, holds, together, of_hazards = np.array(found).T
        error = values.std(ddof=1) / np.sqrt(len(values))
        row(
            f"{metric}, {kind}",
            f"{values.mean():.3f}",
            f"{error:.3f}",
            f"{holds.mean():.0%}",
            f"{together.mean():.3f}",
            f"{of_hazards.mean():.0%}" if metric == "C-index" else "",
        )


if __name__ == "__main__":
    main()

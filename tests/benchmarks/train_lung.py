"""TCGA lung: the subtype with and without site-grouped folds, age and survival, as a Markdown table.

    python -m tests.benchmarks.train_lung DIR [--models abmil mhim]

DIR holds bags.npz and clinical.csv.
"""

import argparse
import tempfile
from pathlib import Path

from tests.benchmarks.train_cohorts import import_lung, train_and_measure

STUDIES = {
    "Subtype, folds by patient": ({}, ["auc"]),
    "Subtype, folds by site": ({"group_by": "site"}, ["auc"]),
    "Age, folds by patient": ({"target": "age", "task": "regression"}, ["r2", "pearson", "mae"]),
    "Survival, folds by patient": ({"target": None, "time": "survival_months", "censored": "censorship"}, ["c_index"]),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("lung", type=Path)
    parser.add_argument("--models", nargs="+", default=["abmil", "mhim"])
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        cohort = import_lung(args.lung, scratch) | {"threads": args.threads}
        print(f"| Study | Metric | {' | '.join(args.models)} |\n{'|---' * (len(args.models) + 2)}|")
        for study, (options, names) in STUDIES.items():
            results = [train_and_measure(**cohort | options, model=model) for model in args.models]
            for name in names:
                cells = ("{value:.3f} ({low:.3f} to {high:.3f})".format(**metrics[name]) for metrics in results)
                print(f"| {study} | {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

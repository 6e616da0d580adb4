"""Held-out AUC of every model, and of MHIM's four masks, as a Markdown table.

    python -m tests.benchmarks.train_models [--lesions DIR...] [--lung DIR] [--rows NAME...] [--seeds 0 1 2]

A lesion cohort holds features/<slide>.h5 and labels.csv with a split column. The lung cohort holds bags.npz and
clinical.csv, and is cross-validated by patient.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from tests.benchmarks.train_cohorts import import_lesions, import_lung, train_and_measure

ROWS = {
    "abmil": ("abmil", {}),
    "mhim-r-ham": ("mhim", {"masks": "r-ham"}),
    "mhim-ham": ("mhim", {"masks": "ham"}),
    "mhim-l-ham": ("mhim", {"masks": "l-ham"}),
    "mhim-lr-ham": ("mhim", {"masks": "lr-ham"}),
    "transmil": ("transmil", {}),
    "dsmil": ("dsmil", {}),
    "clam": ("clam", {}),
    "mean": ("mean", {}),
    "max": ("max", {}),
    "abmil-gated": ("abmil", {"attention": "gated"}),
    "abmil-no-scorer": ("abmil", {"scorer": False}),
    "mean-instance": ("mean", {"level": "instance"}),
    "max-instance": ("max", {"level": "instance"}),
    "mhim-dsmil": ("mhim", {"student": "dsmil"}),
    "mhim-transmil": ("mhim", {"student": "transmil"}),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lesions", type=Path, nargs="+", default=[])
    parser.add_argument("--lung", type=Path)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        cohorts = {folder.name: import_lesions(folder, scratch) for folder in args.lesions}
        if args.lung:
            cohorts[args.lung.name] = import_lung(args.lung, scratch)
        print(f"| Model | {' | '.join(cohorts)} |\n{'|---' * (len(cohorts) + 1)}|")
        for row in args.rows:
            model, changes = ROWS[row]
            cells = []
            for cohort in cohorts.values():
                options = {**cohort, "model": model, "set": changes, "threads": args.threads}
                aucs = [train_and_measure(**options, seed=seed)["auc"]["value"] for seed in args.seeds]
                cells.append(f"{np.mean(aucs):.3f} ({', '.join(f'{auc:.3f}' for auc in aucs)})")
            print(f"| {row} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

"""The held-out figure of every model, and of MHIM's four masks, as a Markdown table.

    python -m tests.benchmarks.train_models [--made DIR...] [--lung DIR] [--rows NAME...] [--seeds 0 1 2]

A made cohort holds features/<slide>.h5 and labels.csv with a split column. The lung cohort holds bags.npz and
clinical.csv, and is cross-validated by patient.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import wsipipe
from tests.benchmarks.train_cohorts import import_lung, import_made, main_figure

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
    "linear": ("linear", {}),
    "abmil-plain": ("abmil", {"attention": "plain"}),
    "abmil-no-detectors": ("abmil", {"detectors": False}),
    "clam-multi": ("clam", {"branches": "multi"}),
    "mean-instance": ("mean", {"level": "instance"}),
    "max-instance": ("max", {"level": "instance"}),
    "mhim-dsmil": ("mhim", {"student": "dsmil"}),
    "mhim-transmil": ("mhim", {"student": "transmil"}),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--made", type=Path, nargs="+", default=[])
    parser.add_argument("--lung", type=Path)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[102, 103, 104])
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        cohorts = {folder.name: import_made(folder, scratch) for folder in args.made}
        if args.lung:
            cohorts[args.lung.name] = import_lung(args.lung, scratch)
        print(f"| Model | {' | '.join(cohorts)} |\n{'|---' * (len(cohorts) + 1)}|")
        for row in args.rows:
            model, changes = ROWS[row]
            cells = []
            for cohort in cohorts.values():
                if model == "clam" and cohort.get("task") == "regression":
                    cells.append("classes only")
                    continue
                options = {**cohort, "model": model, "set": changes, "threads": args.threads}
                figures = [
                    main_figure(wsipipe.train(**options, seed=seed, overwrite=True).model) for seed in args.seeds
                ]
                cells.append(f"{np.mean(figures):.3f} ({', '.join(f'{figure:.3f}' for figure in figures)})")
            print(f"| {row} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

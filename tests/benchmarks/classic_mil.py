"""10-fold accuracy of ABMIL on the classic MIL sets, beside Table 1 of Ilse et al. (2018).

    python -m tests.benchmarks.classic_mil DIR [--repeats 5] [--slide-defaults]

DIR holds musk1.npz, fox.npz and elephant.npz, each with `features`, `bag` and `bag_label`.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import wsipipe
from tests.benchmarks.train_cohorts import train_and_measure, write_bags

PUBLISHED = {
    "musk1": {"plain": 0.892, "gated": 0.900},
    "fox": {"plain": 0.615, "gated": 0.603},
    "elephant": {"plain": 0.868, "gated": 0.857},
}
# These bags are a few rows of a table. They have no stain to ignore and no rare lesion to find.
FOR_TABLES = {
    "detectors": False, "components": 0, "equal_lengths": False, "bag_noise": 0, "tile_noise": 0, "dropout": 0.5,
}  # fmt: skip
# FOX and ELEPHANT are distributed already scaled.
SCALED = ("fox", "elephant")


def import_set(path, folder):
    data = dict(np.load(path))
    labels = {f"bag{index}": label for index, label in enumerate(data["bag_label"])}
    bags = ((name, data["features"][data["bag"] == index]) for index, name in enumerate(labels))
    wsipipe.import_features(write_bags(bags, folder / "bags"), workspace=folder / "out")
    (folder / "labels.csv").write_text("slide_id,label\n" + "".join(f"{name},{y}\n" for name, y in labels.items()))
    return {"workspace": folder / "out", "labels": folder / "labels.csv"}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sets", type=Path)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--slide-defaults", action="store_true", help="use the default recipe unchanged")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    print("| Set | Attention | Accuracy | Published |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for name, published in PUBLISHED.items():
            cohort = import_set(args.sets / f"{name}.npz", Path(scratch, name))
            for attention, theirs in published.items():
                options = {"folds": 10, "repeats": args.repeats, "threads": args.threads}
                for_set = FOR_TABLES | {"standardise": name not in SCALED}
                changes = {"attention": attention} | ({} if args.slide_defaults else for_set)
                ours = train_and_measure(**cohort, **options, set=changes)["accuracy"]["value"]
                print(f"| {name.upper()} | {attention} | {ours:.3f} | {theirs:.3f} |", flush=True)


if __name__ == "__main__":
    main()

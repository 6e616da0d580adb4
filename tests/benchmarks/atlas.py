"""Measures `explain` beside `train`: its time, its memory, and whether rare findings get patterns of their own.

    python -m tests.benchmarks.atlas COHORT...

A cohort is a folder with labels.csv and features/. Where its files give each patch's `kind`, kinds 0 to 2 are the
lesions, and plain k-means on a uniform sample is measured beside it.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas
from sklearn.cluster import KMeans

from tests.benchmarks.common import command, print_machine, row, start_table
from tests.benchmarks.train_cohorts import import_made
from tests.outputs import arrays

LESIONS, STRONGEST = {0, 1, 2}, 8


def lesions_found(kinds, patterns, among):
    """How many lesions are the majority of one of these patterns, and the share of lesion patches in such a pattern."""
    shares = pandas.crosstab(patterns, kinds, normalize="index").loc[among]
    leading = shares.idxmax(axis=1)[shares.max(axis=1) > 0.5]
    is_lesion = np.isin(kinds, list(LESIONS))
    recall = (pandas.Series(patterns[is_lesion]).map(leading) == kinds[is_lesion]).mean()
    return f"{len(LESIONS & set(leading))} ({recall:.0%})"


def quality(cohort, atlas):
    paths = sorted((cohort / "features").glob("*.h5"))
    if "kind" not in arrays(paths[0]):
        return "", ""
    table, rng = pandas.read_csv(atlas / "patterns.csv"), np.random.default_rng(0)
    kinds = np.concatenate([arrays(path)["kind"] for path in paths])
    patterns = np.concatenate([arrays(atlas / "slides" / path.name)["pattern"] for path in paths])
    sample = np.concatenate([rng.choice(arrays(path)["features"], 16_384 // len(paths)) for path in paths])
    plain = KMeans(len(table), random_state=0).fit(sample.astype(np.float32))
    clusters = np.concatenate([plain.predict(arrays(path)["features"].astype(np.float32)) for path in paths])
    return lesions_found(kinds, patterns, table.pattern[:STRONGEST]), lesions_found(
        kinds, clusters, np.unique(clusters)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cohorts", type=Path, nargs="+")
    parser.add_argument("--memory-gb", type=float)
    arguments = parser.parse_args()
    print_machine()
    start_table("Cohort", "`train`, s", "Peak MB", "`explain`, s", "Peak MB", "Lesions found", "By plain k-means")
    for cohort in arguments.cohorts:
        with tempfile.TemporaryDirectory() as scratch:
            options = import_made(cohort, scratch)
            shared = ["--workspace", options.pop("workspace")]
            shared += ["--memory-gb", arguments.memory_gb] if arguments.memory_gb else []
            trained = command("train", *shared, *(f"--{name}={value}" for name, value in options.items()))
            explained = command("explain", *shared)
            row(cohort, *trained, *explained, *quality(cohort, shared[1] / "explanations/abmil"))


if __name__ == "__main__":
    main()

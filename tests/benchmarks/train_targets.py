"""The default recipe against the linear model and plain whole-bag ABMIL, on the same folds, as Markdown tables.

    python -m tests.benchmarks.train_targets [--real DIR] [--lung DIR] [--made DIR...] [--large DIR]

--real holds bags-*.npz (features, bag, slide_id) and a sheet for each task, with `label` or with `days` and `event`.
--lung holds bags.npz and clinical.csv. Each --made folder, and --large, holds features/<slide>.h5 and labels.csv.
Those of --made have a split column. Give --large an idle machine.
"""

import argparse
import shutil
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas
import torch

import wsipipe
from tests.benchmarks.common import command, print_machine, row, seconds, start_table
from tests.benchmarks.train_cohorts import import_lung, import_made, import_real, main_figure, real_studies
from tests.benchmarks.train_plain import PlainABMIL, PlainTraining, plain_figure, standardised

# These, and all seeds from 102 up, played no part in choosing the defaults.
NOT_TUNED_ON = ("brca_tp53", "lgg_idh", "lihc_survival")


def figures(study, args, seed):
    """By column: the models that were asked for, then the baselines."""
    found = {}
    for name in args.models:
        model = wsipipe.train(**study, model=name, seed=seed, threads=args.threads, overwrite=True).model
        found[name] = main_figure(model)
    found["linear"] = main_figure(wsipipe.train(**study, model="linear", seed=seed, overwrite=True).model)
    if args.plain_epochs:
        found["plain ABMIL"] = plain_figure(
            model, wsipipe.open_features(workspace=study["workspace"]), args.plain_epochs
        )
    shutil.rmtree(Path(study["workspace"], "models"))
    return found


def table(title, studies, args):
    """Print a row for each study, as the mean over the seeds, and return the rows."""
    rows = {}
    for name, study in studies.items():
        runs = [figures(study, args, seed) for seed in args.seeds]
        means = {column: np.mean([run[column] for run in runs]) for column in runs[0]}
        if not rows:
            start_table(title, *means)
        rows[name] = means
        row(", ".join(name), *(f"{value:.3f}" for value in means.values()))
    return rows


def leads(rows):
    groups = defaultdict(list)
    for (task, folds), means in rows.items():
        for tasks in ("all", "not tuned on" if task in NOT_TUNED_ON else "tuned on"):
            groups[folds, tasks].append({name: value - means["linear"] for name, value in means.items()})
    columns = [name for name in means if name != "linear"]
    start_table("Lead over the linear model: mean (worst task)", *columns)
    for name, found in sorted(groups.items()):
        by_column = ([one[column] for one in found] for column in columns)
        row(", ".join(name), *(f"{np.mean(values):+.3f} ({min(values):+.3f})" for values in by_column))


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def speed(folder, scratch, models):
    study = import_made(folder, scratch) | {"labels": Path(scratch, "large.csv")}
    pandas.read_csv(folder / "labels.csv").drop(columns="split", errors="ignore").to_csv(study["labels"], index=False)
    dataset = wsipipe.open_features(workspace=study["workspace"]).dataset(study["labels"])
    feature_bytes = sum(path.stat().st_size for path in study["workspace"].glob("features/*/*.h5"))
    some = standardised([dataset[index][0] for index in range(10)], range(10))
    training = PlainTraining(PlainABMIL(some[0].shape[1], outputs=len(dataset.classes)))
    per_patch_s = seconds(lambda: training.epoch(some, dataset.labels, range(10)), repeats=2) / sum(map(len, some))
    epoch_s = per_patch_s * 0.8 * feature_bytes / 2 / some[0].shape[1]
    start_table(
        "Five folds", "Command (s)", "Plain epoch (s)", "Plain epochs a fold", "Passes if none is kept", "Peak MB"
    )
    for model in models:
        flags = ["--workspace", study["workspace"], "--labels", study["labels"], "--model", model]
        command_s, peak_mb = command("train", *flags)
        shutil.rmtree(study["workspace"] / "models")
        wsipipe.train(**study, model="linear")  # so that imports are not counted as reading
        before = bytes_read()
        wsipipe.train(**study, model=model, memory_gb=0.001)
        passes = (bytes_read() - before) / feature_bytes
        row(model, command_s, epoch_s, f"{command_s / 5 / epoch_s:.2f}", f"{passes:.1f}", peak_mb)
        shutil.rmtree(study["workspace"] / "models")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("--real", "--lung", "--large"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--made", type=Path, nargs="+", default=[])
    parser.add_argument("--models", nargs="+", default=["abmil", "mhim"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[102, 103], help="of the folds and of training")
    parser.add_argument("--plain-epochs", type=int, default=10, help="0 leaves plain ABMIL out")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    torch.set_num_threads(args.threads or torch.get_num_threads())
    print_machine()
    with tempfile.TemporaryDirectory() as scratch:
        if args.real:
            leads(table("Real task", real_studies(args.real, import_real(args.real, scratch)), args))
        if args.lung:
            lung = import_lung(args.lung, scratch)
            table("TCGA lung", {("subtype", f"by {by}"): lung | {"group_by": by} for by in ("patient", "site")}, args)
        if args.made:
            table("Made task", {folder.parts[-2:]: import_made(folder, scratch) for folder in args.made}, args)
        if args.large:
            speed(args.large, scratch, args.models)


if __name__ == "__main__":
    main()

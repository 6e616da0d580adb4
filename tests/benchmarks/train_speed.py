"""Training time and memory, beside plain PyTorch in the same run. Give it an idle machine.

    python -m tests.benchmarks.train_speed [--lesions DIR] [--lung DIR]

The folders are those of train_models.py. wsipipe's times are for the whole command, with its imports, predictions
and report. The baseline's leave out imports and reading.
"""

import argparse
import csv
import tempfile
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import torch
from sklearn.metrics import roc_auc_score

import wsipipe
from tests.benchmarks.common import command, print_machine, row, seconds, start_table
from tests.benchmarks.train_cohorts import import_lesions, import_lung, lung_bags, read_metrics, write_bags
from tests.benchmarks.train_plain import PlainABMIL, PlainMHIM, PlainTraining, cross_validate, standardised
from wsipipe.mil.bags import ArrayReader, BagStore
from wsipipe.mil.config import resolve
from wsipipe.mil.networks.network import build_network
from wsipipe.mil.objectives import Classification
from wsipipe.mil.training.context import FitContext
from wsipipe.mil.training.loop import Trainer
from wsipipe.mil.training.mhim import StudentTrainer
from wsipipe.workspace.models import read_card

WIDTH, STEP_PATCHES = 1024, 8000
BUDGET_GB, LARGE_BAG_PATCHES = 0.8, 5000


def train_command(options):
    """The seconds and peak megabytes of `wsipipe train`, and the model's folder."""
    given = options | {"name": "benchmark"}
    flags = (f"--{name.replace('_', '-')}={value}" for name, value in given.items())
    return *command("train", "--overwrite", *flags), Path(options["workspace"], "models", "benchmark")


def compare(title, plain_s, our_s, note=""):
    row(title, plain_s, our_s, f"{plain_s / our_s:.2f}x", note)


def same_study(model_folder):
    """The slide ids, labels and folds that a model used."""
    card = read_card(model_folder)
    bags = card.cohort.bags
    return [bag.name for bag in bags], torch.tensor([int(bag.value) for bag in bags]), card.plan.folds


def lesions(folder, scratch):
    our_s, _, model = train_command(import_lesions(folder, scratch))
    names, labels, (fold,) = same_study(model)
    bags = []
    for index in fold.train:
        with h5py.File(folder / "features" / f"{names[index]}.h5") as file:
            bags.append(torch.from_numpy(file["features"][:]))
    indices = range(len(bags))
    bags, training = standardised(bags, indices), PlainTraining(PlainABMIL(bags[0].shape[1]))
    plain_s = sum(seconds(lambda: training.epoch(bags, labels[fold.train], indices)) for _ in range(8))
    auc = read_metrics(model)["auc"]["value"]
    compare("Lesions: 8 whole-bag epochs, and the command (s)", plain_s, our_s, f"wsipipe AUC {auc:.3f}")


def lung(folder, scratch):
    our_s, _, model = train_command(import_lung(folder, scratch))
    (names, labels, folds), by_name, results = same_study(model), lung_bags(folder), []
    bags = [torch.from_numpy(by_name[name]) for name in names]
    plain_s = seconds(lambda: results.append(cross_validate(bags, labels, folds, epochs=10)))
    note = f"AUC {roc_auc_score(labels, results[0]):.3f} plain, {read_metrics(model)['auc']['value']:.3f} wsipipe"
    compare("Lung: 5 folds of 10 epochs, and the command (s)", plain_s, our_s, note)


def steps():
    bag, label = torch.randn(STEP_PATCHES, WIDTH), torch.tensor(1)
    store = BagStore(ArrayReader([bag.half().numpy()]), 2**32)
    for model, plain in (("abmil", PlainTraining(PlainABMIL(WIDTH))), ("mhim", PlainMHIM(WIDTH))):
        plain_ms = 1000 * seconds(partial(plain.step, bag, label), repeats=10)
        for mixed in (True, False):
            hp = resolve(model, "paper", {"mixed_precision": mixed})
            fold = FitContext(store, label[None], [0], [], Classification(np.arange(2), 2, hp), hp)
            network, teacher = (build_network(hp, WIDTH, "classification", 2) for _ in range(2))
            trainer = StudentTrainer(network, teacher, fold) if model == "mhim" else Trainer(network, fold)
            our_ms = 1000 * seconds(partial(trainer.step, [0]), repeats=10)
            compare(f"{model} step{'' if mixed else ', mixed_precision=false'} (ms)", plain_ms, our_ms)


def random_cohort(folder, count, patches):
    rng, workspace, sheet = np.random.default_rng(0), folder / "out", folder / "labels.csv"
    pool = rng.standard_normal((4 * LARGE_BAG_PATCHES, WIDTH), np.float32).astype(np.float16)
    bags = ((f"bag{index}", pool[rng.choice(len(pool), patches)]) for index in range(count))
    wsipipe.import_features(write_bags(bags, folder / "bags"), workspace=workspace)
    with sheet.open("w", newline="") as file:
        rows = [(f"bag{index}", index % 2, "train" if index % 5 else "test") for index in range(count)]
        csv.writer(file).writerows([("slide_id", "label", "split"), *rows])
    return {"workspace": workspace, "labels": sheet, "memory_gb": BUDGET_GB}


def memory(scratch):
    """The budget leaves out Python and its libraries, so the same command on a tiny cohort is subtracted."""
    count = int(np.ceil(3 * BUDGET_GB * 1e9 / (LARGE_BAG_PATCHES * WIDTH * 2)))
    libraries_mb = train_command(random_cohort(Path(scratch, "tiny"), 20, 1))[1]
    peak_mb = train_command(random_cohort(Path(scratch, "large"), count, LARGE_BAG_PATCHES) | {"model": "mhim"})[1]
    start_table("Cohort (MB)", "Budget (MB)", "Peak less libraries (MB)", "Libraries (MB)")
    row(count * LARGE_BAG_PATCHES * WIDTH * 2 / 1e6, BUDGET_GB * 1000, peak_mb - libraries_mb, libraries_mb)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lesions", type=Path)
    parser.add_argument("--lung", type=Path)
    args = parser.parse_args()
    torch.manual_seed(0)
    print_machine()
    start_table("Work", "Plain PyTorch", "wsipipe", "Speed", "")
    with tempfile.TemporaryDirectory() as scratch:
        if args.lesions:
            lesions(args.lesions, scratch)
        if args.lung:
            lung(args.lung, scratch)
        steps()
        memory(scratch)


if __name__ == "__main__":
    main()

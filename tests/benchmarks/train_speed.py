"""A step of `--recipe paper` beside plain PyTorch, and the memory of `train`. Give it an idle machine.

python -m tests.benchmarks.train_speed [--slides 20000]
"""

import argparse
import csv
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch

import wsipipe
from tests.benchmarks.common import command, print_machine, row, seconds, start_table
from tests.benchmarks.train_cohorts import write_bags
from tests.benchmarks.train_plain import PlainABMIL, PlainMHIM, PlainTraining
from wsipipe.mil.bags import ArrayReader, BagStore
from wsipipe.mil.config import resolve
from wsipipe.mil.networks.network import Network
from wsipipe.mil.training.context import FitContext
from wsipipe.mil.training.mhim import StudentTrainer
from wsipipe.mil.training.whole_bags import WholeBagTrainer

WIDTH, STEP_PATCHES = 1024, 8000
BUDGET_GB, LARGE_BAG_PATCHES = 0.8, 5000


def train_command(options):
    """The seconds and peak megabytes of `wsipipe train`."""
    given = options | {"name": "benchmark"}
    flags = (f"--{name.replace('_', '-')}={value}" for name, value in given.items())
    return command("train", "--overwrite", *flags)


def compare(title, plain_s, our_s):
    row(title, plain_s, our_s, f"{plain_s / our_s:.2f}x")


def steps():
    bag, label = torch.randn(STEP_PATCHES, WIDTH), torch.tensor(1)
    store = BagStore(ArrayReader([bag.half().numpy()]), 2**32)
    for model, plain in (("abmil", PlainTraining(PlainABMIL(WIDTH))), ("mhim", PlainMHIM(WIDTH))):
        plain_ms = 1000 * seconds(partial(plain.step, bag, label), repeats=10)
        for mixed in (True, False):
            hp = resolve(model, "paper", {"mixed_precision": mixed})
            fold = FitContext(store, np.ones(1, int), np.zeros(1), [0], [], "classification", 2)
            network, teacher = (Network(hp, WIDTH, 2) for _ in range(2))
            trainer = WholeBagTrainer(network, fold, hp.training)
            if hp.mhim:
                trainer = StudentTrainer(network, teacher, fold, hp.training, hp.mhim)
            our_ms = 1000 * seconds(partial(trainer.step, [0]), repeats=10)
            compare(f"{model} step{'' if mixed else ', mixed_precision=false'} (ms)", plain_ms, our_ms)


def random_cohort(folder, count, patches, width=WIDTH):
    rng, workspace, sheet = np.random.default_rng(0), folder / "out", folder / "labels.csv"
    pool = rng.standard_normal((4 * LARGE_BAG_PATCHES, width), np.float32).astype(np.float16)
    bags = ((f"bag{index}", pool[rng.choice(len(pool), patches)]) for index in range(count))
    wsipipe.import_features(write_bags(bags, folder / "bags"), workspace=workspace)
    with sheet.open("w", newline="") as file:
        rows = [(f"bag{index}", index % 2, "train" if index % 5 else "test") for index in range(count)]
        csv.writer(file).writerows([("slide_id", "label", "split"), *rows])
    return {"workspace": workspace, "labels": sheet, "memory_gb": BUDGET_GB}


def memory(scratch, slide_count):
    """The budget leaves out Python and its libraries, so the same command on a tiny cohort is subtracted."""
    libraries_mb = train_command(random_cohort(Path(scratch, "tiny"), 12, 1, 16))[1]
    start_table("Slides", "Cohort (MB)", "Budget (MB)", "Peak less libraries (MB)", "Libraries (MB)", "Seconds")
    for count, patches, width in ((240, LARGE_BAG_PATCHES, WIDTH), (slide_count, 100, 384)):
        options = random_cohort(Path(tempfile.mkdtemp(dir=scratch)), count, patches, width)
        train_s, peak_mb = train_command(options | {"model": "mhim"})
        row(count, count * patches * width * 2 / 1e6, BUDGET_GB * 1000, peak_mb - libraries_mb, libraries_mb, train_s)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--slides", type=int, default=20_000, help="in the cohort of small bags")
    args = parser.parse_args()
    torch.manual_seed(0)
    print_machine()
    start_table("Work", "Plain PyTorch", "wsipipe", "Speed")
    steps()
    with tempfile.TemporaryDirectory() as scratch:
        memory(scratch, args.slides)


if __name__ == "__main__":
    main()

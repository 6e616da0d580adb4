"""Times whole commands on one large slide, and measures their memory.

    python -m tests.benchmarks.command_speed [--only large|memory]

It needs no network. The slides are made, and a tiny encoder with random weights stands in where features are needed.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import h5py
import numpy as np

import wsipipe
from tests.benchmarks.common import (
    command,
    make_slide,
    print_machine,
    process,
    random_weights,
    row,
    seconds,
    start_table,
)
from tests.made_slides import APERIO
from tests.outputs import arrays

LARGE_COHORT = 6


def best_of(repeats, measure, before=lambda: None):
    results = []
    for _ in range(repeats):
        before()
        results.append(measure())
    return min(results)


def remover(folder):
    return lambda: shutil.rmtree(folder, ignore_errors=True)


def time_large(scratch):
    """Random features of ResNet-50's width are imported, as extracting them would take most of the run."""
    slides = [
        make_slide(scratch / f"large/{number}.svs", APERIO, 0.25, 15_000, number) for number in range(LARGE_COHORT)
    ]
    out = scratch / "large-out"
    place = ["--workspace", out]
    start_table("One 15,000-patch 40x slide", "Seconds", "Peak MB")
    row("`wsipipe --help`", *best_of(5, lambda: command("--help")))
    thumbnail = "import openslide, sys; openslide.OpenSlide(sys.argv[1]).get_thumbnail((2048, 2048))"
    row("OpenSlide's `get_thumbnail((2048, 2048))`", *best_of(3, lambda: process("-c", thumbnail, slides[0])))
    row("`tile`", *best_of(3, lambda: command("tile", slides[0], *place), remover(out)))
    row(
        "`tile`, each further slide",
        best_of(2, lambda: seconds(lambda: wsipipe.tile(slides, workspace=out)), remover(out)) / len(slides),
        "",
    )
    (scratch / "features").mkdir()
    for number, path in enumerate(sorted(out.glob("tiles/*/*.h5"))):
        with h5py.File(scratch / "features" / path.name, "w") as file:
            file["coords"] = arrays(path)["coords"]
            file["features"] = np.random.default_rng(number).random((len(file["coords"]), 1024), np.float32)
    (scratch / "large.csv").write_text("slide_id,label\n" + "".join(f"{n},{n % 2}\n" for n in range(LARGE_COHORT)))
    elapsed_s, peak_mb = command("import", scratch / "features", *place)
    row(f"`import`, each of {LARGE_COHORT}", elapsed_s / LARGE_COHORT, peak_mb)
    wsipipe.train(workspace=out, labels=scratch / "large.csv", folds=3, set={"epochs": 1, "min_steps": 0})
    fresh = remover(out / "heatmaps")
    row("`heatmap`, from stored features", *best_of(3, lambda: command("heatmap", slides[0], *place), fresh))
    row("`heatmap --picture-px 8244`", *command("heatmap", slides[0], "--picture-px", 8244, *place))
    row(
        "`heatmap`, each further slide",
        best_of(2, lambda: seconds(lambda: wsipipe.heatmap(slides, workspace=out)), fresh) / len(slides),
        "",
    )
    row("`predict`, from stored features", *command("predict", slides[0], *place))
    row(
        "`predict`, each further slide",
        seconds(lambda: wsipipe.predict(slides[1:], workspace=out)) / (len(slides) - 1),
        "",
    )


def time_memory(scratch, encoder):
    start_table("`extract` with a tiny encoder", "Patches", "Seconds", "Peak MB", "Less the features")
    for name, sizes in (("1 slide", [1_500]), ("1 slide", [150_000]), ("200 slides", [100] * 200)):
        slides, out = scratch / "memory", scratch / "memory-out"
        for number, size in enumerate(sizes):
            make_slide(slides / f"{number}.svs", APERIO, 0.5, size, number)
        wsipipe.tile(slides, workspace=out)
        elapsed_s, peak_mb = command("extract", *encoder, "--workspace", out)
        features = [arrays(path)["features"] for path in out.glob("features/*/*.h5")]
        row(
            name,
            f"{sum(map(len, features)):,}",
            elapsed_s,
            peak_mb,
            peak_mb - max(part.nbytes for part in features) / 1e6,
        )
        shutil.rmtree(slides)
        shutil.rmtree(out)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=["large", "memory"])
    parser.add_argument("--keep", type=Path, help="work in this new folder, and keep it")
    arguments = parser.parse_args()
    print_machine()
    with tempfile.TemporaryDirectory() as temporary:
        scratch = arguments.keep or Path(temporary)
        scratch.mkdir(parents=True, exist_ok=True)
        encoder = ["--encoder", "test_resnet", "--weights", random_weights(scratch, "test_resnet"), "--batch-size", 16]
        if arguments.only in (None, "large"):
            time_large(scratch)
        if arguments.only in (None, "memory"):
            time_memory(scratch, encoder)


if __name__ == "__main__":
    main()

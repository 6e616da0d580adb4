"""Times every command as a process and through Python, at a usual size and at ten times it.

    python -m tests.benchmarks.scaling [--only slides|patches]

`slides` is a cohort of many tiny slides, and `patches` one of a few large ones. They are made. A tiny encoder with
random weights stands in, and the large slides get random features of ResNet-50's width. Python's times leave out its
imports. It needs about 15 GB of temporary space.
"""

import argparse
import shutil
import tempfile
from functools import partial
from pathlib import Path

import h5py
import numpy as np

import wsipipe
from tests.benchmarks.common import command, make_slide, print_machine, random_weights, row, seconds, start_table
from tests.made_slides import APERIO, section, write_slide
from tests.outputs import arrays
from wsipipe.viewer.browser import Browser

LARGE_SLIDES = 6


def by_process(workspace, name, *arguments, **options):
    flags = (f"--{key.replace('_', '-')}" + ("" if value is True else f"={value}") for key, value in options.items())
    return command(name, *arguments, *flags, "--workspace", workspace)[0]


def by_python(workspace, name, *arguments, **options):
    function = wsipipe.import_features if name == "import" else getattr(wsipipe, name)
    return seconds(lambda: function(*arguments, **options, workspace=workspace))


def write_labels(folder, names):
    rows = (f"{name},{number % 2}\n" for number, name in enumerate(names))
    (folder / "labels.csv").write_text("slide_id,label\n" + "".join(rows))


def make_many_slides(folder, count):
    drawn = [write_slide(folder / "seed.svs", section(720, 720, seed, margin=200)).read_bytes() for seed in range(50)]
    names = [f"{number:05d}" for number in range(count)]
    for number, name in enumerate(names):  # the number at its end makes each file a slide of its own
        path = folder / "slides" / ("tenth" if number < count / 10 else "others") / f"{name}.svs"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(drawn[number % 50] + name.encode())
    (folder / "manifest.csv").write_text(
        "slide_id,path\n" + "".join(f"{path.stem},{path}\n" for path in folder.glob("slides/*/*"))
    )
    write_labels(folder, names)


def time_many_slides(folder, run, encoder):
    slides, out, labels = folder / "slides", folder / "out", folder / "labels.csv"
    steps = {
        "`tile`": partial(run, out, "tile", slides),
        "`extract`": partial(run, out, "extract", **encoder),
        "`train`": partial(run, out, "train", labels=labels),
        "`predict`": partial(run, out, "predict", slides),
        "`heatmap`, a tenth of them": partial(run, out, "heatmap", slides / "tenth"),
        "`explain`": partial(run, out, "explain"),
    }
    times = {name: step() for name, step in steps.items()}
    times |= {f"{name}, with nothing to do": step() for name, step in steps.items()}
    times["`tile --manifest`, with nothing to do"] = run(out, "tile", manifest=folder / "manifest.csv")
    times["`status`"] = run(out, "status")
    if run is by_python:
        times["The viewer's list"] = seconds(lambda: Browser(wsipipe.Workspace(out), wsipipe.load_model(workspace=out)))
    times["`train --model linear`"] = run(out, "train", labels=labels, model="linear")
    times["`compare`"] = run(out, "compare", "abmil", "linear")
    times["`export`"] = run(out, "export", "abmil", to=out / "release")
    times["`import`"] = run(out / "other", "import", copy_features(out, folder / "features"))
    times["`remove --slide`"] = run(out, "remove", slide="00001", yes=True)
    return times


def copy_features(workspace, folder):
    folder.mkdir(exist_ok=True)
    for path in workspace.glob("features/*/*.h5"):
        with h5py.File(folder / path.name, "w") as file:
            file.update(arrays(path))
    return folder


def make_large_slides(folder, patches):
    (folder / "features").mkdir(parents=True)
    slide = make_slide(folder / "slide.svs", APERIO, 0.5, patches)
    coords = arrays(wsipipe.tile(slide, workspace=folder / "grid").path / "slide.h5")["coords"]
    (folder / "slides").mkdir()
    for number in range(LARGE_SLIDES):
        (folder / f"slides/{number}.svs").hardlink_to(slide)  # six of them would take over 40 GB
        features = np.random.default_rng(number).random((len(coords), 1024), np.float32).astype(np.float16)
        with h5py.File(folder / f"features/{number}.h5", "w") as file:
            file.update(coords=coords, features=features)
    write_labels(folder, range(LARGE_SLIDES))


def time_large_slides(folder, run, encoder):
    one, out = folder / "slides/0.svs", folder / "out"
    return {
        "`tile`, one": run(out / "raw", "tile", one),
        "`extract`, one": run(out / "raw", "extract", **encoder),
        "`import`, six": run(out, "import", folder / "features"),
        "`train`, six": run(out, "train", labels=folder / "labels.csv", folds=3),
        "`predict`, one": run(out, "predict", one),
        "`heatmap`, one": run(out, "heatmap", one),
        "`heatmap`, the other five": run(out, "heatmap", one.parent),
        "`explain`, six": run(out, "explain"),
    }


def main():
    cohorts = {
        "slides": (make_many_slides, time_many_slides, 1_000),
        "patches": (make_large_slides, time_large_slides, 15_000),
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=cohorts)
    parser.add_argument("--keep", type=Path, help="work in this new folder, and keep it")
    arguments = parser.parse_args()
    print_machine()
    with tempfile.TemporaryDirectory() as temporary:
        scratch = arguments.keep or Path(temporary)
        scratch.mkdir(parents=True, exist_ok=True)
        encoder = {"encoder": "test_resnet", "weights": random_weights(scratch, "test_resnet"), "batch_size": 16}
        make_many_slides(scratch / "warm-up", 20)
        time_many_slides(scratch / "warm-up", by_python, encoder)
        for unit in [arguments.only] if arguments.only else cohorts:
            (make, measure, usual), columns = cohorts[unit], {}
            for size in (usual, 10 * usual):
                make(folder := scratch / f"{size}-{unit}", size)
                for way, run in (("Command", by_process), ("Python", by_python)):
                    shutil.rmtree(folder / "out", ignore_errors=True)
                    columns[f"{way}, {size:,} {unit}"] = measure(folder, run, encoder)
            start_table("Seconds", *columns)
            for name in max(columns.values(), key=len):
                row(name, *(column.get(name, "") for column in columns.values()))


if __name__ == "__main__":
    main()

"""Times reading and `extract` beside the usual pipeline and the model alone, in one run.

    python -m tests.benchmarks.extract_speed [--gpu] [--slides DIR]

It needs no network: the slides are made and the weights are random. Rates are patches a second.
"""

import argparse
import copy
import shutil
import tempfile
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image

import wsipipe
from tests.benchmarks.common import make_slide, print_machine, random_weights, row, seconds, start_table
from tests.made_slides import APERIO, JPEG_2000, Style
from tests.outputs import arrays
from tests.usual_pipeline import Patches, usual_features
from wsipipe.encoders.backbone import Backbone
from wsipipe.encoders.catalog import encoder_recipe
from wsipipe.encoders.engine import Engine
from wsipipe.encoders.loading import load_backbone
from wsipipe.resources import cpu_allowance
from wsipipe.slides.discovery import find_slides
from wsipipe.slides.reading.windows import read_blocks
from wsipipe.steps.devices import find_devices

CORES = cpu_allowance()


class Case:
    """A folder of slides, tiled in a workspace of its own."""

    def __init__(self, name, slides, scratch):
        self.name, self.workspace = name, Path(scratch, "workspaces", name)
        tiled = wsipipe.tile(slides, workspace=self.workspace, size=256)
        found = [slide for slide in find_slides([slides])[0] if slide.slide_id not in tiled.failed]
        stored = ((path, arrays(tiled.path / f"{slide_id}.h5")) for slide_id, path in found)
        self.slides = [(path, tiles["coords"], int(tiles["patch_size_level0"])) for path, tiles in stored]
        self.patches = sum(len(coords) for _, coords, _ in self.slides)

    def usual_rate(self, work, at_most):
        """`work` takes one slide's dataset, as such pipelines make a loader for each slide."""
        done, started = 0, time.perf_counter()
        for path, coords, side in self.slides:
            if len(coords := coords[: at_most - done]):
                work(Patches(path, coords, side))
                done += len(coords)
        return done / (time.perf_counter() - started)

    def reading_rate(self, threads):
        """The best of three passes, each cut short after three seconds."""

        def rate():
            done, started = 0, time.perf_counter()
            plans = (wsipipe.open_slide(path).plan_patches(coords, side, 256) for path, coords, side in self.slides)
            for block in (block for tasks in plans for block in read_blocks(tasks, threads)):
                done += len(block.indices)
                if (elapsed_s := time.perf_counter() - started) > 3:
                    break
            return done / elapsed_s

        return max(rate() for _ in range(3))

    def shuffled_rates(self):
        """Of OpenSlide and of `read_patches`, given one patch a call in a random order. Both give 256 px."""
        path, coords, side = self.slides[0]
        shuffled, slide = np.random.default_rng(0).permutation(coords)[:300], wsipipe.open_slide(path)

        def by_openslide():
            patches = Patches(path, shuffled, side)
            return [patches.read(index).resize((256, 256), Image.BILINEAR) for index in range(len(shuffled))]

        def by_wsipipe():
            return [slide.read_patches([corner], side, 256) for corner in shuffled]

        return [len(shuffled) / seconds(work, repeats=3) for work in (by_openslide, by_wsipipe)]

    def extract_rates(self, **options):
        """Of the whole call, and as it reports itself: after loading and tuning the model."""
        shutil.rmtree(self.workspace / "features", ignore_errors=True)
        started = time.perf_counter()
        outcome = wsipipe.extract(workspace=self.workspace, **options)
        assert not outcome.failed, outcome.failed
        return self.patches / (time.perf_counter() - started), float(outcome.lines[-1].split()[0].replace(",", ""))


def made_cases(scratch, patches):
    kinds = {
        "40x JPEG, Aperio": (APERIO, 0.25, patches),
        "20x JPEG, Aperio": (APERIO, 0.5, patches),
        "40x JPEG, generic TIFF": (Style(False, "ycbcr", 512), 0.25, patches),
        "40x JPEG 2000": (JPEG_2000, 0.25, patches // 4),
    }
    for name, kind in kinds.items():
        yield Case(name, make_slide(Path(scratch, name, "slide.tif"), *kind).parent, scratch)
    for number in range(count := min(patches // 100, 100)):
        make_slide(Path(scratch, "small", f"{number}.svs"), APERIO, (0.25, 0.5)[number % 2], 100, number)
    yield Case(f"{count} small slides", Path(scratch, "small"), scratch)


def time_reading(cases, gpu, weights):
    start_table("Reading", "Usual, 1 core", "wsipipe, 1 core", "Ratio", f"{CORES} cores", "Gain", "`extract`, no model")
    real = load_backbone(encoder_recipe("resnet50"), weights)
    idle = Backbone("resnet50", real.preprocess, Corner(), "")
    for case in cases:
        torch.set_num_threads(1)
        usual = max(case.usual_rate(lambda patches: deque(iter(patches), 0), 200) for _ in range(3))
        torch.set_num_threads(CORES)
        one, every = case.reading_rate(1), case.reading_rate(CORES)
        with mock.patch("wsipipe.encoders.loading.load_backbone", return_value=idle):
            fed = case.extract_rates(gpu=gpu, batch_size=None if gpu else 16, precision="float32")[0]
        row(case.name, usual, one, one / usual, every, every / one, fed)
    start_table("One shuffled patch a call", "OpenSlide", "wsipipe", "Ratio")
    for case in cases:
        if len(case.slides) == 1:
            usual, ours = case.shuffled_rates()
            row(case.name, usual, ours, ours / usual)


class Corner(torch.nn.Module):
    """An encoder that does nothing, to show how fast the pipeline can feed one."""

    def forward(self, images):
        return images[:, :, 0, 0]


def model_alone_rate(backbone, device, precision, duration_s=2.5):
    """The tuned model on batches that are already on the device and normalised."""
    engine = Engine(backbone, device, precision, None)
    patches = np.random.default_rng(0).integers(100, 230, (engine.batch_size, 256, 256, 3), np.uint8)
    engine.tune([patches], backbone.plain_features(patches[:2]), 0, False)
    images, lanes = engine.batch_of([patches]), 1 if device.type == "cuda" else CORES

    @torch.inference_mode()
    def encode_for(duration_s):
        count, started = 0, time.perf_counter()
        while time.perf_counter() - started < duration_s:
            count += len([engine.forward(images) for _ in range(2)][-1].cpu()) * 2
        return count / (time.perf_counter() - started)

    with ThreadPoolExecutor(lanes, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        rates = [sum(pool.map(encode_for, [turn_s] * lanes)) for turn_s in (duration_s / 8, duration_s)]
    torch.set_num_threads(CORES)
    return rates[-1]


def usual_rate(case, model, device, batch_size, workers, at_most):
    return case.usual_rate(lambda patches: usual_features(patches, model, batch_size, workers, device), at_most)


def time_extraction(cases, name, precisions, gpu, weights):
    """The usual pipeline's batch size and workers are chosen on the first case. Only that one is timed at 256."""
    start_table(
        name, "Usual, 256", "Usual, best", "wsipipe", "× 256", "× best", "After start-up", "Model alone", "Share"
    )
    backbone, device = load_backbone(encoder_recipe(name), weights), find_devices(gpu)[0]
    model, count = copy.deepcopy(backbone.network).to(device), 8192 if gpu else 128
    settings = [(64, CORES), (256, CORES)] if gpu else [(2, 0), (4, 0), (8, 0), (4, 1)]
    usual_rate(cases[0], model, str(device), *settings[-1], settings[-1][0])  # warms it up
    setting = max(settings, key=lambda setting: usual_rate(cases[0], model, str(device), *setting, count // 4))
    for case in cases:
        large = usual_rate(case, model, str(device), 256, CORES * gpu, max(count, 256)) if case is cases[0] else None
        best = usual_rate(case, model, str(device), *setting, count)
        for precision in precisions if case is cases[0] else precisions[:1]:
            before = model_alone_rate(backbone, device, precision)
            ours, steady = case.extract_rates(encoder=name, weights=weights, gpu=gpu, precision=precision)
            alone = (before + model_alone_rate(backbone, device, precision)) / 2  # a machine's speed drifts
            title = case.name + ("" if precision == "auto" else f", `--precision {precision}`")
            ratios = (ours / large if large else "", ours / best)
            row(title, large or "", best, ours, *ratios, steady, alone, f"{steady / alone:.0%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--slides", type=Path, help="a folder of slides that OpenSlide opens, instead of made ones")
    parser.add_argument("--patches", type=int, help="in a made slide [default: 2,000, or 40,000 with --gpu]")
    parser.add_argument("--vit", help="[default: dinov2, or the ViT-L uni with --gpu]")
    parser.add_argument("--only", choices=["reading", "resnet50", "vit"])
    arguments = parser.parse_args()
    gpu, vit = arguments.gpu, arguments.vit or ("uni" if arguments.gpu else "dinov2")
    print_machine()
    print(f"torch {torch.__version__}", torch.cuda.get_device_name() if gpu else "")
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.slides:
            cases = [Case(arguments.slides.name, arguments.slides, scratch)]
        else:
            cases = list(made_cases(scratch, arguments.patches or (40_000 if gpu else 2_000)))
        if arguments.only in (None, "reading"):
            time_reading(cases, gpu, random_weights(scratch, "resnet50"))
        if arguments.only in (None, "resnet50"):
            precisions = ["auto"] if gpu else ["auto", "float32", "int8"]
            chosen = [case for case in cases if "generic" not in case.name]
            time_extraction(chosen, "resnet50", precisions, gpu, random_weights(scratch, "resnet50"))
        if arguments.only in (None, "vit"):
            time_extraction(cases[:1], vit, ["auto"], gpu, random_weights(scratch, vit))


if __name__ == "__main__":
    main()

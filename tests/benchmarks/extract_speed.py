"""Times reading and `extract` beside the usual pipeline and the model alone, in one run.

    python -m tests.benchmarks.extract_speed [--gpu] [--slides DIR]

It needs no network: the slides are made and the weights are random. Rates are patches a second.
"""

import argparse
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import wsipipe
from tests.benchmarks.common import make_slide, print_machine, random_weights, row, seconds, start_table
from tests.made_slides import APERIO, JPEG_2000, Style
from tests.outputs import arrays
from tests.usual_pipeline import Patches, usual_features
from wsipipe.encoders.backbone import Backbone, load_backbone
from wsipipe.encoders.catalog import encoder_recipe
from wsipipe.encoders.engine import Engine
from wsipipe.resources import cpu_allowance
from wsipipe.slides.discovery import find_slides
from wsipipe.slides.windows import read_blocks
from wsipipe.stages.devices import find_devices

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
        def read():
            for path, coords, side in self.slides:
                for _ in read_blocks(wsipipe.open_slide(path).plan_patches(coords, side, 256), threads):
                    pass

        return self.patches / seconds(read, repeats=3)

    def extract_rate(self, **options):
        """Of the whole call: loading, tuning, reading, encoding and writing."""
        shutil.rmtree(self.workspace / "features", ignore_errors=True)
        started = time.perf_counter()
        outcome = wsipipe.extract(workspace=self.workspace, **options)
        assert not outcome.failed, outcome.failed
        return self.patches / (time.perf_counter() - started)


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
        usual = case.usual_rate(lambda patches: [patches[index] for index in range(len(patches))], 400)
        torch.set_num_threads(CORES)
        one, every = case.reading_rate(1), case.reading_rate(CORES)
        with mock.patch("wsipipe.encoders.backbone.load_backbone", return_value=idle):
            fed = case.extract_rate(gpu=gpu, batch_size=None if gpu else 16, precision="float32")
        row(case.name, usual, one, one / usual, every, every / one, fed)


class Corner(torch.nn.Module):
    """An encoder that does nothing, to show how fast the pipeline can feed one."""

    def forward(self, images):
        return images[:, :, 0, 0]


def model_alone_rate(backbone, device, precision):
    """The tuned model on batches that are already on the device and normalised."""
    engine = Engine(backbone, device, precision, None)
    patches = np.random.default_rng(0).integers(100, 230, (engine.batch_size, 256, 256, 3), np.uint8)
    engine.tune([patches], 0, False)
    images, lanes = engine._padded(engine._prepare([patches])), 1 if device.type == "cuda" else CORES

    @torch.inference_mode()
    def encode_for(duration_s):
        count, started = 0, time.perf_counter()
        while time.perf_counter() - started < duration_s:
            count += len([engine._model(images) for _ in range(2)][-1].cpu()) * 2
        return count / (time.perf_counter() - started)

    with ThreadPoolExecutor(lanes, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        rates = [sum(pool.map(encode_for, [duration_s] * lanes)) for duration_s in (0.5, 5)]
    torch.set_num_threads(CORES)
    return rates[-1]


def usual_rates(case, model, device):
    """At batch 256, and at the best of several batch sizes and numbers of workers."""

    def rate(batch_size, workers, at_most):
        return case.usual_rate(lambda patches: usual_features(patches, model, batch_size, workers, device), at_most)

    if device != "cpu":
        rate(256, CORES, 256)
        return (large := rate(256, CORES, 12_288)), max(large, rate(64, CORES, 12_288))
    rate(4, 0, 8)
    trials = {setting: rate(*setting, 64) for setting in ((2, 0), (4, 0), (8, 0), (16, 0), (4, 1))}
    return rate(256, 0, 256), rate(*max(trials, key=trials.get), 256)


def time_extraction(cases, name, precisions, gpu, weights):
    start_table(name, "Usual, batch 256", "Usual, best", "wsipipe", "× batch 256", "× best", "Model alone", "Share")
    backbone, device = load_backbone(encoder_recipe(name), weights), find_devices(gpu)[0]
    alone = {precision: model_alone_rate(backbone, device, precision) for precision in precisions}
    for case in cases:
        large, best = usual_rates(case, backbone.model.to(device), str(device))
        for precision in precisions if case is cases[0] else precisions[:1]:
            ours = case.extract_rate(encoder=name, weights=weights, gpu=gpu, precision=precision)
            title = case.name + ("" if precision == "auto" else f", `--precision {precision}`")
            row(title, large, best, ours, ours / large, ours / best, alone[precision], f"{ours / alone[precision]:.0%}")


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

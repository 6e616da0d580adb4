"""Made slides of any size, random weights, timers and tables for the benchmarks."""

import math
import os
import platform
import subprocess
import sys
import time
from pathlib import Path

import cv2
import numpy as np

from tests.made_slides import GLASS, encode_tile, write_levels
from wsipipe.resources import cpu_allowance
from wsipipe.slides.synthetic import draw_slide

DOWNSAMPLES = (1, 4, 16)


def _tiles_of_tissue(style, mpp, downsample, rng):
    """Encoded tiles of synthetic tissue, with the grain that makes real ones slow to decode."""
    tissue = draw_slide(rng, with_tumour=True)[560:1240, 940:1620]
    tissue = cv2.resize(tissue, None, fx=(scale := 0.5 / mpp / downsample), fy=scale, interpolation=cv2.INTER_AREA)
    tissue = np.pad(tissue, ((0, style.tile_px), (0, style.tile_px), (0, 0)), "symmetric")
    tiles = []
    for y, x in rng.integers(0, len(tissue) - style.tile_px, (24, 2)):
        grain = cv2.GaussianBlur(rng.normal(0, 22, (style.tile_px,) * 2), (0, 0), 0.9)[..., None]
        pixels = tissue[y : y + style.tile_px, x : x + style.tile_px] + grain
        tiles.append(encode_tile(pixels.clip(0, 255).astype(np.uint8), style))
    return tiles


def make_slide(path, style, mpp, patches, seed=0):
    """A rectangle of about `patches` patches on glass. From 1,000 on, the glass is three quarters of the scan."""
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    rng, downsamples = np.random.default_rng(seed), DOWNSAMPLES if patches >= 1000 else DOWNSAMPLES[:2]
    block_px = style.tile_px * downsamples[-1]
    blocks = patches * (128 / mpp / block_px) ** 2
    rows = max(1, round(math.sqrt(blocks / 1.3)))
    tissue = np.ones((rows, max(1, round(blocks / rows))), bool)
    tissue = np.pad(tissue, [(max(1, side // 2),) * 2 if patches >= 1000 else (1, 1) for side in tissue.shape])
    glass = encode_tile(np.full((style.tile_px, style.tile_px, 3), GLASS, np.uint8), style)
    levels = []
    for downsample in downsamples:
        tiles, repeats = [glass, *_tiles_of_tissue(style, mpp, downsample, rng)], downsamples[-1] // downsample
        picks = tissue.repeat(repeats, 0).repeat(repeats, 1)
        picks = picks * rng.integers(1, len(tiles), picks.shape)
        levels.append((tuple(side * style.tile_px for side in picks.shape), [tiles[pick] for pick in picks.flat]))
    return write_levels(path, levels, style, mpp)


def random_weights(folder, name):
    """Speed does not depend on the weights, so no download is needed."""
    import safetensors.torch
    import timm

    from wsipipe.encoders.catalog import encoder_recipe

    recipe, path = encoder_recipe(name), Path(folder, f"{name}.safetensors")
    if not path.exists():
        arguments = {
            key: value for key, value in recipe.timm_arguments.items() if key not in ("features_only", "out_indices")
        }
        if "mlp_layer" in arguments:
            arguments["mlp_layer"] = getattr(timm.layers, arguments["mlp_layer"])
        safetensors.torch.save_file(timm.create_model(recipe.timm_name, **arguments).state_dict(), path)
    return path


def seconds(work, repeats=1):
    """The best of `repeats` runs."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)


def process(*arguments):
    """The seconds and peak megabytes of a whole Python process."""
    # A child's peak starts at its parent's size, so a small go-between starts it.
    measure = (
        "import resource, subprocess, sys, time; started = time.perf_counter(); "
        "status = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL).returncode; "
        "print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss); sys.exit(status)"
    )
    result = subprocess.run(
        [sys.executable, "-c", measure, sys.executable, *map(str, arguments)], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    elapsed_s, peak_kib = map(float, result.stdout.split())
    return elapsed_s, peak_kib * 1024 / 1e6


def command(*arguments):
    return process("-m", "wsipipe", *arguments)


def start_table(*columns):
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|", flush=True)


def row(*cells):
    spelt = (
        f"{cell:,.{0 if cell >= 100 else 1 if cell >= 10 else 2}f}" if isinstance(cell, float) else str(cell)
        for cell in cells
    )
    print(f"| {' | '.join(spelt)} |", flush=True)


def print_machine():
    load = os.getloadavg()[0]
    print(f"{platform.machine()}, {cpu_allowance()} cores, load {load:.1f}, Python {platform.python_version()}")

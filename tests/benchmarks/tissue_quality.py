"""Dice of tissue detection, and of a plain Otsu threshold, against known masks.

    python tests/benchmarks/tissue_quality.py COHORT...

A cohort holds slides/<id>.<extension> and truth/<id>.png, which spans the slide and is 0 on glass.
"""

import argparse
import math
from pathlib import Path

import cv2
import numpy as np
import openslide

from wsipipe.slides.tissue.detection import find_tissue

FINEST_MPP = 8
MAX_PIXELS = 3.5e6


def read_overview(path):
    with openslide.OpenSlide(path) as slide:
        size_um = np.array(slide.dimensions) * float(slide.properties[openslide.PROPERTY_NAME_MPP_X])
        coarsest = slide.read_region((0, 0), slide.level_count - 1, slide.level_dimensions[-1]).convert("RGB")
    mpp = max(FINEST_MPP, math.sqrt(size_um.prod() / MAX_PIXELS))
    size_px = (size_um / mpp).round().astype(int).tolist()
    return cv2.resize(np.asarray(coarsest), size_px, interpolation=cv2.INTER_AREA), mpp


def score(path, truth_path):
    overview, mpp = read_overview(path)
    truth = cv2.imread(str(truth_path), cv2.IMREAD_GRAYSCALE)
    truth = cv2.resize(truth, overview.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT) > 0
    grey = cv2.cvtColor(overview, cv2.COLOR_RGB2GRAY)
    otsu = cv2.threshold(grey, 0, 1, cv2.THRESH_BINARY_INV | cv2.THRESH_OTSU)[1] > 0
    return [2 * (mask & truth).sum() / (mask.sum() + truth.sum()) for mask in (find_tissue(overview, mpp).mask, otsu)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cohorts", type=Path, nargs="+")
    cv2.setNumThreads(1)
    for cohort in parser.parse_args().cohorts:
        slides = sorted((cohort / "slides").iterdir())
        scores = np.array([score(path, cohort / "truth" / f"{path.stem}.png") for path in slides])
        for method, dice in zip(("wsipipe", "Otsu"), scores.T, strict=True):
            print(f"{cohort.name}, {len(slides)} slides, {method}: mean {dice.mean():.3f}, lowest {dice.min():.3f}")


if __name__ == "__main__":
    main()

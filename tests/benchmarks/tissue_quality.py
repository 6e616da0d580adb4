"""Dice of tissue detection, and of a plain Otsu threshold, against known masks.

    python tests/benchmarks/tissue_quality.py [--tints] FOLDER...

A folder holds slides/<id>.<extension> and truth/<id>.png, or else <id>.jpg at --mpp and <id>.mask.png.
A mask spans its slide and is 0 on glass. --tints lays each of 20 made tints over each overview.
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
# The share of red, green and blue that a tint absorbs where it is deepest.
TINTS = {
    "pink": (0.03, 0.18, 0.06),
    "blue": (0.16, 0.14, 0.03),
    "yellow": (0.01, 0.04, 0.18),
    "green": (0.15, 0.03, 0.13),
    "grey": (0.15, 0.15, 0.15),
}
POOL_UM = 800


def read_overview(path, picture_mpp):
    if path.suffix == ".jpg":
        coarsest = cv2.imread(str(path), cv2.IMREAD_REDUCED_COLOR_8)[..., ::-1]
        size_um = np.array(coarsest.shape[1::-1]) * 8 * picture_mpp
    else:
        with openslide.OpenSlide(path) as slide:
            size_um = np.array(slide.dimensions) * float(slide.properties[openslide.PROPERTY_NAME_MPP_X])
            coarsest = slide.read_region((0, 0), slide.level_count - 1, slide.level_dimensions[-1]).convert("RGB")
    mpp = max(FINEST_MPP, math.sqrt(size_um.prod() / MAX_PIXELS))
    size_px = (size_um / mpp).round().astype(int).tolist()
    return cv2.resize(np.asarray(coarsest), size_px, interpolation=cv2.INTER_AREA), mpp


def tinted(overview, truth, mpp):
    """The overview under each tint: even, as a gradient, fading away from the tissue, and as a pool around it."""
    from_tissue_um = cv2.distanceTransform((~truth).view(np.uint8), cv2.DIST_L2, 5) * mpp
    gradient = np.indices(truth.shape)[1] / truth.shape[1]
    for depth in (np.ones(truth.shape), gradient, np.exp(-from_tissue_um / POOL_UM), from_tissue_um < POOL_UM):
        for absorbed in TINTS.values():
            yield (overview * (1 - depth[..., None] * absorbed)).round().astype(np.uint8)


def score(overview, truth, mpp):
    grey = cv2.cvtColor(overview, cv2.COLOR_RGB2GRAY)
    otsu = cv2.threshold(grey, 0, 1, cv2.THRESH_BINARY_INV | cv2.THRESH_OTSU)[1] > 0
    return [2 * (mask & truth).sum() / (mask.sum() + truth.sum()) for mask in (find_tissue(overview, mpp).mask, otsu)]


def slides_and_masks(folder):
    if (folder / "slides").is_dir():
        return [(path, folder / "truth" / f"{path.stem}.png") for path in sorted((folder / "slides").iterdir())]
    return [(path, path.with_suffix(".mask.png")) for path in sorted(folder.glob("*.jpg"))]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--mpp", type=float, default=0.69, help="of JPEG pictures")
    parser.add_argument("--tints", action="store_true")
    args = parser.parse_args()
    cv2.setNumThreads(1)
    for folder in args.folders:
        scores = []
        for path, truth_path in slides_and_masks(folder):
            overview, mpp = read_overview(path, args.mpp)
            truth = cv2.imread(str(truth_path), cv2.IMREAD_GRAYSCALE)
            truth = cv2.resize(truth, overview.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT) > 0
            images = tinted(overview, truth, mpp) if args.tints else [overview]
            scores += [score(image, truth, mpp) for image in images]
        for method, dice in zip(("wsipipe", "Otsu"), np.transpose(scores), strict=True):
            print(f"{folder.name}, {len(dice)} images, {method}: mean {dice.mean():.3f}, lowest {dice.min():.3f}")


if __name__ == "__main__":
    main()

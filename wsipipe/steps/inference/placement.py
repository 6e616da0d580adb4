"""Where a feature file's patches lie on their slide."""

from typing import NamedTuple

import numpy as np

from wsipipe.errors import SlideError
from wsipipe.slides.slide import Slide
from wsipipe.workspace.arrays import read_arrays
from wsipipe.workspace.features import FeatureFile
from wsipipe.workspace.freshness import KnownSlide, mpp_of
from wsipipe.workspace.records import SlideRecord


class Placement(NamedTuple):
    """An open slide, with its patches' corners [N, 2] and side in level-0 pixels."""

    slide: Slide
    mpp: float
    coords: np.ndarray
    patch_px: int


def require_coordinates(file: FeatureFile) -> None:
    """Raise SlideError for features that were imported without their places."""
    if not file.header.has_coordinates:
        raise SlideError(
            f"{file.header.made_with.get('source')} was imported without patch coordinates or their size, so there is "
            "nowhere to draw its scores. Import .h5 files that have `coords`; `wsipipe predict` needs none."
        )


def place(known: KnownSlide, file: FeatureFile) -> Placement:
    """Open the slide, and check that the file's patches lie on it."""
    require_coordinates(file)
    slide = known.open()
    mpp = _required_mpp(known.record, slide)
    return Placement(slide, mpp, *patches_on(known.record, slide, file))


def place_again(known: KnownSlide, coords: np.ndarray, patch_px: int) -> Placement:
    """Open the slide of a stored heatmap."""
    slide = known.open()
    return Placement(slide, _required_mpp(known.record, slide), coords, patch_px)


def _required_mpp(record: SlideRecord, slide: Slide) -> float:
    if (mpp := mpp_of(record, slide)) is None:
        raise SlideError(f"{slide.path} has no resolution. Give its microns per pixel with --slide-mpp or --mpp-sheet.")
    return mpp


def patches_on(record: SlideRecord, slide: Slide, file: FeatureFile) -> tuple[np.ndarray, int]:
    """The corners [N, 2] and side of a file's patches, in level-0 pixels of an open slide."""
    require_coordinates(file)
    header = file.header
    if header.patch_size_um:
        mpp = _required_mpp(record, slide)
        coords = np.rint(read_arrays(file.path, "coords_um")["coords_um"] / mpp).astype(np.int64)
        patch_px = round(header.patch_size_um / mpp)
    else:
        coords, patch_px = read_arrays(file.path, "coords")["coords"], header.patch_size_level0 or 0
    if (coords >= slide.size_px).any() or (coords <= -patch_px).any():
        raise SlideError(f"{file.path} has patches outside {slide.path}. Check that they are of the same scan.")
    return coords, patch_px

"""The maps on which a slide is judged against its annotations. They outlast a drawing with another --overlap."""

from contextlib import suppress

import numpy as np
from msgspec.structs import replace

from wsipipe.errors import SlideError
from wsipipe.workspace.arrays import read_arrays
from wsipipe.workspace.predictions import HeatmapHeader
from wsipipe.workspace.result_folder import ResultFolder

Arrays = dict[str, np.ndarray]

_DRAWN = ("coords", "attention", "evidence")
# Stored only where the picture shows other patches
_KEPT = tuple(f"judged_{name}" for name in _DRAWN)


def read_stored(results: ResultFolder[HeatmapHeader], header: HeatmapHeader) -> Arrays:
    """Every array of a heatmap."""
    return read_arrays(results.path(header.prediction.slide_id), *_DRAWN, *_KEPT, "detections", header=header)


def has_kept_maps(header: HeatmapHeader) -> bool:
    """Whether the slide is judged on other patches than its picture shows."""
    return _KEPT[0] in header.checksums


def drawn_maps(arrays: Arrays) -> Arrays:
    """The corners, attention and evidence that the picture shows."""
    return {name: arrays[name] for name in _DRAWN}


def judged_maps(arrays: Arrays) -> Arrays:
    """As `drawn_maps`, for the patches that are judged."""
    return {name: arrays.get(kept, arrays[name]) for name, kept in zip(_DRAWN, _KEPT, strict=True)}


def carry_judgement(
    results: ResultFolder[HeatmapHeader], stored: HeatmapHeader, header: HeatmapHeader, arrays: Arrays
) -> tuple[HeatmapHeader, Arrays]:
    """A new drawing with the annotations of the one that it replaces and, if the score still holds, its results."""
    header = replace(header, annotations=stored.annotations)
    if (stored.prediction.key, stored.patch_size_level0) != (header.prediction.key, header.patch_size_level0):
        return header, arrays
    with suppress(SlideError):  # a damaged file is judged anew
        earlier = read_stored(results, stored)
        judged = judged_maps(earlier)
        if not np.array_equal(judged["coords"], arrays["coords"]):
            arrays = arrays | dict(zip(_KEPT, judged.values(), strict=True))
        if "detections" in earlier:
            arrays = arrays | {"detections": earlier["detections"]}
        header = replace(
            header,
            localisation=stored.localisation,
            lesion_count=stored.lesion_count,
            judgement_key=stored.judgement_key,
            judged_overlap=stored.judged_overlap,
        )
    return header, arrays

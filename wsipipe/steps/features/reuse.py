"""Takes a slide's features from those that it had with other regions, so that --roi encodes no patch twice.

A grid's corners do not depend on the regions, so the same corner is the same patch.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from wsipipe.errors import SlideError
from wsipipe.steps.patches.tiler import TiledSlide
from wsipipe.workspace.arrays import read_arrays, read_header
from wsipipe.workspace.features import FeatureFile, FeatureSet
from wsipipe.workspace.headers import FeatureHeader
from wsipipe.workspace.records import SlideRecord


class KnownPatches(NamedTuple):
    """`features` has a row for every patch of a grid, and those that `is_known` are filled in."""

    features: np.ndarray | None
    is_known: np.ndarray


def set_aside_other_regions(features: FeatureSet, slides: Sequence[TiledSlide]) -> dict[str, list[FeatureFile]]:
    """Move features that only other regions have outdated to `.replaced`. Return each slide's files to draw on."""
    for record in (tiled.slide.record for tiled in slides):
        header = features.results.header(record.slide_id)
        if header and header.key != record.key(features.folder) and _may_be_of_scan(header, record, features):
            features.set_aside(record.slide_id, header)
    sources = {tiled.slide_id: _sources(features, tiled.slide.record) for tiled in slides}
    return {slide_id: files for slide_id, files in sources.items() if files}


def _is_of_scan(header: FeatureHeader, record: SlideRecord, features: FeatureSet) -> bool:
    has_same_regions = header.key == record.key(features.folder)
    return has_same_regions or record.scan_key(features.folder) in (header.key, header.scan_key)


def _may_be_of_scan(header: FeatureHeader, record: SlideRecord, features: FeatureSet) -> bool:
    """A header without a scan key does not say which regions it was made with."""
    return _is_of_scan(header, record, features) or (not header.scan_key and header.fingerprint == record.fingerprint)


def _sources(features: FeatureSet, record: SlideRecord) -> list[FeatureFile]:
    """A cohort slide that is scored with other regions also draws on that slide's own files."""
    paths = list(features.kept_copies(record.slide_id))
    if record.name != record.slide_id:
        paths += [features.results.path(record.name), *features.kept_copies(record.name)]
    headers = ((path, read_header(path, FeatureHeader)) for path in paths)
    return [FeatureFile(path, header) for path, header in headers if header and _is_of_scan(header, record, features)]


def known_patches(coords: np.ndarray, sources: Sequence[FeatureFile]) -> KnownPatches:
    """The features that the sources have of the patches at `coords`. A damaged source is passed over."""
    features, is_known = None, np.zeros(len(coords), bool)
    for path, header in sources:
        with suppress(SlideError):
            stored = read_arrays(path, "coords", "features", header=header)
            # As complex numbers, corners can be sorted and matched in one call.
            _, rows, stored_rows = np.intersect1d(coords @ (1, 1j), stored["coords"] @ (1, 1j), return_indices=True)
            features = np.empty((len(coords), header.width), np.float16) if features is None else features
            features[rows], is_known[rows] = stored["features"][stored_rows], True
        if is_known.all():
            break
    return KnownPatches(features, is_known)


def store_if_known(features: FeatureSet, record: SlideRecord, coords: np.ndarray, sources: list[FeatureFile]) -> bool:
    """Write the slide's features if the sources have all of them, and return whether they do.

    Features that once had these very regions come back as they were, since a model may have been trained on them.
    """
    key = record.key(features.folder)
    for path, header in (file for file in sources if file.header.key == key):
        with suppress(SlideError):
            features.results.write(record.slide_id, header, read_arrays(path, "features", "coords", header=header))
            if path in features.kept_copies(record.slide_id):
                path.unlink()
            return True
    known = known_patches(coords, sources)
    if known.features is None or not known.is_known.all():
        return False
    header = replace(
        sources[0].header,
        key=key,
        scan_key=record.scan_key(features.folder),
        patch_count=len(coords),
        damaged_patches=0,
    )
    features.results.write(record.slide_id, header, {"features": known.features, "coords": coords})
    return True

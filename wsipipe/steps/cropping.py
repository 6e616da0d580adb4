"""Keeps --roi from giving the label away."""

from collections.abc import Sequence
from contextlib import suppress

from msgspec import UNSET

from wsipipe.errors import SlideError, WsipipeError
from wsipipe.names import as_system
from wsipipe.recipes import AnyFeatureRecipe, FeatureRecipe
from wsipipe.workspace.headers import GridHeader
from wsipipe.workspace.layout import Workspace
from wsipipe.workspace.outcome import some_of
from wsipipe.workspace.records import SlideRecord
from wsipipe.workspace.result_folder import grid_results

# An outline around all of a slide's tissue cuts nothing. A few such slides are usual, as a tumour may fill its section.
_LEAST_CUT_SHARE, _MOST_FILLED_SLIDES_SHARE = 0.02, 0.1


def require_cut_alike(space: Workspace, features: AnyFeatureRecipe, records: Sequence[SlideRecord]) -> None:
    """Refuse slides of which some are cut down to outlines and others are whole.

    Outlines are mostly drawn on slides of one kind, so being cut would give the label away. A single cut slide cannot,
    since no fold both trains and tests on it.
    """
    if not isinstance(features, FeatureRecipe):
        return
    grids = grid_results(space.folder(features.tiling))
    shares = {one.slide_id: _cut_share(space, one, grids.current(one)) if one.regions else None for one in records}
    cut = [slide_id for slide_id, share in shares.items() if share is not None and share >= _LEAST_CUT_SHARE]
    whole = sorted(shares.keys() - cut)
    are_all_outlined = None not in shares.values()
    if len(cut) > 1 and len(whole) > are_all_outlined * _MOST_FILLED_SLIDES_SHARE * len(shares):
        raise WsipipeError(
            f"{len(cut):,} of the {len(shares):,} slides are cut down to their --roi outlines, and these are whole: "
            f"{some_of(whole)}. A model can tell the two kinds apart, which flatters its figures if the label decided "
            "who was outlined. Outline all the slides alike; or, to use them all whole, give them again with --roi and "
            "an empty folder. If the outlines have nothing to do with the label, add --mixed-roi."
        )


def _cut_share(space: Workspace, record: SlideRecord, grid: GridHeader | None) -> float | None:
    """The share of the tissue that lies outside the outlines. None if the file only corrects the mask or excludes."""
    if grid and grid.cut_share is not UNSET:
        return grid.cut_share
    from wsipipe.slides.tissue.annotations import read_unplaced  # shapely is slow to import
    from wsipipe.slides.tissue.regions import restricts_tissue

    # An earlier grid does not say, so any outline counts as cutting.
    with suppress(SlideError):
        areas = read_unplaced(space.regions_folder / as_system(record.regions or ""))
        return 1 if any(map(restricts_tissue, areas)) else None
    return 1

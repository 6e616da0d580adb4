"""Keeps --roi from giving the label away."""

from collections.abc import Mapping
from contextlib import suppress

from wsipipe.errors import SlideError, WsipipeError
from wsipipe.names import as_system
from wsipipe.results import Cohort
from wsipipe.workspace.layout import Workspace
from wsipipe.workspace.outcome import some_of


def require_cut_alike(space: Workspace, cohort: Cohort, regions: Mapping[str, str]) -> None:
    """Refuse a cohort in which some slides are cut down to outlines and others are whole.

    Outlines are mostly drawn on slides of one kind, so a model would learn which were cut. `regions` has each slide's
    file. A single cut slide gives nothing away, since no fold both trains and tests on it.
    """
    slide_ids = cohort.slide_ids
    cut = {slide_id for slide_id in slide_ids if slide_id in regions and _cuts_down(space, regions[slide_id])}
    whole = [slide_id for slide_id in slide_ids if slide_id not in cut]
    if len(cut) > 1 and whole:
        raise WsipipeError(
            f"{len(cut):,} of the {len(slide_ids):,} slides are cut down to their --roi outlines, and these are not: "
            f"{some_of(whole)}. A model can tell the two kinds apart, which gives the label away if it decided who was "
            "outlined. Outline every slide; or run `wsipipe tile SLIDES --roi EMPTY_FOLDER` and `wsipipe extract` to "
            "use them all whole. If the outlines have nothing to do with the label, add --mixed-roi."
        )


def _cuts_down(space: Workspace, regions: str) -> bool:
    """A file that only corrects the mask, or leaves out artefacts, does not."""
    from wsipipe.slides.tissue.annotations import read_unplaced  # shapely is slow to import
    from wsipipe.slides.tissue.regions import restricts_tissue

    with suppress(SlideError):
        return any(map(restricts_tissue, read_unplaced(space.regions_folder / as_system(regions))))
    return True

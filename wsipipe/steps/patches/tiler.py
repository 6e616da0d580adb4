"""Makes sure that slides have fresh coordinates under a recipe. Every command that needs them comes here."""

from collections.abc import Sequence
from typing import NamedTuple

from wsipipe.names import as_text
from wsipipe.recipes import TilingRecipe
from wsipipe.views.cohort_page import SlideRow
from wsipipe.workspace.batch import for_each_slide
from wsipipe.workspace.freshness import KnownSlide, examined
from wsipipe.workspace.headers import GridHeader
from wsipipe.workspace.layout import Workspace
from wsipipe.workspace.outcome import Outcome
from wsipipe.workspace.records import SlideRecord
from wsipipe.workspace.result_folder import ResultFolder, grid_results


class TiledSlide(NamedTuple):
    """A slide that has patches."""

    slide: KnownSlide
    header: GridHeader

    @property
    def slide_id(self) -> str:
        """The slide's id."""
        return self.slide.slide_id


class Tiler:
    """Lays one recipe's grid on slides, several at a time."""

    def __init__(self, workspace: Workspace, recipe: TilingRecipe, threads: int) -> None:
        self._workspace, self._recipe, self._threads = workspace, recipe, threads
        self.grids = grid_results(workspace.declare(recipe, "derived"))

    def tile(self, slides: Sequence[KnownSlide], outcome: Outcome) -> list[TiledSlide]:
        """Return the slides that have patches, tiling those that are not fresh."""
        headers = {slide.slide_id: self._reusable(slide.record) for slide in slides}
        stale = [slide for slide in slides if not headers[slide.slide_id]]
        threads_each = max(1, self._threads // max(1, len(stale)))
        made = for_each_slide("Tiling", stale, lambda s: self._tile_one(s, threads_each), outcome, self._threads)
        new = {slide.slide_id: header for slide, header in made}
        tiled = []
        for slide in slides:
            header = headers[slide.slide_id] or new.get(slide.slide_id)
            if header and header.patch_count:
                outcome.count(slide.slide_id, reused=slide.slide_id not in new)
                tiled.append(TiledSlide(slide, header))
            elif header:
                outcome.failed[slide.slide_id] = _no_patches_reason(self.grids, slide.record, header)
        return tiled

    def _reusable(self, record: SlideRecord) -> GridHeader | None:
        header = self.grids.fresh(record) if record.facts else None
        # Format 1 found no tissue on sparse cytology.
        return None if header and header.format_version == 1 and not header.patch_count else header

    def _tile_one(self, known: KnownSlide, threads: int) -> GridHeader:
        from wsipipe.steps.patches.segmentation import segment  # a run with nothing to do needs no image library

        try:
            slide = known.open()
            if not (known.record.facts and known.record.resolution[0]):
                known.update(examined(known.record, slide))
            return segment(known, self._recipe, slide, threads)
        except Exception as error:
            self.grids.write_failure(known.record, error)
            raise


def _no_patches_reason(grids: ResultFolder[GridHeader], record: SlideRecord, header: GridHeader) -> str:
    path, preview = record.paths[0], as_text(grids.path(record.slide_id, ".jpg"))
    if header.blurred_patches:
        return f"{path}: all {header.blurred_patches:,} patches are blurred. Rescan, or leave out --drop-blurred."
    if header.tissue_mm2:
        side_um = (header.patch_size_level0 or 0) * header.mpp
        return (
            f"{path}: no patch of {side_um:.0f} µm fits its {header.tissue_mm2:.2g} mm² of tissue. "
            f"See {preview}; use a smaller --size, --mpp or --min-tissue."
        )
    where = "inside its regions" if record.regions else "on it"
    return f"{path}: no tissue was found {where}. See {preview}; --roi can add tissue."


def _remarks(record: SlideRecord, header: GridHeader) -> str:
    remarks = list(header.doubts)
    if header.ink_mm2:
        remarks.append(f"{header.ink_mm2:.2g} mm² of ink left out")
    if header.blurred_patches:
        remarks.append(f"{header.blurred_patches} blurred patches left out")
    if record.facts and record.facts.has_icc_profile:
        remarks.append("has a colour profile")
    return "; ".join(remarks)


def slide_row(grids: ResultFolder[GridHeader], record: SlideRecord) -> SlideRow:
    """The slide's state under this tiling, for the cohort page and `status`."""
    facts = (record.facts.scanner if record.facts else "", *record.resolution)
    header = grids.current(record)
    if header is None:
        failure = grids.failure(record)
        status, remarks = ("failed", failure.reason) if failure else ("waiting", "")
        return SlideRow(record.slide_id, status, remarks, *facts, tissue_mm2=0, patch_count=0, doubt=0)
    if header.patch_count:
        status, remarks = "tiled", _remarks(record, header)
    else:
        status = "no patches" if header.tissue_mm2 else "no tissue"
        remarks = _no_patches_reason(grids, record, header)
    return SlideRow(record.slide_id, status, remarks, *facts, header.tissue_mm2, header.patch_count, header.doubt)

"""Makes sure that slides have fresh coordinates under a recipe. Every command that needs them comes here."""

from collections.abc import Sequence
from typing import NamedTuple

from wsipipe.names import as_text
from wsipipe.recipes import TilingRecipe
from wsipipe.stages.freshness import KnownSlide, examined
from wsipipe.views.cohort_page import SlideRow
from wsipipe.workspace.batch import Outcome, for_each_slide
from wsipipe.workspace.layout import Workspace
from wsipipe.workspace.records import SlideRecord, TileHeader
from wsipipe.workspace.results import ResultFolder, tile_results


class TiledSlide(NamedTuple):
    slide: KnownSlide
    header: TileHeader

    @property
    def slide_id(self) -> str:
        return self.slide.slide_id


class Tiler:
    def __init__(self, workspace: Workspace, recipe: TilingRecipe, threads: int) -> None:
        self._workspace, self._recipe, self._threads = workspace, recipe, threads
        self.tiles = tile_results(workspace.declare(recipe, "derived"))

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
                outcome.failed[slide.slide_id] = _no_patches_reason(self.tiles, slide.record, header)
        return tiled

    def _reusable(self, record: SlideRecord) -> TileHeader | None:
        header = self.tiles.fresh(record) if record.facts else None
        # Format 1 found no tissue on sparse cytology.
        return None if header and header.format_version == 1 and not header.patch_count else header

    def _tile_one(self, known: KnownSlide, threads: int) -> TileHeader:
        from wsipipe.stages.segmentation import segment  # a run with nothing to do needs no image library

        try:
            slide = known.open()
            if not (known.record.facts and known.record.resolution[0]):
                known.update(examined(known.record, slide))
            return segment(known, self._recipe, slide, threads)
        except Exception as error:
            self.tiles.write_failure(known.record, error)
            raise


def _no_patches_reason(tiles: ResultFolder[TileHeader], record: SlideRecord, header: TileHeader) -> str:
    path, preview = record.paths[0], as_text(tiles.path(record.slide_id, ".jpg"))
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


def slide_row(tiles: ResultFolder[TileHeader], record: SlideRecord) -> SlideRow:
    facts = (record.facts.scanner if record.facts else "", *record.resolution)
    header = tiles.current(record)
    if header is None:
        failure = tiles.failure(record)
        return SlideRow(
            record.slide_id, "failed" if failure else "waiting", failure.reason if failure else "", *facts, 0, 0, 0
        )
    remarks = [*header.doubts]
    remarks += [f"{header.ink_mm2:.2g} mm² of ink left out"] * (header.ink_mm2 > 0)
    remarks += [f"{header.blurred_patches} blurred patches left out"] * (header.blurred_patches > 0)
    remarks += ["has a colour profile"] * bool(record.facts and record.facts.has_icc_profile)
    status, text = "tiled", "; ".join(remarks)
    if not header.patch_count:
        status, text = "no patches" if header.tissue_mm2 else "no tissue", _no_patches_reason(tiles, record, header)
    return SlideRow(record.slide_id, status, text, *facts, header.tissue_mm2, header.patch_count, header.doubt)

"""Makes sure that slides have fresh coordinates under a recipe. Every command that needs them comes here."""

from collections.abc import Sequence
from typing import NamedTuple

from wsipipe.recipes import TilingRecipe
from wsipipe.stages.intake import KnownSlide, examined
from wsipipe.workspace.batch import Outcome, failure_reason, for_each_slide
from wsipipe.workspace.layout import Workspace
from wsipipe.workspace.records import SlideRecord, TileHeader, write_record
from wsipipe.workspace.results import ResultFolder


class TiledSlide(NamedTuple):
    slide: KnownSlide
    header: TileHeader

    @property
    def slide_id(self) -> str:
        return self.slide.slide_id


class Tiler:
    def __init__(self, workspace: Workspace, recipe: TilingRecipe, threads: int) -> None:
        self._workspace, self._recipe, self._threads = workspace, recipe, threads
        self.tiles = ResultFolder(workspace.declare(recipe, "derived"), TileHeader)

    def tile(self, slides: Sequence[KnownSlide], outcome: Outcome) -> list[TiledSlide]:
        """Return the slides that have patches, tiling those that are not fresh."""
        headers = {slide.slide_id: slide.record.facts and self.tiles.fresh(slide.record) for slide in slides}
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
                outcome.failed[slide.slide_id] = no_tissue_reason(self.tiles, slide.record)
        return tiled

    def _tile_one(self, known: KnownSlide, threads: int) -> TileHeader:
        from wsipipe.stages.segmentation import segment  # a run with nothing to do needs no image library

        try:
            slide = known.open()
            if (record := examined(known.record, slide)) != known.record:
                known.record = record
                write_record(self._workspace, record)
            return segment(self._workspace, self._recipe, record, slide, threads)
        except Exception as error:
            self.tiles.write_failure(known.record, failure_reason(known.slide_id, error))
            raise


def no_tissue_reason(tiles: ResultFolder[TileHeader], record: SlideRecord) -> str:
    where = "inside its regions" if record.regions else "on it"
    preview = tiles.path(record.slide_id, ".jpg")
    return f"{record.paths[0]}: no tissue was found {where}. See {preview}; --roi can add tissue."

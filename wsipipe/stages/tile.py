"""`wsipipe tile`: find tissue and lay the patch grid."""

from pathlib import Path
from typing import Any

from wsipipe.encoders.catalog import ENCODERS
from wsipipe.recipes import TilingRecipe
from wsipipe.resources import cpu_allowance
from wsipipe.settings import DEFAULT_MPP, DEFAULT_SIZE_PX, TileSettings, overlap_px
from wsipipe.slides.discovery import find_slides
from wsipipe.stages.context import PathLike, SlidePaths, as_paths, open_workspace
from wsipipe.stages.intake import Intake, same_content
from wsipipe.stages.tiling import TiledSlide, Tiler, no_tissue_reason
from wsipipe.views.cohort_page import SlideRow, render_cohort_page
from wsipipe.workspace.batch import Outcome, for_each_slide, in_shard
from wsipipe.workspace.files import remove, write_bytes
from wsipipe.workspace.layout import Workspace
from wsipipe.workspace.records import (
    SlideRecord,
    TileHeader,
    cohort_records,
    path_hints,
    read_record,
    record_path,
    write_record,
)
from wsipipe.workspace.results import ResultFolder, rebuild

_SIZED_ENCODERS = ("resnet50", "h-optimus-0", "midnight")


def tiling_recipe(settings: TileSettings) -> TilingRecipe:
    size_px = settings.size or DEFAULT_SIZE_PX
    return TilingRecipe(
        mpp=settings.mpp or DEFAULT_MPP,
        size_px=size_px,
        overlap_px=overlap_px(settings.overlap, size_px),
        min_tissue=settings.min_tissue,
        keep_ink=settings.keep_ink,
        drop_blurred=settings.drop_blurred,
    )


def tile(
    slides: SlidePaths, *, workspace: PathLike | None = None, config: PathLike | None = None, **options: Any
) -> Outcome:
    """Find the tissue of slide files or folders, and store patch coordinates. `options` are TileSettings."""
    space, configured = open_workspace(workspace, config)
    settings = configured.settings(TileSettings, options)
    recipe, threads = tiling_recipe(settings), settings.threads or cpu_allowance()
    found, skipped = find_slides(as_paths(slides))
    mine, intake = in_shard(found, settings.shard), Intake(space, settings)
    outcome = Outcome(space.declare(recipe, "chosen" if settings.mpp or settings.size else "default"))
    tiler = Tiler(space, recipe, threads)
    known = intake.take_in(mine, outcome)
    for slide_id, path in mine:  # a file that cannot even be read is still accounted for
        if slide_id not in known and read_record(space, slide_id) is None:
            record = SlideRecord(slide_id=slide_id, fingerprint="", paths=path_hints(space, path), in_cohort=True)
            write_record(space, record)
            tiler.tiles.write_failure(record, outcome.failed[slide_id])
    tiled = tiler.tile(list(known.values()), outcome)
    patch_count = sum(slide.header.patch_count for slide in tiled)
    outcome.lines.append(
        f"Slides: {outcome.tally()}. {patch_count:,} patches of {recipe.side_um:g} µm in {outcome.path}"
    )
    if settings.export_patches:
        _export(space, recipe, tiler, tiled, outcome, threads)

    records = _write_cohort_page(space, recipe, tiler.tiles)
    ids = {slide.slide_id for slide in found}
    outcome.name_all("Passed over", skipped)
    outcome.name_all("Tiled again, as the file, its resolution or its regions changed", sorted(intake.changed))
    outcome.name_all("One slide under several ids, which training keeps together", same_content(records))
    outcome.name_all("Rows of --mpp-sheet that match none of these slides", sorted(intake.sheet_mpps.keys() - ids))
    if intake.regions:
        outcome.name_all("No file in --roi, so tiled whole", sorted(ids - intake.regions.by_slide.keys()))
        outcome.name_all("Files in --roi that match none of these slides", sorted(intake.regions.by_slide.keys() - ids))
    outcome.lines.append(f"Check the masks: {outcome.path / 'index.html'}")
    outcome.next_command = "wsipipe extract" if tiled else None
    return outcome


def _export(
    space: Workspace, recipe: TilingRecipe, tiler: Tiler, tiled: list[TiledSlide], outcome: Outcome, threads: int
) -> None:
    from wsipipe.stages.segmentation import export_patches

    folder = space.patches_folder(recipe)

    def export(slide: TiledSlide) -> None:
        coords_path = tiler.tiles.path(slide.slide_id)
        export_patches(slide.slide.open(), coords_path, slide.header, recipe.size_px, folder / slide.slide_id, threads)

    stale = [slide for slide in tiled if not (folder / slide.slide_id / f".{slide.header.key}").exists()]
    exported = list(for_each_slide("Exporting patches", stale, export, outcome))
    outcome.lines.append(f"Patch images of {len(tiled) - len(stale) + len(exported):,} slides in {folder}")


def slide_row(tiles: ResultFolder[TileHeader], record: SlideRecord) -> SlideRow:
    facts = (record.facts.scanner if record.facts else "", *record.resolution)
    header = tiles.fresh(record)
    if header is None:
        reason = tiles.failure(record)
        return SlideRow(record.slide_id, "failed" if reason else "waiting", reason or "", *facts, 0, 0, 0)
    remarks = [*header.doubts]
    remarks += [f"{header.ink_mm2:.2g} mm² of ink left out"] * (header.ink_mm2 > 0)
    remarks += [f"{header.blurred_patches} blurred patches left out"] * (header.blurred_patches > 0)
    remarks += ["has a colour profile"] * bool(record.facts and record.facts.has_icc_profile)
    status, text = (
        ("tiled", "; ".join(remarks)) if header.patch_count else ("no tissue", no_tissue_reason(tiles, record))
    )
    return SlideRow(record.slide_id, status, text, *facts, header.tissue_mm2, header.patch_count, header.doubt)


def _write_cohort_page(space: Workspace, recipe: TilingRecipe, tiles: ResultFolder[TileHeader]) -> list[SlideRecord]:
    records: list[SlideRecord] = []

    def write() -> None:
        records.clear()
        for record in cohort_records(space):
            # A file that never opened and is now gone, like a download that has finished, is forgotten.
            if (
                record.facts is None
                and tiles.failure(record)
                and not (record.locate(space) or Path(record.paths[0]).is_symlink())
            ):
                remove(record_path(space, record.slide_id))
            else:
                records.append(record)
        title = f"Patches of {recipe.size_px} px at {recipe.mpp:g} µm/px ({recipe.side_um:g} µm) · {recipe.name}"
        widths = {name: ENCODERS[name].width for name in _SIZED_ENCODERS}
        page = render_cohort_page(title, [slide_row(tiles, record) for record in records], widths)
        write_bytes(tiles.folder / "index.html", page.encode())

    rebuild(tiles.folder, write)
    return records

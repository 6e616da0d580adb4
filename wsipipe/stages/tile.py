"""`wsipipe tile`: find tissue and lay the patch grid."""

from pathlib import Path
from typing import Any

from wsipipe.encoders.catalog import ENCODERS
from wsipipe.errors import ReadError
from wsipipe.names import as_system, file_name
from wsipipe.recipes import FeatureRecipe, TilingRecipe
from wsipipe.resources import cpu_allowance
from wsipipe.settings import Config, TileSettings
from wsipipe.stages.choices import extract_command, flags_that_choose, tiling_recipe
from wsipipe.stages.context import PathLike, SlidePaths, as_paths, open_workspace
from wsipipe.stages.intake import Intake, discover, same_content
from wsipipe.stages.tiling import TiledSlide, Tiler, slide_row
from wsipipe.views.cohort_page import render_cohort_page
from wsipipe.workspace.batch import Outcome, for_each_slide, in_shard
from wsipipe.workspace.files import remove, write_bytes
from wsipipe.workspace.layout import Workspace
from wsipipe.workspace.records import (
    SlideRecord,
    cohort_records,
    path_hints,
    read_record,
    record_path,
    write_record,
)
from wsipipe.workspace.results import rebuild, tile_results

_SIZED_ENCODERS = ("resnet50", "h-optimus-0", "midnight")


def tile(
    slides: SlidePaths, *, workspace: PathLike | None = None, config: PathLike | None = None, **options: Any
) -> Outcome:
    """Find the tissue of slide files or folders, and store patch coordinates. `options` are TileSettings."""
    space, configured = open_workspace(workspace, config)
    settings = configured.settings(TileSettings, options)
    recipe, threads = tiling_recipe(settings), settings.threads or cpu_allowance()
    outcome = Outcome(space.folder(recipe))
    found, skipped = discover(as_paths(slides), outcome)
    mine, intake = in_shard(found, settings.shard), Intake(space, settings)
    space.declare(recipe, "chosen" if settings.mpp or settings.size else "default")
    tiler = Tiler(space, recipe, threads)
    known = intake.take_in(mine, outcome)
    for slide_id, path in mine:  # a file that cannot even be read is still accounted for
        if slide_id not in known and read_record(space, slide_id) is None:
            record = SlideRecord(slide_id=slide_id, fingerprint="", paths=path_hints(space, path), in_cohort=True)
            write_record(space, record)
            tiler.tiles.write_failure(record, ReadError(outcome.failed[slide_id]))
    tiled = tiler.tile(list(known.values()), outcome)
    patch_count = sum(slide.header.patch_count for slide in tiled)
    outcome.lines.append(
        f"Slides: {outcome.tally()}. {patch_count:,} patches of {recipe.side_um:g} µm in {outcome.path}"
    )
    if settings.export_patches:
        _export(space, recipe, tiler, tiled, outcome, threads)

    records = _write_cohort_page(space, recipe, outcome.failed)
    outcome.name_all("Passed over", skipped)
    outcome.name_all("Tiled again, as the file, its resolution or its regions changed", sorted(intake.changed))
    outcome.name_all("One slide under several ids, which training keeps together", same_content(records))
    doubted = (
        f"{slide.slide_id} ({'; '.join(slide.header.doubts[: slide.header.file_doubt_count])})"
        for slide in tiled
        if slide.header.file_doubt_count
    )
    outcome.name_all("Check how these were read", doubted)
    intake.describe_options(found, outcome)
    outcome.lines.append(f"Check the masks: {outcome.path / 'index.html'}")
    outcome.next_command = _next_command(space, recipe, configured) if tiled else None
    return outcome


def _next_command(space: Workspace, recipe: TilingRecipe, config: Config) -> str:
    """Slides that are added to a study need the features that its other slides have."""
    if flags := flags_that_choose(space, recipe, config):
        return " ".join(["wsipipe extract", *flags])
    sets = [
        file
        for file in space.feature_sets().values()
        if file.origin != "derived" and isinstance(file.recipe, FeatureRecipe)
    ]
    return extract_command(sets[0]) if len(sets) == 1 else "wsipipe extract"


def _export(
    space: Workspace, recipe: TilingRecipe, tiler: Tiler, tiled: list[TiledSlide], outcome: Outcome, threads: int
) -> None:
    from wsipipe.stages.segmentation import export_patches

    folder = space.patches_folder(recipe)

    def export(slide: TiledSlide) -> None:
        coords_path = tiler.tiles.path(slide.slide_id)
        export_patches(
            slide.slide.open(), coords_path, slide.header, recipe.size_px, folder / file_name(slide.slide_id), threads
        )

    stale = [slide for slide in tiled if not (folder / file_name(slide.slide_id) / f".{slide.header.key}").exists()]
    exported = list(for_each_slide("Exporting patches", stale, export, outcome))
    outcome.lines.append(f"Patch images of {len(tiled) - len(stale) + len(exported):,} slides in {folder}")


def _is_gone_for_good(space: Workspace, record: SlideRecord) -> bool:
    """Its folder must still hold something: that of a lost mount is missing or empty."""
    if record.locate(space) or not record.paths[0]:
        return False
    path = Path(as_system(record.paths[0]))
    return not path.is_symlink() and any(path.parent.glob("*"))


def _write_cohort_page(space: Workspace, recipe: TilingRecipe, failed: dict[str, str]) -> list[SlideRecord]:
    """`failed` has this run's reasons. Such a slide is shown as failed, although its earlier results are kept."""
    tiles = tile_results(space.folder(recipe))
    records: list[SlideRecord] = []

    def write() -> None:
        records.clear()
        for record in cohort_records(space):
            # A file that never opened and is now gone, like a download that has finished, is forgotten.
            has_failed_earlier = record.facts is None and record.slide_id not in failed and tiles.failure(record)
            if has_failed_earlier and _is_gone_for_good(space, record):
                remove(record_path(space, record.slide_id))
            else:
                records.append(record)
        rows = [slide_row(tiles, record) for record in records]
        rows = [
            row._replace(status="failed", remarks=failed[row.slide_id])
            if row.patch_count and row.slide_id in failed
            else row
            for row in rows
        ]
        title = f"Patches of {recipe.size_px} px at {recipe.mpp:g} µm/px ({recipe.side_um:g} µm) · {recipe.name}"
        widths = {name: ENCODERS[name].width for name in _SIZED_ENCODERS}
        write_bytes(tiles.folder / "index.html", render_cohort_page(title, rows, widths).encode())

    rebuild(tiles.folder, write)
    return records

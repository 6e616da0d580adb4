"""`wsipipe tile`: find tissue and lay the patch grid."""

from dataclasses import dataclass

from wsipipe.errors import ReadError
from wsipipe.names import file_name
from wsipipe.recipes import FeatureRecipe, TilingRecipe
from wsipipe.resources import cpu_allowance
from wsipipe.settings import Config, TileSettings
from wsipipe.slides.discovery import FoundSlide
from wsipipe.steps.context import Context, Places, SlidePaths, as_paths, command
from wsipipe.steps.intake import Intake
from wsipipe.steps.patches.cohort_page import write_cohort_page
from wsipipe.steps.patches.tiler import TiledSlide, Tiler
from wsipipe.steps.selection import extract_command, flags_that_choose, grid_origin, tiling_recipe
from wsipipe.workspace.batch import for_each_slide, in_shard
from wsipipe.workspace.copies import same_content
from wsipipe.workspace.layout import Workspace
from wsipipe.workspace.outcome import Outcome
from wsipipe.workspace.records import (
    SlideRecord,
    path_hints,
    read_record,
    write_record,
)


@dataclass
class TileArguments(TileSettings, Places):
    """What `tile` takes."""

    slides: SlidePaths = ()


@command(TileArguments, TileSettings)
def tile(settings: TileArguments, context: Context) -> Outcome:
    """Find the tissue of slide files or folders, and store the coordinates of its patches."""
    space, config, _ = context
    recipe, threads = tiling_recipe(settings), settings.threads or cpu_allowance()
    outcome = Outcome(space.folder(recipe))
    intake = Intake(space, settings)
    found, skipped = intake.discover(as_paths(settings.slides), outcome)
    mine = in_shard(found, settings.shard)
    space.declare(recipe, grid_origin(settings))
    tiler = Tiler(space, recipe, threads)
    known = intake.take_in(mine, outcome)
    _record_unreadable(space, tiler, [file for file in mine if file.slide_id not in known], outcome)
    tiled = tiler.tile(list(known.values()), outcome)
    patch_count = sum(slide.header.patch_count for slide in tiled)
    outcome.lines.append(
        f"Slides: {outcome.tally()}. {patch_count:,} patches of {recipe.side_um:g} µm in {outcome.path}"
    )
    if settings.export_patches:
        _export(space, recipe, tiler, tiled, outcome, threads)

    records = write_cohort_page(space, recipe, outcome.failed)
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
    outcome.next_command = _next_command(space, recipe, config) if tiled else None
    return outcome


def _record_unreadable(space: Workspace, tiler: Tiler, files: list[FoundSlide], outcome: Outcome) -> None:
    """A file that cannot even be read is still accounted for."""
    for slide_id, path in files:
        if read_record(space, slide_id) is None:
            record = SlideRecord(slide_id=slide_id, fingerprint="", paths=path_hints(space, path), in_cohort=True)
            write_record(space, record)
            tiler.grids.write_failure(record, ReadError(outcome.failed[slide_id]))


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
    from wsipipe.steps.patches.images import export_patches

    folder = space.patches_folder(recipe)

    def export(slide: TiledSlide) -> None:
        coords_path = tiler.grids.path(slide.slide_id)
        export_patches(
            slide.slide.open(), coords_path, slide.header, recipe.size_px, folder / file_name(slide.slide_id), threads
        )

    stale = [slide for slide in tiled if not (folder / file_name(slide.slide_id) / f".{slide.header.key}").exists()]
    exported = list(for_each_slide("Exporting patches", stale, export, outcome))
    outcome.lines.append(f"Patch images of {len(tiled) - len(stale) + len(exported):,} slides in {folder}")

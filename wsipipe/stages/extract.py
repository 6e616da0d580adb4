"""`wsipipe extract`: one feature vector for each patch."""

from typing import Any

from msgspec.structs import replace

from wsipipe.encoders.catalog import ENCODERS, encoder_recipe
from wsipipe.recipes import FeatureRecipe, TilingRecipe
from wsipipe.resources import cpu_allowance
from wsipipe.settings import Config, ExtractSettings, TileSettings
from wsipipe.stages.context import PathLike, existing, open_workspace, require_gpu
from wsipipe.stages.extraction import Extractor
from wsipipe.stages.intake import KnownSlide, fingerprint_of, relocate
from wsipipe.stages.tile import tiling_recipe
from wsipipe.workspace.arrays import read_header
from wsipipe.workspace.batch import Outcome, for_each_slide, in_shard
from wsipipe.workspace.layout import RecipeFile, Workspace
from wsipipe.workspace.records import TileHeader, cohort_records


def _chosen_tiling(space: Workspace, settings: ExtractSettings, config: Config) -> RecipeFile[TilingRecipe]:
    tilings = {name: file for name, file in space.tilings().items() if settings.tiling or file.origin != "derived"}
    configured = tiling_recipe(config.settings(TileSettings)).name if config.given(TileSettings) else None
    wanted = settings.tiling or (configured if configured in tilings else None)
    return tilings[space.choose(tilings, wanted, flag="--tiling", made_by="wsipipe tile SLIDES")]


def grid_for_encoder(tiling: RecipeFile[TilingRecipe], encoder: str) -> TilingRecipe:
    """Unless the user chose a grid, an encoder gets the patch size that it was made for."""
    recipe = tiling.recipe
    if tiling.origin != "default" or encoder not in ENCODERS:
        return recipe
    size_px = ENCODERS[encoder].patch_px
    return replace(recipe, size_px=size_px, overlap_px=recipe.overlap_px * size_px // recipe.size_px)


def extract(*, workspace: PathLike | None = None, config: PathLike | None = None, **options: Any) -> Outcome:
    """Encode the patches of every tiled slide. `options` are ExtractSettings."""
    space, configured = open_workspace(workspace, config)
    settings = configured.settings(ExtractSettings, options)
    require_gpu(settings.gpu)
    tiling, encoder = _chosen_tiling(space, settings, configured), encoder_recipe(settings.encoder)
    weights = existing(settings.weights, "--weights") if settings.weights else None
    recipe = FeatureRecipe(
        grid_for_encoder(tiling, encoder.name),
        encoder,
        settings.precision,
        settings.icc,
        fingerprint_of(weights) if weights else None,
    )
    threads = settings.threads or cpu_allowance()
    if settings.slides:
        relocate(space, settings.slides)

    slides, untiled, tiles_folder = [], [], space.folder(tiling.recipe)
    for record in in_shard(cohort_records(space), settings.shard):
        header = read_header(tiles_folder / f"{record.slide_id}.h5", TileHeader)
        if header and header.patch_count:
            slides.append(KnownSlide(space, record))
        else:
            untiled.append(record.slide_id)
    outcome = Outcome(space.folder(recipe), next_command="wsipipe train")
    checked = [slide for slide, _ in for_each_slide("Checking", slides, KnownSlide.notice_changes, outcome, threads)]
    extractor = Extractor(space, recipe, weights, settings.gpu, threads, settings.batch_size, settings.compile)
    rate = extractor.extract(checked, outcome)
    if outcome.done or outcome.reused:
        space.declare(recipe, "chosen")

    outcome.lines.append(f"Slides: {outcome.tally()}. Features of {encoder.name} in {outcome.path}")
    if recipe.tiling != tiling.recipe:
        outcome.lines.append(f"The patches are {recipe.tiling.size_px} px, which {encoder.name} was made for.")
    outcome.lines += [rate] if rate else []
    outcome.name_all("Left out for want of patches; `wsipipe status` says why", untiled)
    return outcome

"""`wsipipe extract`: one feature vector for each patch."""

import os
import shlex
from dataclasses import KW_ONLY, dataclass
from pathlib import Path

from msgspec.structs import replace

from wsipipe.encoders.catalog import encoder_recipe
from wsipipe.errors import WsipipeError
from wsipipe.names import as_text, file_name
from wsipipe.recipes import FeatureRecipe, TilingRecipe
from wsipipe.resources import cpu_allowance
from wsipipe.settings import EncoderModule, ExtractSettings
from wsipipe.steps.context import Context, Places, command, existing, require_gpu
from wsipipe.steps.features.encoder_config import recipe_for_config
from wsipipe.steps.features.extractor import Extractor
from wsipipe.steps.features.own_backbone import OwnBackbone, load_own
from wsipipe.steps.intake import no_slide_there, relocate
from wsipipe.steps.selection import choose_tiling, extract_flags, flags_that_choose, grid_for_encoder
from wsipipe.workspace.batch import in_shard
from wsipipe.workspace.features import tiling_obstacle
from wsipipe.workspace.files import stems
from wsipipe.workspace.freshness import KnownSlide, check_slides
from wsipipe.workspace.hashes import remembered_hash
from wsipipe.workspace.layout import RecipeFile, Workspace
from wsipipe.workspace.migrations import earlier_recipe
from wsipipe.workspace.outcome import Outcome
from wsipipe.workspace.records import cohort_records
from wsipipe.workspace.result_folder import grid_results


@dataclass
class ExtractArguments(ExtractSettings, Places):
    """What `extract` takes."""

    _: KW_ONLY
    encoder: str | EncoderModule = ExtractSettings.encoder  # type: ignore[assignment]


@command(ExtractArguments, ExtractSettings)
def extract(settings: ExtractArguments, context: Context) -> Outcome:
    """Encode the patches of every tiled slide. `open_features` reads the result."""
    space, config, _ = context
    require_gpu(settings.gpu)
    tiling, threads = choose_tiling(space, settings.tiling, config), settings.threads or cpu_allowance()
    weights = existing(settings.weights, "--weights") if settings.weights else None
    own = None if isinstance(settings.encoder, str) else load_own(settings.encoder, weights)
    if settings.slides and not relocate(space, settings.slides):
        raise no_slide_there(settings.slides)
    recipe = _feature_recipe(space, settings, tiling, weights, own)

    outcome = Outcome(space.folder(recipe))
    checked = check_slides(space, in_shard(cohort_records(space), settings.shard), outcome, threads)
    readable = [slide for slide in checked if slide.slide_id not in outcome.failed]
    slides, untiled = _split_by_patches(space, tiling.recipe, readable)
    extractor = Extractor(space, recipe, weights, settings.gpu, threads, settings.batch_size, settings.compile, own=own)
    # It is declared first, so that `status` can name a run that was stopped, and how to resume it.
    flags = extract_flags(recipe, as_text(settings.weights) if settings.weights else None)
    flags += flags_that_choose(space, tiling.recipe, config)
    if settings.gpu:
        flags.append("--gpu")
    space.declare(recipe, "chosen", flags=flags)
    try:
        rate = extractor.extract(slides, outcome)
    except WsipipeError:
        if not stems(outcome.path, ".h5"):  # a mistyped encoder leaves nothing behind
            space.withdraw(recipe)
        raise
    space.declare(recipe, "chosen", flags=flags)  # in case a shard that failed has withdrawn it

    outcome.lines.append(f"Slides: {outcome.tally()}. Features of {recipe.encoder.name} in {outcome.path}")
    if recipe.tiling != tiling.recipe:
        outcome.lines.append(f"The patches are {recipe.tiling.size_px} px, which {recipe.encoder.name} was made for.")
    if rate:
        outcome.lines.append(rate)
    outcome.name_all("Left out for want of patches; `wsipipe status` says why", untiled)
    outcome.next_command = shlex.join(["wsipipe", "train", *flags_that_choose(space, recipe, config)])
    return outcome


def _feature_recipe(
    space: Workspace,
    settings: ExtractArguments,
    tiling: RecipeFile[TilingRecipe],
    weights: Path | None,
    own: OwnBackbone | None,
) -> FeatureRecipe:
    if own:
        recipe = FeatureRecipe(tiling.recipe, own.recipe, settings.precision, settings.icc, own.backbone.weights_digest)
        return replace(recipe, encoder=own.as_known_to(space))
    encoder = encoder_recipe(str(settings.encoder))
    grid = grid_for_encoder(tiling, encoder.name)
    if weights is None:
        return FeatureRecipe(grid, encoder, settings.precision, settings.icc, None)
    recipe = FeatureRecipe(grid, encoder, settings.precision, settings.icc, remembered_hash(space, weights))
    return recipe_for_config(space, earlier_recipe(space, recipe, weights) or recipe, weights)


def _split_by_patches(
    space: Workspace, tiling: TilingRecipe, slides: list[KnownSlide]
) -> tuple[list[KnownSlide], list[str]]:
    """The slides that have patches or may yet get some, and the ids of the others."""
    grids = grid_results(space.folder(tiling))
    files, usable, untiled = set(os.listdir(grids.folder)), [], []  # noqa: PTH208 - far quicker than Path objects
    for slide in slides:
        was_given = any(file_name(slide.slide_id, suffix) in files for suffix in (".h5", ".jpg", ".failed"))
        if was_given and slide.record.fingerprint and tiling_obstacle([grids], slide.record).is_waiting:
            usable.append(slide)
        else:
            untiled.append(slide.slide_id)
    return usable, untiled

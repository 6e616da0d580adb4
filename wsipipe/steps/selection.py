"""Which tiling and which features a command means, by its flags and the config file."""

import shlex
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from msgspec import UNSET
from msgspec.structs import replace

from wsipipe.encoders.catalog import ENCODERS, encoder_recipe
from wsipipe.errors import WsipipeError
from wsipipe.recipes import AnyFeatureRecipe, FeatureRecipe, TilingRecipe, same_weights
from wsipipe.settings import DEFAULT_MPP, DEFAULT_SIZE_PX, Config, ExtractSettings, TileSettings, overlap_px
from wsipipe.slides.fingerprint import fingerprint
from wsipipe.workspace.files import stems
from wsipipe.workspace.hashes import encoder_files_hash
from wsipipe.workspace.layout import Origin, RecipeFile, Workspace

_TILING_FIELDS = {
    "mpp": "mpp",
    "size": "size_px",
    "overlap": "overlap_px",
    "min_tissue": "min_tissue",
    "keep_ink": "keep_ink",
    "drop_blurred": "drop_blurred",
    "max_patches": "max_patches",
}
_FEATURE_KEYS = ("encoder", "weights", "precision", "icc")


def tiling_recipe(settings: TileSettings) -> TilingRecipe:
    """The grid that the options ask for."""
    size_px = settings.size or DEFAULT_SIZE_PX
    return TilingRecipe(
        mpp=settings.mpp or DEFAULT_MPP,
        size_px=size_px,
        overlap_px=overlap_px(settings.overlap, size_px),
        min_tissue=settings.min_tissue,
        keep_ink=settings.keep_ink,
        drop_blurred=settings.drop_blurred,
        max_patches=settings.max_patches or UNSET,
    )


def grid_origin(settings: TileSettings) -> Origin:
    """A grid that the user did not choose may give way to the encoder's own."""
    return "chosen" if settings.mpp or settings.size else "default"


def grid_for_encoder(tiling: RecipeFile[TilingRecipe], encoder: str) -> TilingRecipe:
    """Unless the user chose a grid, an encoder gets the patch size that it was made for."""
    recipe = tiling.recipe
    if tiling.origin != "default" or encoder not in ENCODERS:
        return recipe
    size_px = ENCODERS[encoder].patch_px
    return replace(recipe, size_px=size_px, overlap_px=recipe.overlap_px * size_px // recipe.size_px)


def _tile_keys_against(tiling: TilingRecipe, config: Config, encoder: str = "") -> list[str]:
    """The settings of [tile], given or by default, that would not make this tiling."""
    settings = config.settings(TileSettings)
    wanted = grid_for_encoder(RecipeFile(tiling_recipe(settings), grid_origin(settings)), encoder)
    return [key for key, field in _TILING_FIELDS.items() if getattr(tiling, field) != getattr(wanted, field)]


def _feature_keys_against(space: Workspace, file: RecipeFile[AnyFeatureRecipe], config: Config) -> list[str]:
    recipe, settings = file.recipe, config.settings(ExtractSettings)
    assert isinstance(recipe, FeatureRecipe)
    if recipe.encoder.probe:  # a module is given in Python, over whatever encoder the file names
        return _tile_keys_against(recipe.tiling, config)
    has_weights = bool(recipe.weights_file) == bool(settings.weights)
    if has_weights and settings.weights and (weights := Path(settings.weights).expanduser()).is_file():
        known = file.weights_hash or recipe.weights_file
        has_weights = same_weights([known, encoder_files_hash(space, recipe.encoder, weights)]) or (
            file.format_version == 1 and not file.weights_hash and known == fingerprint(weights)
        )
    agreements = {
        "encoder": recipe.encoder.name == encoder_recipe(settings.encoder).name,
        "weights": has_weights,
        "precision": recipe.precision == settings.precision,
        "icc": recipe.icc == settings.icc,
    }
    keys = [key for key, agrees in agreements.items() if not agrees]
    if settings.tiling:
        tiling = choose_tiling(space, settings.tiling, config)
        has_that_tiling = recipe.tiling == grid_for_encoder(tiling, recipe.encoder.name)
        return keys if has_that_tiling else [*keys, "tiling"]
    return keys + _tile_keys_against(recipe.tiling, config, recipe.encoder.name)


def _configured(keys_against: Mapping[str, list[str]], given: Mapping[str, object], remedy: str) -> list[str]:
    """The folders that agree with every setting that is given. Of several, the one that the file itself would make."""
    agreeing = [name for name, keys in keys_against.items() if not given.keys() & keys]
    if not agreeing:
        found = "; ".join(
            f"{name} differs in {', '.join(filter(given.__contains__, keys))}" for name, keys in keys_against.items()
        )
        raise WsipipeError(f"Nothing has been made with the config file's settings: {found}. {remedy}")
    return [name for name in agreeing if not keys_against[name]] or agreeing


def choose_tiling(space: Workspace, wanted: str | None, config: Config) -> RecipeFile[TilingRecipe]:
    """The one that is `wanted`, or the configured one, or the only one. A real choice is an error that lists them."""
    tilings = {name: file for name, file in space.tilings().items() if wanted or file.origin != "derived"}
    if tilings and not wanted and (given := config.given(TileSettings)):
        keys_against = {name: _tile_keys_against(file.recipe, config) for name, file in tilings.items()}
        names = _configured(keys_against, given, "Run `wsipipe tile` with them, or choose with --tiling.")
        tilings = {name: tilings[name] for name in names}
    return space.choose_recipe(tilings, wanted, flag="--tiling", made_by="wsipipe tile SLIDES")


def choose_features(space: Workspace, wanted: str | None, config: Config) -> AnyFeatureRecipe:
    """As `choose_tiling`. Sets that were made only on the way to a heatmap must be asked for by name."""
    sets = space.feature_sets()
    if not wanted:
        asked_for = {
            name: file
            for name, file in sets.items()
            if file.origin != "derived" or not isinstance(file.recipe, FeatureRecipe)
        }
        configured = _configured_features(space, asked_for, config)
        with_slides = {name: file for name, file in configured.items() if stems(space.folder(file.recipe), ".h5")}
        sets = with_slides or configured
    return space.choose_recipe(sets, wanted, flag="--features", made_by="wsipipe extract").recipe


def _configured_features(
    space: Workspace, sets: dict[str, RecipeFile[AnyFeatureRecipe]], config: Config
) -> dict[str, RecipeFile[AnyFeatureRecipe]]:
    given = config.given(TileSettings) | config.given(ExtractSettings)
    extracted = {name: file for name, file in sets.items() if isinstance(file.recipe, FeatureRecipe)}
    if not (given and extracted):  # [tile] and [extract] say nothing of imported features
        return sets
    keys_against = {name: _feature_keys_against(space, file, config) for name, file in extracted.items()}
    remedy = "Run `wsipipe tile` and `wsipipe extract` with them, or choose with --features."
    names = _configured(keys_against, given, remedy)
    is_decided = given.keys() & {*_TILING_FIELDS, *_FEATURE_KEYS, "tiling"} or not keys_against[names[0]]
    return {name: sets[name] for name in names} if is_decided else sets


def flags_that_choose(space: Workspace, recipe: TilingRecipe | AnyFeatureRecipe, config: Config) -> list[str]:
    """What the next command needs in order to take this folder: nothing, if it would anyway."""
    is_tiling = isinstance(recipe, TilingRecipe)
    with suppress(WsipipeError):
        by_default = choose_tiling(space, None, config).recipe if is_tiling else choose_features(space, None, config)
        if recipe == by_default:
            return []
    return ["--tiling" if is_tiling else "--features", recipe.name]


def extract_command(file: RecipeFile[AnyFeatureRecipe]) -> str:
    """The command that adds to this feature set."""
    recipe = file.recipe
    if not isinstance(recipe, FeatureRecipe):
        return "wsipipe import DIR"
    if recipe.encoder.probe:
        return f"wsipipe.extract(encoder={recipe.encoder.name}), in Python"
    flags = file.flags or extract_flags(recipe, "FILE" if recipe.weights_file else None)
    return shlex.join(["wsipipe", "extract", *flags])


def extract_flags(recipe: FeatureRecipe, weights: str | None) -> list[str]:
    """The options of `extract` that give this recipe's encoder."""
    flags = ["--encoder", recipe.encoder.name]
    if weights:
        flags += ["--weights", weights]
    if recipe.precision != "auto":
        flags += ["--precision", recipe.precision]
    if recipe.icc:
        flags.append("--icc")
    return flags

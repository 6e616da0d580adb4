"""Whether stored features came from an encoder's config files as they are now. Older ones do not record that."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from wsipipe.encoders.config_files import config_part
from wsipipe.errors import SlideError
from wsipipe.recipes import FeatureRecipe
from wsipipe.slides.fingerprint import fingerprint
from wsipipe.workspace.arrays import read_arrays
from wsipipe.workspace.features import FeatureFile, FeatureSet
from wsipipe.workspace.files import stems
from wsipipe.workspace.freshness import KnownSlide
from wsipipe.workspace.hashes import encoder_files_hash
from wsipipe.workspace.layout import Workspace
from wsipipe.workspace.records import read_record

if TYPE_CHECKING:
    import numpy as np

    from wsipipe.encoders.backbone import Backbone

_CHECKED_PATCHES = 8
# How far stored features may lie from plain ones, as a share of their length: a little more than tuning allows.
_ROUNDING_ON_A_CPU = {"float32": 0.005, "int8": 0.25}
_OTHER_ROUNDING = 0.08


class _Sample(NamedTuple):
    """A few of a slide's patches, and their stored features."""

    patches: list["np.ndarray"]
    features: "np.ndarray"


def recipe_for_config(space: Workspace, recipe: FeatureRecipe, weights: Path) -> FeatureRecipe:
    """The recipe under a name that covers the config files too. A set that they made under its own name keeps that."""
    files_hash = encoder_files_hash(space, recipe.encoder, weights)
    if not config_part(files_hash):
        return recipe
    named, sets = replace(recipe, weights_file=files_hash), space.feature_sets()
    for file in sets.values():
        known = file.recipe
        if isinstance(known, FeatureRecipe) and replace(known, weights_file=file.weights_hash).name == named.name:
            return known
    if named.name in sets or recipe.name not in sets:
        return named

    def load() -> "Backbone":
        from wsipipe.encoders.loading import load_backbone  # imports torch, this once

        return load_backbone(recipe.encoder, weights)

    is_same = made_with_config(space, recipe, config_part(files_hash), load)
    if is_same:
        space.declare(recipe, "derived", weights_hash=files_hash)
    return named if is_same is False else recipe


def made_with_config(
    space: Workspace, recipe: FeatureRecipe, config: str, load: Callable[[], "Backbone"]
) -> bool | None:
    """Where the set does not say, a few of its patches are encoded again. None if none of its slides can be read."""
    declared = space.feature_sets().get(recipe.name)
    if recorded := config_part((declared and declared.weights_hash) or recipe.weights_file):
        return recorded == config
    features = FeatureSet(space, recipe)
    for slide_id in stems(features.folder, ".h5"):
        if not ((record := read_record(space, slide_id)) and (file := features.file(slide_id, record))):
            continue
        if recorded := config_part(file.header.weights_digest):
            return recorded == config
        with suppress(SlideError):
            if fingerprint((slide := KnownSlide(space, record)).path) == record.fingerprint:
                sample = _sample(slide, file, recipe)
                return _distance(load(), sample) <= _rounding(file)
    return None


def _sample(known: KnownSlide, file: FeatureFile, recipe: FeatureRecipe) -> _Sample:
    stored, slide = read_arrays(file.path, "features", "coords"), known.open()
    rows = slice(None, None, -(-file.header.patch_count // _CHECKED_PATCHES))
    correct = slide.colour_correction() if recipe.icc else None
    size_level0_px = file.header.patch_size_level0 or 0
    blocks = [
        read() for read in slide.plan_patches(stored["coords"][rows], size_level0_px, recipe.tiling.size_px, correct)
    ]
    order = [index for block in blocks for index in block.indices]
    return _Sample([patch for block in blocks for patch in block.pixels], stored["features"][rows][order])


def _distance(backbone: "Backbone", sample: _Sample) -> float:
    """The median over the patches, as a share of their features' length."""
    plain = backbone.plain_features(sample.patches)
    if plain.shape != sample.features.shape:
        return float("inf")
    return float(((plain - plain.new_tensor(sample.features)).norm(dim=1) / plain.norm(dim=1)).median())


def _rounding(file: FeatureFile) -> float:
    made_with = file.header.made_with
    precision = str(made_with.get("setting")).partition(",")[0]
    return _ROUNDING_ON_A_CPU.get(precision, _OTHER_ROUNDING) if made_with.get("device") == "cpu" else _OTHER_ROUNDING

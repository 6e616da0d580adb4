"""From a recipe to its backbone, by whichever library builds it."""

from pathlib import Path
from types import ModuleType

from wsipipe.encoders.backbone import Backbone
from wsipipe.recipes import EncoderRecipe


def _builder(recipe: EncoderRecipe) -> ModuleType:
    # Each takes seconds to import.
    if recipe.weights_layout == "transformers_model":
        from wsipipe.encoders import transformers_models

        return transformers_models
    from wsipipe.encoders import timm_models

    return timm_models


def load_backbone(recipe: EncoderRecipe, weights: Path | None) -> Backbone:
    """Build the encoder from a file of weights or a checkpoint, or else from its published weights."""
    return _builder(recipe).load(recipe, weights)


def fetch_weights(recipe: EncoderRecipe) -> Path:
    """Put all that the encoder needs in the cache, and return its first file of weights."""
    return _builder(recipe).fetch(recipe)[0]

"""A user's own encoder, and whether it is the one that stored features came from."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from wsipipe.errors import UsageError
from wsipipe.recipes import EncoderRecipe, FeatureRecipe
from wsipipe.workspace.layout import Workspace

if TYPE_CHECKING:
    from wsipipe.encoders.backbone import Backbone

_ROUNDING = 1e-3  # how far two machines' probes of one module may differ


class OwnBackbone(NamedTuple):
    """A module that has been loaded and probed."""

    recipe: EncoderRecipe
    backbone: "Backbone"

    def made(self, features: FeatureRecipe) -> bool:
        """Whether it has the weights, the preprocessing and the behaviour of these features' encoder."""
        ours, theirs = self.recipe.probe, features.encoder.probe
        if not (ours and theirs and features.weights_file == self.backbone.weights_digest):
            return False
        is_fed_alike = replace(self.recipe, name=features.encoder.name, probe=theirs) == features.encoder
        return is_fed_alike and math.dist(ours, theirs) <= _ROUNDING * math.hypot(*theirs)

    def as_known_to(self, space: Workspace) -> EncoderRecipe:
        """Its recipe with the probe that the workspace has for it, so that rounding starts no new feature set."""
        stored = (file.recipe for file in space.feature_sets().values())
        probes = (recipe.encoder.probe for recipe in stored if isinstance(recipe, FeatureRecipe) and self.made(recipe))
        return replace(self.recipe, probe=next(probes, self.recipe.probe))


def load_own(encoder: object, weights: Path | None) -> OwnBackbone:
    """`encoder` is an nn.Module or a CustomEncoder."""
    from wsipipe.encoders import custom

    if weights:
        raise UsageError("Your own encoder brings its weights. Load them into it, and leave weights= out.")
    return OwnBackbone(*custom.load(encoder))

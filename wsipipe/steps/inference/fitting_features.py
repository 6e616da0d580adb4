"""Which feature sets a model may score, beside the one that it was trained on."""

import math
import re

from msgspec.structs import replace

from wsipipe.encoders.catalog import catalog_name
from wsipipe.errors import WsipipeError
from wsipipe.recipes import AnyFeatureRecipe, FeatureRecipe, ImportedRecipe, differences
from wsipipe.workspace.layout import Workspace
from wsipipe.workspace.models import ModelCard

_PATCH = re.compile(r"([\d.]+) (?:µm patches|px patches at ([\d.]+)x)")
_MPP_AT_1X = 10
_SIDE_TOLERANCE = 0.05


def choose_features(space: Workspace, card: ModelCard, wanted: str | None, *, can_extract: bool) -> AnyFeatureRecipe:
    """The set that is `wanted`, or the model's own. Where that cannot be had, the one imported set that fits."""
    own, sets = card.recipe.features, space.feature_sets()
    if wanted:
        recipe = space.choose_recipe(sets, wanted, flag="--features", made_by="wsipipe import DIR").recipe
    elif own.name in sets or (can_extract and isinstance(own, FeatureRecipe)):
        return own
    else:
        imported = {name: file.recipe for name, file in sets.items() if isinstance(file.recipe, ImportedRecipe)}
        fitting = [name for name, recipe in imported.items() if not _misfits(card, recipe)] or list(imported)[:1]
        if not fitting:
            return own
        recipe = imported[space.choose(fitting, None, flag="--features", made_by="wsipipe import DIR")]
    if misfits := _misfits(card, recipe):
        raise WsipipeError(
            f"The features in {space.folder(recipe)} do not match the model. They differ in {'; '.join(misfits)}. "
            "Use features made like the model's."
        )
    return recipe


def _misfits(card: ModelCard, recipe: AnyFeatureRecipe) -> list[str]:
    own = card.recipe.features
    if not isinstance(recipe, ImportedRecipe):
        return list(differences(own, recipe))
    if isinstance(own, FeatureRecipe):
        return _misfits_of_import(own, card.width, recipe)
    # Another tool's files can hold the same features. What either set does not state cannot be checked.
    unstated = {
        name: getattr(own, name) for name in ("encoder", "patch") if not (getattr(own, name) and getattr(recipe, name))
    }
    return list(
        differences(
            own, replace(recipe, tool=own.tool, cohort=own.cohort, is_slide_level=own.is_slide_level, **unstated)
        )
    )


def _misfits_of_import(own: FeatureRecipe, width: int, imported: ImportedRecipe) -> list[str]:
    misfits = []
    if catalog_name(imported.encoder) != catalog_name(own.encoder.name):
        stated = repr(imported.encoder) if imported.encoder else "none: if it is that, import with --encoder"
        misfits.append(f"encoder ({own.encoder.name!r} against {stated})")
    if imported.width != width:
        misfits.append(f"width ({width} against {imported.width})")
    if patch := _PATCH.match(imported.patch):
        side_um = float(patch[1]) * (_MPP_AT_1X / float(patch[2]) if patch[2] else 1)
        if not math.isclose(side_um, own.tiling.side_um, rel_tol=_SIDE_TOLERANCE):
            misfits.append(f"patch ({own.tiling.side_um:g} µm against {side_um:g} µm)")
    return misfits

"""Where things lie in a workspace, and which one a command means."""

import os
import re
import shlex
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

from msgspec.structs import replace

from wsipipe.errors import WsipipeError
from wsipipe.names import as_system, name_as_text
from wsipipe.recipes import AnyFeatureRecipe, TilingRecipe, short_names
from wsipipe.settings import WORKSPACE_MARKER, Config
from wsipipe.workspace.files import Stored, read_json, remove, write_bytes, write_json

R = TypeVar("R", TilingRecipe, AnyFeatureRecipe)

# Why a recipe's folder exists: it was needed on the way to something else, it is the default, or it was asked for.
Origin = Literal["derived", "default", "chosen"]
_RANK = {"derived": 0, "default": 1, "chosen": 2}
_RECIPE_FILE = "recipe.json"
# Beside models, features and results: holds the earlier ones whose place they took
REPLACED = ".replaced"
_HASH = re.compile(r"-[0-9a-f]{8}$")


class RecipeFile(Stored, Generic[R], frozen=True):
    """The recipe.json of a folder of grids or features."""

    recipe: R
    origin: Origin
    # The options with which `extract` last worked on this folder
    flags: list[str] = []
    # Of the file of weights, for a folder that format 1 named by that file's fingerprint
    weights_hash: str | None = None


class Workspace:
    """A folder of patch grids, features, models, heatmaps and predictions. Opening one writes nothing."""

    def __init__(self, root: str | os.PathLike[str] | None = None) -> None:
        self.root = Path(root or Config(None).workspace).expanduser()

    def __repr__(self) -> str:
        return f"Workspace({str(self.root)!r})"

    def __fspath__(self) -> str:
        return str(self.root)

    def create(self) -> None:
        """Make the folder, if it is not there yet."""
        # The marker keeps a workspace's own pictures out of any search for slides.
        if not (marker := self.root / WORKSPACE_MARKER).exists():
            write_bytes(marker, b"")

    @cached_property
    def slides_folder(self) -> Path:
        """Holds a record for each slide."""
        return self.root / "slides"

    @property
    def regions_folder(self) -> Path:
        """Holds copies of the files given with --roi."""
        return self.root / "regions"

    def folder(self, recipe: TilingRecipe | AnyFeatureRecipe) -> Path:
        """Holds the grids or the features that were made by this recipe."""
        return self.root / ("tiles" if isinstance(recipe, TilingRecipe) else "features") / recipe.name

    def patches_folder(self, recipe: TilingRecipe) -> Path:
        """Holds the images of --export-patches."""
        return self.root / "patches" / recipe.name

    def model_folder(self, name: str) -> Path:
        """Holds a model's weights, tables and report."""
        return self.root / "models" / as_system(name)

    def heatmaps_folder(self, model_name: str) -> Path:
        """Holds the pictures and maps that this model drew."""
        return self.root / "heatmaps" / as_system(model_name)

    def predictions_folder(self, model_name: str) -> Path:
        """Holds this model's score for each slide, and its reports on outside cohorts."""
        return self.root / "predictions" / as_system(model_name)

    def predictions_table(self, model_name: str) -> Path:
        """The CSV of this model's current scores."""
        return self.root / "predictions" / as_system(f"{model_name}.csv")

    def explanation_folder(self, model_name: str) -> Path:
        """Holds the atlas of this model's cohort, and each slide's patterns."""
        return self.root / "explanations" / as_system(model_name)

    @property
    def marks_folder(self) -> Path:
        """Holds what was said of slides in the viewer."""
        return self.root / "marks"

    def comparison_folder(self, name: str) -> Path:
        """Holds a page that sets several models side by side."""
        return self.root / "comparisons" / as_system(name)

    def declare(self, recipe: TilingRecipe | AnyFeatureRecipe, origin: Origin, **notes: Any) -> Path:
        """Make a recipe's folder, and return it. `notes` are further fields of its RecipeFile."""
        self.create()
        path = self.folder(recipe) / _RECIPE_FILE
        known = read_json(path, RecipeFile[Any])
        declared = known or RecipeFile(recipe, origin)  # type: ignore[type-var]
        declared = replace(declared, origin=max(declared.origin, origin, key=_RANK.__getitem__), **notes)
        if declared != known:
            write_json(path, declared)
        return path.parent

    def withdraw(self, recipe: AnyFeatureRecipe) -> None:
        """Stop listing a folder that has no results."""
        remove(self.folder(recipe) / _RECIPE_FILE)

    def tilings(self) -> dict[str, RecipeFile[TilingRecipe]]:
        """By folder name."""
        return self._recipes("tiles", lambda path: read_json(path, RecipeFile[TilingRecipe]))

    def feature_sets(self) -> dict[str, RecipeFile[AnyFeatureRecipe]]:
        """By folder name."""
        return self._recipes("features", lambda path: read_json(path, RecipeFile[AnyFeatureRecipe]))

    def models(self) -> list[str]:
        """The names of the finished models."""
        files = (self.root / "models").glob("*/model.json")
        return sorted(name_as_text(file.parent.name) for file in files if not file.parent.name.startswith("."))

    def replaced_models(self) -> list[Path]:
        """The folders of the models that were kept when others took their names."""
        return sorted(file.parent for file in (self.root / "models" / REPLACED).glob("*/model.json"))

    def _recipes(self, kind: str, read: Callable[[Path], RecipeFile[R] | None]) -> dict[str, RecipeFile[R]]:
        paths = sorted((self.root / kind).glob(f"*/{_RECIPE_FILE}"))
        return {path.parent.name: found for path in paths if (found := read(path))}

    def choose(self, names: Iterable[str], wanted: str | None, *, flag: str, made_by: str) -> str:
        """The name that is `wanted`, or else the only one. Never the newest."""
        names = list(names)
        choices = [name for name in names if not wanted or wanted.lower() == name.lower()]
        if wanted in names or len(choices) == 1:
            return wanted if wanted in names else choices[0]
        if not names:
            raise WsipipeError(f"{self.root} has no {flag[2:]} yet. Run `{made_by}` first, or give --workspace.")
        problem = "has several to choose from" if choices else f"has none named {wanted!r}"
        options = "".join(f"\n  {flag} {shlex.quote(name)}" for name in choices or names)
        raise WsipipeError(f"{self.root} {problem}. Add one of:{options}")

    def choose_recipe(
        self, files: Mapping[str, RecipeFile[R]], wanted: str | None, *, flag: str, made_by: str
    ) -> RecipeFile[R]:
        """As `choose`. The hash may be left off, or the encoder named alone. Folders that were asked for come first."""
        spelt = (wanted or "").lower()
        by_name = [name for name in files if spelt in ("", name.lower(), _HASH.sub("", name).lower())]
        matches = by_name or [name for name, file in files.items() if spelt in map(str.lower, short_names(file.recipe))]
        matches = [name for name in matches if files[name].origin != "derived"] or matches
        return files[self.choose(matches or files, None if matches else wanted, flag=flag, made_by=made_by)]

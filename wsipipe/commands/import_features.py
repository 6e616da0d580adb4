"""`wsipipe import`: take in features that another tool made."""

import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from wsipipe.errors import SlideError, UsageError, WsipipeError
from wsipipe.names import FEATURE_SUFFIXES, slide_id_in_cell
from wsipipe.recipes import ImportedRecipe
from wsipipe.settings import ImportSettings, SheetLike
from wsipipe.steps.context import Context, Places, command, existing
from wsipipe.steps.features.embedding_tables import read_embeddings
from wsipipe.steps.features.foreign_files import find_files, group_into_sets, stated_recipe
from wsipipe.steps.features.importer import ForeignFile, Importer, set_aside_outdated
from wsipipe.user_files import FrameSheet, SheetSource, is_data_frame
from wsipipe.workspace.batch import for_each_slide
from wsipipe.workspace.foreign import recipe_of_shape
from wsipipe.workspace.outcome import Outcome


@dataclass
class ImportArguments(ImportSettings, Places):
    """What `import_features` takes."""

    folder: SheetLike | Mapping[str, ArrayLike]


class _Found(NamedTuple):
    """What there is to import. `source` is None for what was given in Python."""

    source: Path | None
    # None for a file that holds no features
    recipes: dict[ForeignFile, ImportedRecipe | None]
    # By slide id: the features that are already in memory
    arrays: dict[str, np.ndarray]
    unread: dict[ForeignFile, SlideError]


@command(ImportArguments, ImportSettings)
def import_features(settings: ImportArguments, context: Context) -> Outcome:
    """Copy features that another tool made into the workspace.

    `folder` holds the files of CLAM, TRIDENT or STAMP, or bare tensors. It may also be a table with an embedding for
    each slide, as a file or a DataFrame, or a dict from slide id to an array of [patches, features] or [features].
    """
    space = context.space
    if settings.name and settings.join:
        raise UsageError("--name keeps these slides apart, and --join adds them to the cohort. Leave one out.")
    outcome = Outcome(space.root / "features", next_command="wsipipe train --labels FILE")
    found = _find(settings.folder, outcome)
    coordinate_files = {file.slide_id: file.path for file, recipe in found.recipes.items() if recipe is None}
    sets = group_into_sets({file: recipe for file, recipe in found.recipes.items() if recipe}, settings)
    if not sets and not outcome.failed:
        raise WsipipeError(
            f"{found.source or 'What was given'} holds no features: no .h5 file with `features` or `feats`, and no .pt "
            "file. For a table of slide embeddings, name its file."
        )
    faulty = dict(found.unread)
    for recipe, widths in sets.items():
        coordinates = coordinate_files if recipe.tool == "CLAM" else {}
        importer = Importer(space, recipe, found.source, settings.join, coordinates, found.arrays)
        part = importer.run(widths, found.unread)
        faulty |= importer.faulty
        outcome.path = part.path if len(sets) == 1 else outcome.path
        outcome.done += part.done
        outcome.reused += part.reused
        outcome.failed |= part.failed
        outcome.lines += part.lines
        outcome.next_command = part.next_command or outcome.next_command
    set_aside_outdated(space, faulty, outcome)
    if not (outcome.done or outcome.reused):
        outcome.lines.append("Nothing could be imported.")
        outcome.next_command = None
    elif settings.name and len(sets) == 1:
        step = "wsipipe predict" if space.models() else "wsipipe train --labels FILE"
        outcome.next_command = f"{step} --features {shlex.quote(outcome.path.name)}"
    return outcome


def _find(given: object, outcome: Outcome) -> _Found:
    if isinstance(given, Mapping):
        arrays = {slide_id_in_cell(str(name)): np.asarray(array) for name, array in given.items()}
        if len(arrays) < len(given) or not all(name and name[0] != "." for name in arrays):
            raise UsageError("Each array needs a slide id of its own, which is not blank and starts with no dot.")
        return _in_memory(None, "Python", arrays, outcome)
    if is_data_frame(given):
        return _in_table(FrameSheet(given, "embeddings"), outcome)
    if not isinstance(given, str | os.PathLike):
        raise UsageError(
            f"import_features was given a {type(given).__name__}, which names no slides. Give a folder, a table, a "
            "DataFrame, or a dict from slide id to array."
        )
    path = Path(os.path.abspath(Path(given).expanduser()))  # noqa: PTH100
    if path.is_file() and path.suffix.lower() not in FEATURE_SUFFIXES:
        return _in_table(path, outcome)
    existing(given, "import", folder=True)
    return _in_folder(path, outcome)


def _in_folder(folder: Path, outcome: Outcome) -> _Found:
    """Slide embeddings beside patch features are passed over, so that `train` has one set to take."""
    unread: dict[ForeignFile, SlideError] = {}
    files = find_files(folder, outcome)
    recipes = dict(for_each_slide("Checking", files, lambda file: stated_recipe(file, unread), outcome))
    patch_folders = {file.path.parent for file, recipe in recipes.items() if recipe and not recipe.is_slide_level}
    embeddings = [file for file, recipe in recipes.items() if recipe and recipe.is_slide_level and patch_folders]
    for file in embeddings:
        del recipes[file]
        if file.path.parent in patch_folders:
            unread[file] = SlideError(
                f"{file.path} holds one vector, and the files beside it patches. Extract it again."
            )
            outcome.failed[file.slide_id] = str(unread[file])
    passed_over = sorted({file.path.parent for file in embeddings} - patch_folders)
    outcome.name_all("Slide embeddings were passed over; to use them, import their own folder", map(str, passed_over))
    return _Found(folder, recipes, {}, unread)


def _in_table(source: SheetSource, outcome: Outcome) -> _Found:
    table = read_embeddings(source)
    outcome.name_all("Columns that are not features, and were passed over", table.other_columns)
    return _in_memory(source if isinstance(source, Path) else None, "Table", table.embeddings, outcome)


def _in_memory(source: Path | None, tool: str, arrays: dict[str, np.ndarray], outcome: Outcome) -> _Found:
    def recipe_of(file: ForeignFile) -> ImportedRecipe | None:
        return recipe_of_shape(f"{file.slide_id} in {file.path}", arrays[file.slide_id].shape, tool)

    files = [ForeignFile(slide_id, source or Path("Python")) for slide_id in arrays]
    return _Found(source, dict(for_each_slide("Checking", files, recipe_of, outcome)), arrays, {})

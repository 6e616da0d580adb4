"""Finds another tool's feature files, and sorts them into feature sets."""

import os
from collections import Counter, defaultdict
from pathlib import Path

from msgspec.structs import replace

from wsipipe.errors import SlideError, UsageError
from wsipipe.names import FEATURE_SUFFIXES, slide_id_of
from wsipipe.recipes import ImportedRecipe
from wsipipe.settings import WORKSPACE_MARKER, ImportSettings
from wsipipe.steps.features.importer import ForeignFile
from wsipipe.user_files import Watchdog, regular_file_status
from wsipipe.workspace.foreign import recipe_of
from wsipipe.workspace.outcome import Outcome


def find_files(folder: Path, outcome: Outcome) -> list[ForeignFile]:
    """The feature files under `folder`, sorted. A folder that cannot be listed goes to `outcome.failed`."""

    def note(error: OSError) -> None:
        outcome.failed[error.filename] = f"The folder cannot be read ({error.strerror}). Check its permissions."

    files = []
    for root, folders, names in os.walk(folder, onerror=note, followlinks=True):
        folders[:] = [] if WORKSPACE_MARKER in names else [name for name in folders if not name.startswith(".")]
        paths = [Path(root, name) for name in names if not name.startswith(".")]
        files += [
            ForeignFile(slide_id_of(path.stem), path) for path in paths if path.suffix.lower() in FEATURE_SUFFIXES
        ]
    # CLAM stores each slide twice, and only its HDF5 file has the coordinates.
    twins = {(file.slide_id, file.path.parent.parent) for file in files if file.path.parent.name == "h5_files"}
    return sorted(
        file
        for file in files
        if file.path.parent.name != "pt_files" or (file.slide_id, file.path.parent.parent) not in twins
    )


def stated_recipe(file: ForeignFile, errors: dict[ForeignFile, SlideError]) -> ImportedRecipe | None:
    """As `recipe_of`, but safe on a stalled mount. A failure is also noted in `errors`."""

    def probe() -> None:
        regular_file_status(file.path)
        with file.path.open("rb") as stream:
            stream.read(1)

    try:
        Watchdog(file.path).read(probe)  # if HDF5 stalled on it, it would hold the lock that every other file needs
        return recipe_of(file.path)
    except SlideError as error:
        errors[file] = error
        raise


def group_into_sets(
    stated: dict[ForeignFile, ImportedRecipe], settings: ImportSettings
) -> dict[ImportedRecipe, dict[ForeignFile, int]]:
    """The files of each feature set, with their widths. A set has the width of most of its files."""
    named = sorted({recipe.encoder for recipe in stated.values()})
    if settings.encoder and named and not {"", settings.encoder.lower()} & set(map(str.lower, named)):
        raise UsageError(
            f"--encoder {settings.encoder} is for files that name none, and these name {', '.join(named)}. "
            "Leave it out, or use --name to keep them apart from other features."
        )
    sets: dict[ImportedRecipe, dict[ForeignFile, int]] = defaultdict(dict)
    for file, recipe in stated.items():
        encoder = recipe.encoder or settings.encoder or ""
        sets[replace(recipe, encoder=encoder, width=0, cohort=settings.name or "")][file] = recipe.width
    return {
        replace(recipe, width=Counter(widths.values()).most_common(1)[0][0]): widths for recipe, widths in sets.items()
    }

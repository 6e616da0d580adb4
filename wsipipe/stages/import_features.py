"""`wsipipe import`: take in features that another tool made."""

import os
import shlex
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from wsipipe.errors import SlideError, UsageError, WsipipeError
from wsipipe.names import FEATURE_SUFFIXES, slide_id_of
from wsipipe.reading import Watchdog, regular_file_status
from wsipipe.recipes import ImportedRecipe
from wsipipe.settings import WORKSPACE_MARKER, ImportSettings
from wsipipe.stages.context import PathLike, existing, open_workspace
from wsipipe.stages.importing import ForeignFile, Importer
from wsipipe.workspace.batch import Outcome, for_each_slide
from wsipipe.workspace.foreign import recipe_of


def _find_files(folder: Path, outcome: Outcome) -> list[ForeignFile]:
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


def _stated_recipe(file: ForeignFile, errors: dict[str, SlideError]) -> ImportedRecipe | None:
    def probe() -> None:
        regular_file_status(file.path)
        with file.path.open("rb") as stream:
            stream.read(1)

    try:
        Watchdog(file.path).read(probe)  # if HDF5 stalled on it, it would hold the lock that every other file needs
        return recipe_of(file.path)
    except SlideError as error:
        errors[file.slide_id] = error
        raise


def import_features(
    folder: PathLike, *, workspace: PathLike | None = None, config: PathLike | None = None, **options: Any
) -> Outcome:
    """Copy the feature files under `folder` into the workspace. `options` are ImportSettings."""
    space, configured = open_workspace(workspace, config)
    settings = configured.settings(ImportSettings, options)
    if settings.name and settings.join:
        raise UsageError("--name keeps these slides apart, and --join adds them to the cohort. Leave one out.")
    outcome = Outcome(space.root / "features", next_command="wsipipe train --labels FILE")
    source = Path(os.path.abspath(existing(os.fspath(folder), "import", folder=True)))  # noqa: PTH100
    unread: dict[str, SlideError] = {}
    files = _find_files(source, outcome)
    stated = dict(for_each_slide("Checking", files, lambda file: _stated_recipe(file, unread), outcome))
    coordinate_files = {file.slide_id: file.path for file, found in stated.items() if found is None}
    sets = _group({file: found for file, found in stated.items() if found}, settings)
    if not sets and not outcome.failed:
        raise WsipipeError(
            f"{folder} holds no patch features: no .h5 file with `features` or `feats`, and no .pt file."
        )
    for recipe, widths in sets.items():
        importer = Importer(space, recipe, source, settings.join, coordinate_files if recipe.tool == "CLAM" else {})
        part = importer.run(widths, unread)
        outcome.path = part.path if len(sets) == 1 else outcome.path
        outcome.done += part.done
        outcome.reused += part.reused
        outcome.failed |= part.failed
        outcome.lines += part.lines
        outcome.next_command = part.next_command or outcome.next_command
    if settings.name and len(sets) == 1:
        command = "wsipipe predict" if space.models() else "wsipipe train --labels FILE"
        outcome.next_command = f"{command} --features {shlex.quote(outcome.path.name)}"
    return outcome


def _group(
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

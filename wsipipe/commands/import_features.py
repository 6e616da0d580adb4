"""`wsipipe import`: take in features that another tool made."""

import os
import shlex
from dataclasses import dataclass
from pathlib import Path

from wsipipe.errors import SlideError, UsageError, WsipipeError
from wsipipe.settings import ImportSettings, PathLike
from wsipipe.steps.context import Context, Places, command, existing
from wsipipe.steps.features.foreign_files import find_files, group_into_sets, stated_recipe
from wsipipe.steps.features.importer import Importer
from wsipipe.workspace.batch import for_each_slide
from wsipipe.workspace.outcome import Outcome


@dataclass
class ImportArguments(ImportSettings, Places):
    """What `import_features` takes."""

    folder: PathLike


@command(ImportArguments, ImportSettings)
def import_features(settings: ImportArguments, context: Context) -> Outcome:
    """Copy the feature files of CLAM, TRIDENT or STAMP, or bare tensors, from under `folder` into the workspace."""
    space, folder = context.space, settings.folder
    if settings.name and settings.join:
        raise UsageError("--name keeps these slides apart, and --join adds them to the cohort. Leave one out.")
    outcome = Outcome(space.root / "features", next_command="wsipipe train --labels FILE")
    source = Path(os.path.abspath(existing(folder, "import", folder=True)))  # noqa: PTH100
    unread: dict[str, SlideError] = {}
    files = find_files(source, outcome)
    stated = dict(for_each_slide("Checking", files, lambda file: stated_recipe(file, unread), outcome))
    coordinate_files = {file.slide_id: file.path for file, found in stated.items() if found is None}
    sets = group_into_sets({file: found for file, found in stated.items() if found}, settings)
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
        step = "wsipipe predict" if space.models() else "wsipipe train --labels FILE"
        outcome.next_command = f"{step} --features {shlex.quote(outcome.path.name)}"
    return outcome

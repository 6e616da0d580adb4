"""`wsipipe export`: a copy of a model that can be released."""

import shlex
from pathlib import Path

from wsipipe.errors import DamagedModelError, WsipipeError
from wsipipe.names import name_as_text
from wsipipe.recipes import ImportedRecipe
from wsipipe.settings import WORKSPACE_MARKER, PathLike
from wsipipe.steps.context import open_workspace
from wsipipe.steps.disclosure import require_anonymous
from wsipipe.steps.inference.model import find_model
from wsipipe.steps.release import anonymous_card, encoder_and_licence, write_release
from wsipipe.workspace.files import atomic, read_json
from wsipipe.workspace.inventory import Inventory
from wsipipe.workspace.layout import Workspace
from wsipipe.workspace.models import (
    CARD_FILE,
    MODEL_CARD_FILE,
    NOVELTY_FILE,
    ModelCard,
    damaged_files,
    files_of,
    fold_path,
)
from wsipipe.workspace.outcome import Outcome


def export(
    model: PathLike | None = None, *, to: PathLike, workspace: PathLike | None = None, config: PathLike | None = None
) -> Outcome:
    """Write a model, given by name or folder, to the new folder `to`: with a model card, and without any id."""
    space, loaded = open_workspace(workspace, config)
    source, folder = find_model(space, loaded, model), Path(to).expanduser()
    source.require_cohort()
    home = next((Workspace(up) for up in source.folder.resolve().parents if (up / WORKSPACE_MARKER).exists()), space)
    if reason := Inventory(home).why_out_of_date(source.folder, source.card):
        raise WsipipeError(f"{source.folder} is out of date, as {reason}. Export it once it has been trained again.")
    require_anonymous(source.folder, source.card)
    card, public = source.card, anonymous_card(source.card)
    weights = [fold_path(source.folder, index).name for index in range(len(card.results))]
    if damaged := damaged_files(source.folder, [NOVELTY_FILE, *weights]):
        raise DamagedModelError(
            f"{source.folder / damaged[0]} is missing or damaged. Repeat the model's `wsipipe train`."
        )

    if read_json(folder / CARD_FILE, ModelCard) == public and not damaged_files(folder, files_of(public)):
        lines = [f"{folder} already holds this model."]
    elif folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise WsipipeError(f"--to {folder} is not empty, and what it holds would be released too. Name a new folder.")
    else:
        with atomic(folder.resolve()) as new:
            write_release(source, public, name_as_text(folder.resolve().name), new)
        lines = [f"Exported {source.name} to {folder}. It names no slide, patient or site."]
    encoder, licence = encoder_and_licence(card)
    lines.append(f"The licence of {encoder or 'the encoder'} may bind this model too: {licence or 'look it up'}")
    if card.recipe.aggregator:
        lines.append(f"It holds no code, so release your class {card.recipe.aggregator} with it.")
    lines.append(f"Read the model card, and add your study's details: {folder / MODEL_CARD_FILE}")
    slides = "" if isinstance(card.recipe.features, ImportedRecipe) else "SLIDES "
    sheet = " --labels SHEET" if card.recipe.covariates else ""
    return Outcome(folder, lines, next_command=f"wsipipe predict {slides}--model {shlex.quote(str(folder))}{sheet}")

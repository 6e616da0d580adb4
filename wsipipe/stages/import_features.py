"""`wsipipe import`: take in features that another tool made."""

import hashlib
import os
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from wsipipe.errors import SlideError, WsipipeError
from wsipipe.recipes import ImportedRecipe, digest
from wsipipe.resources import cpu_allowance
from wsipipe.settings import WORKSPACE_MARKER, ImportSettings
from wsipipe.slides.discovery import slide_id_of
from wsipipe.stages.context import PathLike, existing, open_workspace
from wsipipe.stages.intake import fingerprint_of
from wsipipe.workspace.arrays import read_header
from wsipipe.workspace.batch import Outcome, for_each_slide
from wsipipe.workspace.foreign import read_foreign, recipe_of
from wsipipe.workspace.layout import Workspace
from wsipipe.workspace.records import FeatureHeader
from wsipipe.workspace.results import ResultFolder


class _File(NamedTuple):
    slide_id: str
    path: Path


def _find_files(folder: Path) -> list[_File]:
    files = []
    for root, folders, names in os.walk(folder.absolute(), followlinks=True):
        folders[:] = [] if WORKSPACE_MARKER in names else [name for name in folders if not name.startswith(".")]
        paths = [Path(root, name) for name in names if not name.startswith(".")]
        files += [
            _File(slide_id_of(path.stem), path) for path in paths if path.suffix.lower() in (".h5", ".hdf5", ".pt")
        ]
    # CLAM stores each slide twice, and only its HDF5 file has the coordinates.
    twins = {(file.slide_id, file.path.parent.parent) for file in files if file.path.parent.name == "h5_files"}
    return sorted(
        file
        for file in files
        if file.path.parent.name != "pt_files" or (file.slide_id, file.path.parent.parent) not in twins
    )


def import_features(
    folder: PathLike, *, workspace: PathLike | None = None, config: PathLike | None = None, **options: Any
) -> Outcome:
    """Copy the feature files under `folder` into the workspace. `options` are ImportSettings."""
    space, configured = open_workspace(workspace, config)
    settings = configured.settings(ImportSettings, options)
    outcome = Outcome(space.root / "features", next_command="wsipipe train --labels FILE")
    files = _find_files(existing(os.fspath(folder), "import", folder=True))
    stated = dict(for_each_slide("Checking", files, lambda file: recipe_of(file.path), outcome))
    others = {file.slide_id: file.path for file, recipe in stated.items() if recipe is None}
    sets: dict[ImportedRecipe, dict[_File, int]] = defaultdict(dict)
    for file, recipe in stated.items():
        if recipe:
            sets[replace(recipe, encoder=recipe.encoder or settings.encoder or "", width=0)][file] = recipe.width
    if not sets and not outcome.failed:
        raise WsipipeError(
            f"{folder} holds no patch features: no .h5 file with `features` or `feats`, and no .pt file."
        )
    unread = dict(outcome.failed)
    for recipe, widths in sets.items():
        usual = replace(recipe, width=Counter(widths.values()).most_common(1)[0][0])
        part = _import_set(space, usual, widths, others, unread)
        outcome.path = part.path if len(sets) == 1 else outcome.path
        outcome.done += part.done
        outcome.reused += part.reused
        outcome.failed |= part.failed
        outcome.lines.append(f"Slides: {part.tally()}. {recipe.tool} features of width {usual.width:,} in {part.path}")
    return outcome


def _import_set(
    space: Workspace, recipe: ImportedRecipe, widths: dict[_File, int], others: dict[str, Path], unread: dict[str, str]
) -> Outcome:
    features = ResultFolder(space.declare(recipe, "chosen"), FeatureHeader)
    first_paths: dict[str, Path] = {}
    for slide_id, path in widths:
        if (first := first_paths.setdefault(slide_id, path)).resolve() != path.resolve():
            raise WsipipeError(
                f"{first} and {path} are both slide {slide_id!r}. Import one folder at a time, with --encoder NAME."
            )

    def copy(file: _File) -> bool:
        if widths[file] != recipe.width:
            raise SlideError(
                f"{file.path} has {widths[file]} features a patch, and the others {recipe.width}. Extract it again."
            )
        patches_path = others.get(file.slide_id) if recipe.tool == "CLAM" else None
        key = digest(features.folder.name, fingerprint_of(file.path), patches_path and fingerprint_of(patches_path))
        old = read_header(features.path(file.slide_id), FeatureHeader)
        if old and old.key == key:
            return True
        found = read_foreign(file.path, patches_path)
        content = hashlib.sha256(found.features.data).hexdigest()[:32]
        source = Path(str(old.made_with["source"])) if old and old.fingerprint != content else file.path
        if source.exists() and not source.samefile(file.path):
            raise SlideError(f"{file.path} would replace other features, from {source}. Name this set with --encoder.")
        header = FeatureHeader(
            key=key,
            patch_count=len(found.features),
            patch_size_level0=found.patch_size_level0,
            patch_size_um=found.patch_size_um,
            fingerprint=content,
            width=recipe.width,
            made_with={"source": os.fsencode(file.path).decode(errors="replace")},
        )
        features.write(file.slide_id, header, {"features": found.features, **found.places})
        return False

    outcome = Outcome(features.folder, failed={name: why for name, why in unread.items() if name not in first_paths})
    for file, reused in for_each_slide("Importing", list(widths), copy, outcome, cpu_allowance()):
        outcome.count(file.slide_id, reused=reused)
    for slide_id, reason in outcome.failed.items():
        features.write_failure(slide_id, reason)
    return outcome

"""Copies another tool's files into one feature set, without ever losing the features that are there."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from wsipipe.errors import ReadError, SlideError, WsipipeError
from wsipipe.recipes import ImportedRecipe, digest
from wsipipe.resources import cpu_allowance
from wsipipe.slides.fingerprint import Stamp, require_stamp, stamp
from wsipipe.steps.features.encoder_match import LEAST_WIDTH, are_of_another_encoder, sample_patches
from wsipipe.user_files import Watchdog
from wsipipe.workspace.arrays import checksum, read_arrays
from wsipipe.workspace.batch import for_each_slide
from wsipipe.workspace.features import FeatureSet
from wsipipe.workspace.files import Stored, read_json, write_json
from wsipipe.workspace.foreign import ForeignFeatures, as_float16, read_foreign
from wsipipe.workspace.headers import FeatureHeader
from wsipipe.workspace.layout import REPLACED, Workspace
from wsipipe.workspace.models import CARD_FILE, ModelCard
from wsipipe.workspace.outcome import Outcome
from wsipipe.workspace.records import path_hints
from wsipipe.workspace.retiring import drop_rows_of_slides

# Two slides can by chance have the same few patches, such as blank ones.
_PATCHES_THAT_IDENTIFY = 4


class ForeignFile(NamedTuple):
    """Another tool's file for one slide."""

    slide_id: str
    path: Path


class _Source(Stored, frozen=True):
    """A file as it was when it gave the features with this key."""

    stamps: list[Stamp]
    key: str


class Importer:
    """One run of `import`, for one feature set.

    `source` is the folder or the table, and None for arrays from Python. `coordinate_files` are CLAM's, and `arrays`
    the features that are already in memory, both by slide id.
    """

    def __init__(
        self,
        space: Workspace,
        recipe: ImportedRecipe,
        source: Path | None,
        join: bool | None,
        coordinate_files: Mapping[str, Path],
        arrays: Mapping[str, np.ndarray],
    ) -> None:
        self._space, self._recipe, self._source = space, recipe, source
        self._join, self._coordinate_files, self._arrays = join, coordinate_files, arrays
        # A set with a name of its own is used only when it is asked for.
        space.declare(recipe, "derived" if recipe.cohort else "chosen")
        self._set = FeatureSet(space, recipe)
        self._results = self._set.results
        self._stored = self._set.imported_headers()
        self._replaced: list[str] = []
        self._outside: list[str] = []
        # The files whose features could not be used
        self.faulty: dict[ForeignFile, SlideError] = {}

    def run(self, widths: Mapping[ForeignFile, int], unread: Mapping[ForeignFile, SlideError]) -> Outcome:
        """`unread` holds the errors of files that may have belonged to this set."""
        paths: dict[str, Path] = {}
        for slide_id, path in widths:
            if (first := paths.setdefault(slide_id, path)) != path and first.resolve() != path.resolve():
                raise WsipipeError(
                    f"{first} and {path} are both slide {slide_id!r}. Import one folder at a time, with --name NAME."
                )
        joins = self._join
        if joins is None:
            joins = paths.keys() <= self._stored.keys() or self._is_the_cohorts_source(paths)
        changed = {file for file in widths if not self._is_unchanged(file)}
        refused = self._of_another_encoder(sorted(file for file in changed if widths[file] == self._recipe.width))

        def copy(file: ForeignFile) -> bool:
            try:
                return self._copy(file, widths[file], file in changed, joins)
            except SlideError as error:
                self._results.write_failure(file.slide_id, error)
                self.faulty[file] = error
                raise

        outcome = Outcome(self._results.folder, failed={file.slide_id: reason for file, reason in refused.items()})
        accepted = [file for file in widths if file not in refused]
        for file, reused in for_each_slide("Importing", accepted, copy, outcome, cpu_allowance()):
            outcome.count(file.slide_id, reused=reused)
        for file, error in unread.items():
            if file.slide_id not in paths:
                outcome.failed[file.slide_id] = self._results.write_failure(file.slide_id, error)
        drop_rows_of_slides(self._space, self._replaced)
        self._describe(outcome)
        return outcome

    def _read(self, file: ForeignFile) -> ForeignFeatures:
        if file.slide_id in self._arrays:
            return ForeignFeatures(as_float16(f"{file.slide_id} in {file.path}", self._arrays[file.slide_id]), {})
        return Watchdog(file.path).read(partial(read_foreign, file.path, self._coordinate_files.get(file.slide_id)))

    def _stamps(self, file: ForeignFile) -> list[Stamp]:
        return [stamp(path) for path in (file.path, self._coordinate_files.get(file.slide_id)) if path]

    def _is_unchanged(self, file: ForeignFile) -> bool:
        """Whether the stored features came from this file as it is now. Those in memory are compared instead."""
        if file.slide_id in self._arrays or file.slide_id not in self._stored:
            return False
        seen = read_json(_source_note(self._space, self._set, file), _Source)
        with suppress(SlideError):
            return seen is not None and (seen.key, seen.stamps) == (self._stored[file.slide_id].key, self._stamps(file))
        return False

    def _of_another_encoder(self, files: list[ForeignFile]) -> dict[ForeignFile, str]:
        """With the reason. Each folder is compared with the slides that stay in the set, or else with the largest."""
        if self._recipe.encoder or self._recipe.width < LEAST_WIDTH or not files:
            return {}
        by_folder = defaultdict(list)
        for file in files:
            by_folder[file.path if self._arrays else file.path.parent].append(file)
        folders = sorted(by_folder, key=lambda folder: -len(by_folder[folder]))
        renewed = {file.slide_id for file in files if is_source_of(self._space, self._set, file)}
        if staying := sorted(self._stored.keys() - renewed):
            known = sample_patches(staying, lambda name: read_arrays(self._results.path(name), "features")["features"])
            where = self._results.folder
        else:
            where = folders.pop(0)
            known = sample_patches(by_folder[where] if folders else [], lambda file: self._read(file).features)
        refused: dict[ForeignFile, str] = {}
        for folder in folders:
            if are_of_another_encoder(known, sample_patches(by_folder[folder], lambda file: self._read(file).features)):
                reason = (
                    f"The features in {folder} are unrelated to those in {where}, so another encoder made them. Import "
                    "each folder with --encoder NAME. Folders that are given one name join one set."
                )
                refused |= dict.fromkeys(by_folder[folder], reason)
        return refused

    def _describe(self, outcome: Outcome) -> None:
        tool, width = self._recipe.tool, self._recipe.width
        kind = "slide embeddings" if self._recipe.is_slide_level else "features"
        outcome.lines.append(f"Slides: {outcome.tally()}. {tool} {kind} of width {width:,} in {outcome.path}")
        outcome.name_all(
            f"Their files had changed; the earlier features are in {outcome.path / REPLACED}", sorted(self._replaced)
        )
        outcome.name_all("For prediction only; import them with --join to train on them", sorted(self._outside))
        outcome.next_command = "wsipipe predict" if self._outside else None

    def _is_the_cohorts_source(self, paths: Mapping[str, Path]) -> bool:
        """Once a model has been trained on a set, slides from elsewhere are taken to be for that model to score."""
        cards = (read_json(self._space.model_folder(name) / CARD_FILE, ModelCard) for name in self._space.models())
        trained = [card.cohort.slide_ids for card in cards if card and card.recipe.features == self._recipe]
        cohort = {name: header for name, header in self._stored.items() if header.in_cohort}
        if not (trained and cohort):  # the features that a model was trained on may have been cleared away
            return not trained or any(2 * len(paths.keys() & slide_ids) > len(slide_ids) for slide_ids in trained)
        source = self._source and path_hints(self._space, self._source)[0]
        if source and any(Path(str(header.made_with["source"])).is_relative_to(source) for header in cohort.values()):
            return True
        shared = cohort.keys() & paths.keys()
        if 2 * len(shared) <= len(cohort):
            return False
        sample = min(shared)
        with suppress(SlideError):  # the cohort's folder may have moved
            features = self._read(ForeignFile(sample, paths[sample])).features
            return self._fingerprint(sample, features) == cohort[sample].fingerprint
        return False

    def _copy(self, file: ForeignFile, width: int, has_changed: bool, new_ones_join: bool) -> bool:
        """Return whether the stored features were already those of the file."""
        if width != self._recipe.width:
            raise SlideError(
                f"{file.path} has {width} features a patch, and the others {self._recipe.width}. Extract it again."
            )
        slide_id, old = file.slide_id, self._stored.get(file.slide_id)
        in_cohort = old.in_cohort if old and self._join is None else new_ones_join
        if not in_cohort:
            self._outside.append(slide_id)
        is_sound = bool(old and old.in_cohort == in_cohort and self._results.is_intact(slide_id, old))
        if is_sound and not has_changed:
            return True

        stamps = [] if slide_id in self._arrays else self._stamps(file)
        found = self._read(file)
        if stamps:
            require_stamp(file.path, stamps[0])
        arrays = {"features": found.features, **found.places}
        checksums = {name: checksum(array) for name, array in arrays.items()}
        header = FeatureHeader(
            key=digest(self._results.folder.name, checksums, found.patch_size_level0, found.patch_size_um),
            patch_count=len(found.features),
            patch_size_level0=found.patch_size_level0,
            patch_size_um=found.patch_size_um,
            checksums=checksums,
            fingerprint=self._fingerprint(slide_id, found.features),
            width=width,
            made_with={"source": path_hints(self._space, file.path)[0] if self._source else str(file.path)},
            slide_id=slide_id,
            in_cohort=in_cohort,
        )
        is_same = old is not None and self._holds_the_same(old, header)
        if old and is_same:
            header = replace(header, key=old.key, fingerprint=old.fingerprint)
        elif old:
            self._make_room(
                file, old, old.fingerprint == header.fingerprint or is_source_of(self._space, self._set, file)
            )
        if not (is_same and is_sound):
            self._results.write(slide_id, header, arrays)
        if stamps:
            write_json(_source_note(self._space, self._set, file), _Source(stamps, header.key))
        return is_same and is_sound

    def _holds_the_same(self, old: FeatureHeader, new: FeatureHeader) -> bool:
        checksums = old.checksums
        with suppress(SlideError):  # format 1 stored none
            path = self._results.path(new.slide_id)
            checksums = checksums or {
                name: checksum(array) for name, array in read_arrays(path, *new.checksums).items()
            }
        sizes = [(header.patch_size_level0, header.patch_size_um) for header in (old, new)]
        return checksums == new.checksums and sizes[0] == sizes[1]

    def _make_room(self, file: ForeignFile, old: FeatureHeader, is_same_slide: bool) -> None:
        path = self._results.path(file.slide_id)
        if not is_same_slide:
            raise SlideError(
                f"{file.path} would replace other features, from {old.made_with['source']}. Give another cohort a "
                f"--name, and another encoder an --encoder; to replace them, delete {path}."
            )
        self._set.set_aside(file.slide_id, old)
        self._replaced.append(file.slide_id)

    def _fingerprint(self, slide_id: str, features: np.ndarray) -> str:
        """Equal for copies of one slide. A bag with too few different patches to tell is known by its id as well."""
        content, distinct = hashlib.sha256(features.data).hexdigest()[:32], set()
        for patch in features.ravel() if self._recipe.is_slide_level else features:
            distinct.add(patch.tobytes())
            if len(distinct) == _PATCHES_THAT_IDENTIFY:
                return content
        return digest(content, slide_id)


def _source_note(space: Workspace, features: FeatureSet, file: ForeignFile) -> Path:
    return features.folder / ".sources" / f"{digest(path_hints(space, file.path)[1])}.json"


def is_source_of(space: Workspace, features: FeatureSet, file: ForeignFile) -> bool:
    """Whether the set's features of this slide came from the file at this path, whatever it holds now."""
    if (stored := features.file(file.slide_id, verify=False)) is None:
        return False
    if stored.header.made_with["source"] == path_hints(space, file.path)[0]:
        return True
    seen = read_json(_source_note(space, features, file), _Source)
    return seen is not None and seen.key == stored.header.key


def set_aside_outdated(space: Workspace, faulty: Mapping[ForeignFile, SlideError], outcome: Outcome) -> None:
    """A file that was made again and is now unusable must not live on in the features that it once gave."""
    recipes = (file.recipe for file in space.feature_sets().values())
    sets = [FeatureSet(space, recipe) for recipe in recipes if isinstance(recipe, ImportedRecipe)]
    unusable = [file for file, error in faulty.items() if not isinstance(error, ReadError)]
    outdated = [(features, file) for features in sets for file in unusable if is_source_of(space, features, file)]
    slide_ids = [file.slide_id for _, file in outdated]
    drop_rows_of_slides(space, slide_ids)
    for features, file in outdated:
        features.results.write_failure(file.slide_id, faulty[file])
        if stored := features.file(file.slide_id, verify=False):
            features.set_aside(file.slide_id, stored.header)
    outcome.name_all("Their files no longer import, so their earlier features were moved to .replaced", slide_ids)

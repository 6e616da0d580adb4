"""Copies another tool's files into one feature set, without ever losing the features that are there."""

import hashlib
import shutil
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from wsipipe.errors import SlideError, WsipipeError
from wsipipe.names import file_name
from wsipipe.recipes import ImportedRecipe, digest
from wsipipe.resources import cpu_allowance
from wsipipe.slides.fingerprint import Stamp, require_stamp, stamp
from wsipipe.user_files import Watchdog
from wsipipe.workspace.arrays import checksum, read_arrays
from wsipipe.workspace.batch import for_each_slide
from wsipipe.workspace.features import FeatureSet
from wsipipe.workspace.files import Stored, atomic, read_json, write_json
from wsipipe.workspace.foreign import read_foreign
from wsipipe.workspace.headers import FeatureHeader
from wsipipe.workspace.layout import Workspace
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
    """One run of `import`, for one feature set. `coordinate_files` are CLAM's, by slide id."""

    def __init__(
        self,
        space: Workspace,
        recipe: ImportedRecipe,
        folder: Path,
        join: bool | None,
        coordinate_files: Mapping[str, Path],
    ) -> None:
        self._space, self._recipe, self._folder = space, recipe, folder
        self._join, self._coordinate_files = join, coordinate_files
        # A set with a name of its own is used only when it is asked for.
        space.declare(recipe, "derived" if recipe.cohort else "chosen")
        self._set = FeatureSet(space, recipe)
        self._results = self._set.results
        self._replaced: list[str] = []
        self._outside: list[str] = []

    def run(self, widths: Mapping[ForeignFile, int], unread: Mapping[str, SlideError]) -> Outcome:
        """`unread` holds the errors of files that may have belonged to this set."""
        paths: dict[str, Path] = {}
        for slide_id, path in widths:
            if (first := paths.setdefault(slide_id, path)) != path and first.resolve() != path.resolve():
                raise WsipipeError(
                    f"{first} and {path} are both slide {slide_id!r}. Import one folder at a time, with --name NAME."
                )
        stored = {name: file.header for name, file in self._set.imported(verify=False).items() if file}
        joins = self._join
        if joins is None:
            joins = paths.keys() <= stored.keys() or self._is_the_cohorts_folder(stored, paths)

        def copy(file: ForeignFile) -> bool:
            try:
                return self._copy(file, widths[file], stored.get(file.slide_id), joins)
            except SlideError as error:
                self._results.write_failure(file.slide_id, error)
                raise

        outcome = Outcome(self._results.folder)
        for file, reused in for_each_slide("Importing", list(widths), copy, outcome, cpu_allowance()):
            outcome.count(file.slide_id, reused=reused)
        for slide_id in unread.keys() - paths.keys():
            outcome.failed[slide_id] = self._results.write_failure(slide_id, unread[slide_id])
        drop_rows_of_slides(self._space, self._replaced)
        self._describe(outcome)
        return outcome

    def _describe(self, outcome: Outcome) -> None:
        tool, width = self._recipe.tool, self._recipe.width
        outcome.lines.append(f"Slides: {outcome.tally()}. {tool} features of width {width:,} in {outcome.path}")
        outcome.name_all(
            f"Their files had changed; the earlier features are in {outcome.path / '.replaced'}", sorted(self._replaced)
        )
        outcome.name_all("For prediction only; import them with --join to train on them", sorted(self._outside))
        outcome.next_command = "wsipipe predict" if self._outside else None

    def _is_the_cohorts_folder(self, stored: Mapping[str, FeatureHeader], paths: Mapping[str, Path]) -> bool:
        """Once a model has been trained on a set, slides from elsewhere are taken to be for that model to score."""
        cards = (read_json(self._space.model_folder(name) / CARD_FILE, ModelCard) for name in self._space.models())
        if not any(card and card.recipe.features == self._recipe for card in cards):
            return True
        folder = path_hints(self._space, self._folder)[0]
        cohort = {name: header for name, header in stored.items() if header.in_cohort}
        if any(Path(str(header.made_with["source"])).is_relative_to(folder) for header in cohort.values()):
            return True
        shared = cohort.keys() & paths.keys()
        if 2 * len(shared) <= len(cohort):
            return False
        sample = min(shared)
        return self._has_moved(sample, cohort[sample], paths[sample])

    def _has_moved(self, slide_id: str, header: FeatureHeader, path: Path) -> bool:
        with suppress(SlideError):
            return _fingerprint(slide_id, read_foreign(path, None).features) == header.fingerprint
        return False

    def _copy(self, file: ForeignFile, width: int, old: FeatureHeader | None, new_ones_join: bool) -> bool:
        """Return whether the stored features were already those of the file."""
        if width != self._recipe.width:
            raise SlideError(
                f"{file.path} has {width} features a patch, and the others {self._recipe.width}. Extract it again."
            )
        slide_id, (absolute, relative) = file.slide_id, path_hints(self._space, file.path)
        coordinates = self._coordinate_files.get(slide_id)
        stamps = [stamp(path) for path in (file.path, coordinates) if path]
        note = self._results.folder / ".sources" / f"{digest(relative)}.json"
        seen = read_json(note, _Source)
        in_cohort = old.in_cohort if old and self._join is None else new_ones_join
        if not in_cohort:
            self._outside.append(slide_id)
        is_sound = bool(old and old.in_cohort == in_cohort and self._results.is_intact(slide_id, old))
        if old and is_sound and seen and (seen.stamps, seen.key) == (stamps, old.key):
            return True

        found = Watchdog(file.path).read(partial(read_foreign, file.path, coordinates))
        require_stamp(file.path, stamps[0])
        arrays = {"features": found.features, **found.places}
        checksums = {name: checksum(array) for name, array in arrays.items()}
        header = FeatureHeader(
            key=digest(self._results.folder.name, checksums, found.patch_size_level0, found.patch_size_um),
            patch_count=len(found.features),
            patch_size_level0=found.patch_size_level0,
            patch_size_um=found.patch_size_um,
            checksums=checksums,
            fingerprint=_fingerprint(slide_id, found.features),
            width=width,
            made_with={"source": absolute},
            slide_id=slide_id,
            in_cohort=in_cohort,
        )
        is_same = old is not None and self._holds_the_same(old, header)
        if old and is_same:
            header = replace(header, key=old.key, fingerprint=old.fingerprint)
        elif old:
            is_its_source = old.made_with["source"] == absolute or (seen is not None and seen.key == old.key)
            self._make_room(file, old, is_its_source or old.fingerprint == header.fingerprint)
        if not (is_same and is_sound):
            self._results.write(slide_id, header, arrays)
        write_json(note, _Source(stamps, header.key))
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
        with atomic(path.parent / ".replaced" / file_name(file.slide_id, f"-{old.key[:8]}.h5")) as kept:
            shutil.copy2(path, kept)
        self._replaced.append(file.slide_id)


def _fingerprint(slide_id: str, features: np.ndarray) -> str:
    """Equal for copies of one slide. A bag with too few different patches to tell is known by its id as well."""
    content, distinct = hashlib.sha256(features.data).hexdigest()[:32], set()
    for patch in features:
        distinct.add(patch.tobytes())
        if len(distinct) == _PATCHES_THAT_IDENTIFY:
            return content
    return digest(content, slide_id)

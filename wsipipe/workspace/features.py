"""Which slides of a feature set have features, and why the others have none."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from wsipipe.names import file_name
from wsipipe.recipes import AnyFeatureRecipe, ImportedRecipe, digest
from wsipipe.workspace.files import stems
from wsipipe.workspace.headers import FeatureHeader, GridHeader
from wsipipe.workspace.layout import REPLACED, Workspace
from wsipipe.workspace.records import SlideRecord
from wsipipe.workspace.result_folder import Failure, ResultFolder, grid_results

NOT_EXTRACTED = "not extracted yet"
_KEY_DIGITS = 8


class FeatureFile(NamedTuple):
    """A slide's stored features."""

    path: Path
    header: FeatureHeader


class Obstacle(NamedTuple):
    """Why a slide has no features. One that `is_waiting` should have them, and may get them on the next try."""

    reason: str
    is_waiting: bool


class FeatureAccount(NamedTuple):
    """By slide id: the files that there are, and why the other slides have none."""

    files: dict[str, FeatureFile]
    obstacles: dict[str, Obstacle]


def features_key(keys: Iterable[str]) -> str:
    """One key for the features of a whole cohort, in order."""
    return digest(list(keys))


class FeatureSet:
    """The features in one recipe's folder. A header is read once, so keep one of these only for a single job."""

    def __init__(self, workspace: Workspace, recipe: AnyFeatureRecipe) -> None:
        self._workspace, self.recipe = workspace, recipe
        self.results = ResultFolder(workspace.folder(recipe), FeatureHeader)
        self.folder, self.is_imported = self.results.folder, isinstance(recipe, ImportedRecipe)
        self._headers: dict[str, FeatureHeader] = {}

    def file(self, slide_id: str, record: SlideRecord | None = None, *, verify: bool = True) -> FeatureFile | None:
        """Extracted features must match `record`, if it is given. Imported ones are known by their id alone."""
        key = record.key(self.folder) if record and not self.is_imported else None
        header = self._headers.get(slide_id)
        if header is None or key not in (None, header.key):
            header = self.results.header(slide_id, key)
        if header is None or (verify and not self.results.is_intact(slide_id, header)):
            return None
        self._headers[slide_id] = header
        return FeatureFile(self.results.path(slide_id), header)

    def set_aside(self, slide_id: str, header: FeatureHeader) -> None:
        """Move a slide's stored features to `.replaced`, where nothing takes them for current."""
        kept = self.folder / REPLACED / file_name(slide_id, f"-{header.key[:_KEY_DIGITS]}.h5")
        kept.parent.mkdir(exist_ok=True)
        with suppress(FileNotFoundError):  # another run has just done so
            self.results.path(slide_id).replace(kept)

    def kept_copies(self, slide_id: str) -> list[Path]:
        """The slide's files in `.replaced`, which is listed once."""
        ending = f"-{'0' * _KEY_DIGITS}.h5"
        return self._kept.get(file_name(slide_id, ending)[: -len(ending)], [])

    @cached_property
    def _kept(self) -> dict[str, list[Path]]:
        kept = defaultdict(list)
        for path in sorted((self.folder / REPLACED).glob("*-*.h5")):
            kept[path.name.rpartition("-")[0]].append(path)
        return kept

    def imported(self, *, verify: bool = True) -> dict[str, FeatureFile | None]:
        """Every slide's file, or None if it is damaged."""
        found = {name: self.file(name, verify=verify) for name in stems(self.folder, ".h5")}
        return {(file and file.header.slide_id) or name: file for name, file in found.items()}

    def imported_headers(self) -> dict[str, FeatureHeader]:
        """By slide id, of the files whose headers can be read. Their contents are not checked."""
        return {slide_id: file.header for slide_id, file in self.imported(verify=False).items() if file}

    def account(self, records: list[SlideRecord], *, verify: bool = True) -> FeatureAccount:
        """Every slide of the cohort `records`, or every imported one."""
        if isinstance(self.recipe, ImportedRecipe):
            return self._account_for_imported(verify)
        tilings = [self.recipe.tiling, *(file.recipe for file in self._workspace.tilings().values())]
        grids = [grid_results(self._workspace.folder(tiling)) for tiling in tilings]
        account = FeatureAccount({}, {})
        for record in records:
            if file := self.file(record.slide_id, record, verify=verify):
                account.files[record.slide_id] = file
            else:
                failure = self.results.failure(record)
                account.obstacles[record.slide_id] = _obstacle(failure) if failure else tiling_obstacle(grids, record)
        return account

    def _account_for_imported(self, verify: bool) -> FeatureAccount:
        account = FeatureAccount({}, {name: _obstacle(failure) for name, failure in self.results.failures().items()})
        for slide_id, file in self.imported(verify=verify).items():
            if file:
                account.files[slide_id] = file
                account.obstacles.pop(slide_id, None)
            else:
                account.obstacles[slide_id] = Obstacle(
                    f"{self.results.path(slide_id)} is damaged; import it again", True
                )
        return account


def _obstacle(failure: Failure) -> Obstacle:
    return Obstacle(failure.reason, failure.may_pass)


def tiling_obstacle(tilings: list[ResultFolder[GridHeader]], record: SlideRecord) -> Obstacle:
    """Why a slide has no features, going by the first of the tilings that has tried it."""
    if not record.paths[0]:
        return Obstacle("its record in the workspace is damaged; run `wsipipe tile` on it again", True)
    for grids in tilings:
        if header := grids.current(record):
            return Obstacle(NOT_EXTRACTED, True) if header.patch_count else Obstacle("it has no patches", False)
        if failure := grids.failure(record):
            return _obstacle(failure)
    return Obstacle(NOT_EXTRACTED, True)

"""Which slides of a feature set have features, and why the others have none."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from wsipipe.recipes import AnyFeatureRecipe, ImportedRecipe, digest
from wsipipe.workspace.arrays import read_header
from wsipipe.workspace.files import stems
from wsipipe.workspace.layout import Workspace
from wsipipe.workspace.records import FeatureHeader, SlideRecord, TileHeader
from wsipipe.workspace.results import ResultFolder

AWAITS_EXTRACTION = "not extracted yet"


class FeatureFile(NamedTuple):
    path: Path
    header: FeatureHeader


def features_key(files: Iterable[FeatureFile]) -> str:
    return digest([file.header.key for file in files])


class FeatureSet:
    def __init__(self, workspace: Workspace, recipe: AnyFeatureRecipe) -> None:
        self._workspace, self.recipe = workspace, recipe
        self._results = ResultFolder(workspace.folder(recipe), FeatureHeader)
        self.folder = self._results.folder

    def file(self, slide_id: str, record: SlideRecord | None = None) -> FeatureFile | None:
        """Extracted features must match `record`, if it is given. Imported ones are known by their id alone."""
        path = self._results.path(slide_id)
        key = record.key(self.folder) if record and not isinstance(self.recipe, ImportedRecipe) else None
        header = read_header(path, FeatureHeader, key)
        return FeatureFile(path, header) if header else None

    def account(self, records: list[SlideRecord]) -> tuple[dict[str, FeatureFile], dict[str, str]]:
        """Every slide of the cohort `records`, or every imported one: its file, or the reason that it has none."""
        if isinstance(self.recipe, ImportedRecipe):
            found = {slide_id: self.file(slide_id) for slide_id in stems(self.folder, ".h5")}
            reasons = {slide_id: f"{self._results.path(slide_id)} is damaged; import it again" for slide_id in found}
            reasons |= self._results.failures()
            files = {slide_id: file for slide_id, file in found.items() if file}
            return files, {slide_id: reason for slide_id, reason in reasons.items() if slide_id not in files}
        tilings = [self.recipe.tiling, *(file.recipe for file in self._workspace.tilings().values())]
        tiles = [ResultFolder(self._workspace.folder(tiling), TileHeader) for tiling in tilings]
        files, reasons = {}, {}
        for record in records:
            if file := self.file(record.slide_id, record):
                files[record.slide_id] = file
            else:
                reasons[record.slide_id] = self._results.failure(record) or _tiling_obstacle(tiles, record)
        return files, reasons


def _tiling_obstacle(tilings: list[ResultFolder[TileHeader]], record: SlideRecord) -> str:
    for tiles in tilings:
        if header := tiles.fresh(record):
            return AWAITS_EXTRACTION if header.patch_count else "no tissue was found"
        if reason := tiles.failure(record):
            return reason
    return AWAITS_EXTRACTION

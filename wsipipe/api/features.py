"""`open_features`: a workspace's bags, by slide id."""

import logging
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from wsipipe.cohort.labels import load_cohort, read_label_sheet
from wsipipe.results import counted
from wsipipe.settings import Config, PathLike, SheetLike, TrainSettings
from wsipipe.steps.context import open_workspace
from wsipipe.steps.labelling import find_sheet, target_of
from wsipipe.steps.selection import choose_features
from wsipipe.views.summary import exclusion_lines
from wsipipe.workspace.arrays import read_arrays
from wsipipe.workspace.features import FeatureAccount, FeatureFile, FeatureSet, Obstacle
from wsipipe.workspace.inventory import Inventory
from wsipipe.workspace.outcome import some_of
from wsipipe.workspace.records import VARIANT_SUFFIX, cohort_records

if TYPE_CHECKING:
    from wsipipe.api.dataset import BagDataset

log = logging.getLogger(__name__)


class Bag:
    """One slide's patches. Each array is read when it is first used, and checked against its checksum."""

    def __init__(self, slide_id: str, file: FeatureFile) -> None:
        self.slide_id, self.path, self._header = slide_id, file.path, file.header
        # A patch's side in level-0 pixels, as `Slide.read_patches` takes it. None if imported files did not give it.
        self.patch_size_level0 = file.header.patch_size_level0

    def __len__(self) -> int:
        return self._header.patch_count

    def __repr__(self) -> str:
        return f"Bag({self.slide_id!r}: {len(self):,} × {self._header.width:,} features)"

    def _read(self, name: str) -> dict[str, np.ndarray]:
        return read_arrays(self.path, name, header=self._header)

    @cached_property
    def features(self) -> np.ndarray:
        """float16 [N, width]."""
        return self._read("features")["features"]

    @cached_property
    def coords(self) -> np.ndarray | None:
        """int64 [N, 2]: x and y of each patch's top left corner, in level-0 pixels. None if imported without."""
        return self._read("coords").get("coords")

    @cached_property
    def coords_um(self) -> np.ndarray | None:
        """[N, 2] in microns, which STAMP's files have in place of `coords`. Otherwise None."""
        return self._read("coords_um").get("coords_um")


class Bags(Mapping[str, Bag]):
    """The bags of one feature set, by slide id. It keeps no features in memory and no file open."""

    def __init__(self, features: FeatureSet, inventory: Inventory, config: Config) -> None:
        self.path: Path = features.folder
        self._space, self._config = inventory.space, config
        self._files, obstacles = _current_files(features, inventory)
        # Why each other slide of the cohort has no features
        self.missing = {slide_id: obstacle.reason for slide_id, obstacle in obstacles.items()}

    def __getitem__(self, slide_id: str) -> Bag:
        if slide_id in self._files:
            return Bag(slide_id, self._files[slide_id])
        if slide_id in self.missing:
            raise KeyError(f"{self.path} has no features of {slide_id}: {self.missing[slide_id]}")
        alike = get_close_matches(str(slide_id), self._files) or list(self._files)
        raise KeyError(f"{self.path} has no slide {slide_id!r}. Its ids are text, such as: {some_of(alike)}")

    def __contains__(self, slide_id: object) -> bool:
        return slide_id in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def __repr__(self) -> str:
        patch_count = sum(file.header.patch_count for file in self._files.values())
        return f"Bags({counted(len(self), 'slide')}, {patch_count:,} patches, in {self.path})"

    def dataset(
        self,
        labels: SheetLike | None = None,
        *,
        target: str | None = None,
        task: Literal["classification", "ordinal", "regression"] | None = None,
        order: str | list[str] | None = None,
        time: str | None = None,
        event: str | None = None,
        censored: str | None = None,
        positive: str | None = None,
        pool_patients: bool | None = None,
    ) -> "BagDataset":
        """A torch Dataset of the bags that a sheet labels. The arguments and their defaults are those of `train`."""
        from wsipipe.api.dataset import BagDataset  # imports torch

        given: dict[str, object] = {"labels": labels, "target": target, "task": task, "positive": positive}
        given |= {"time": time, "event": event, "censored": censored, "order": order, "pool_patients": pool_patients}
        settings = self._config.settings(TrainSettings, given)
        sheet = find_sheet(self._space, settings, cohort_records(self._space))
        fingerprints = {slide_id: file.header.fingerprint for slide_id, file in self._files.items()}
        predicted = target_of(settings)
        table = read_label_sheet(sheet, predicted, settings.headings)
        cohort = load_cohort(table, predicted, fingerprints, self.missing, pool_patients=settings.pool_patients)
        for line in exclusion_lines(cohort):
            log.warning("%s", line)
        return BagDataset(cohort, self._files)


def _current_files(features: FeatureSet, inventory: Inventory) -> FeatureAccount:
    """Features of a slide that has since been replaced are not offered."""
    if features.is_imported:
        return features.account([], verify=False)
    records = [record for record in inventory.records.values() if not record.slide_id.endswith(VARIANT_SUFFIX)]
    files, obstacles = features.account(records, verify=False)
    for slide_id in inventory.replaced & files.keys():
        del files[slide_id]
        obstacles[slide_id] = Obstacle("its file has changed since; run `wsipipe extract`", is_waiting=True)
    return FeatureAccount(files, {name: why for name, why in obstacles.items() if inventory.records[name].in_cohort})


def open_features(
    features: PathLike | None = None, *, workspace: PathLike | None = None, config: PathLike | None = None
) -> Bags:
    """Open a feature set by its name, its encoder's or its folder, or else the one that `train` would use."""
    folder = Path(features or "").expanduser()
    is_folder = folder.parent.name == "features" and folder.is_dir()
    space, loaded = open_workspace(folder.parent.parent if is_folder else workspace, config)
    name = folder.name if is_folder else str(features or "")
    bags = Bags(FeatureSet(space, choose_features(space, name, loaded)), Inventory(space), loaded)
    if bags.missing:
        log.warning("%s has no features of %s. `.missing` says why.", bags.path, some_of(sorted(bags.missing)))
    return bags

"""Labelled bags as a torch Dataset."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.utils.data import Dataset

from wsipipe.results import Cohort
from wsipipe.steps.labelling import target_array
from wsipipe.views.summary import cohort_lines
from wsipipe.workspace.bag_files import BagFiles
from wsipipe.workspace.features import FeatureFile


class BagDataset(Dataset[tuple[Tensor, Tensor]]):
    """An item is float32 features [N, width] and a label: an index into `classes`, a value, or (time, event) [2].

    N differs between bags, so a DataLoader needs `batch_size=None` or a `collate_fn`.
    """

    def __init__(self, cohort: Cohort, files: Mapping[str, FeatureFile]) -> None:
        self.classes = cohort.target.classes
        # One of each for every item. A pooled bag has its patient's id.
        self.ids = [bag.name for bag in cohort.bags]
        self.case_ids = [bag.case_id for bag in cohort.bags]
        self.labels = torch.tensor(target_array(cohort), dtype=torch.int64 if self.classes else torch.float32)
        self._files = BagFiles([[files[slide_id] for slide_id in bag.slide_ids] for bag in cohort.bags])
        self._summary = cohort_lines(cohort)[0]

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return torch.from_numpy(self._files.read(index)).float(), self.labels[index]

    def __repr__(self) -> str:
        return f"BagDataset({self._summary})"

"""A model's atlas, as far as the viewer needs it."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import safetensors.numpy

from wsipipe.errors import SlideError
from wsipipe.workspace.bag_files import BagFiles
from wsipipe.workspace.explanations import PATTERNS_FILE, Explanation, SlidePatterns
from wsipipe.workspace.features import FeatureFile


class TissuePatterns:
    """The patterns that `explain` found. `titles` describes each."""

    def __init__(self, folder: Path, explanation: Explanation) -> None:
        self.titles, self._slide_ids = explanation.titles, explanation.slide_ids
        self._arrays = safetensors.numpy.load_file(folder / PATTERNS_FILE)
        self._counts = self._arrays.pop("counts")
        self._stored = SlidePatterns(folder, explanation.patterns_hash)
        # Each click and overlay asks about the open slide again.
        self._last_assigned: tuple[FeatureFile, np.ndarray] | None = None

    def stored(self, slide_id: str, file: FeatureFile) -> np.ndarray | None:
        """[N], for a slide of the atlas."""
        with suppress(SlideError):
            return self._stored.read(slide_id, file)
        return None

    def of(self, slide_id: str, file: FeatureFile) -> np.ndarray:
        """[N], for any slide with the model's features."""
        if (stored := self.stored(slide_id, file)) is not None:
            return stored
        last = self._last_assigned
        if last is None or last[0] != file:
            last = self._last_assigned = file, self._assign(file)
        return last[1]

    def _assign(self, file: FeatureFile) -> np.ndarray:
        import torch

        from wsipipe.mil.patterns import Patterns

        patterns = Patterns(**{name: torch.from_numpy(values) for name, values in self._arrays.items()})
        return patterns.assign(torch.from_numpy(BagFiles([[file]]).read(0)))[0].numpy()

    def slides_with(self, pattern: int) -> list[str]:
        """Those of the atlas, with the most of it first."""
        counts = self._counts[:, pattern]
        return [self._slide_ids[index] for index in np.argsort(-counts, stable=True) if counts[index]]

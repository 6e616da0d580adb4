"""Reads stored features as bags: whole, or only the rows that a training step has drawn."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from wsipipe.user_files import changed_while_read
from wsipipe.workspace.arrays import array_offset, checksum, damaged
from wsipipe.workspace.features import FeatureFile

_VALUES_FOR_THREADS = 2**18


def useful_threads(bags: Sequence[Sequence[FeatureFile]]) -> int | None:
    """1 for small bags, on which waking a second thread costs more than it saves. None is all."""
    values = sum(file.header.patch_count * file.header.width for files in bags for file in files)
    return 1 if values < _VALUES_FOR_THREADS * len(bags) else None


class BagFiles:
    """Each bag is one or more feature files, end to end. No file is kept open."""

    def __init__(self, bags: Sequence[Sequence[FeatureFile]]) -> None:
        self._bags = bags
        self._offsets: dict[str, int] = {}
        self._verified: set[Path] = set()
        self.sizes = [sum(file.header.patch_count for file in files) for files in bags]
        self.width = bags[0][0].header.width

    def read(self, index: int, rows: np.ndarray | None = None) -> np.ndarray:
        """float16 [n, width]: the whole bag, or `rows`, which ascend."""
        features = np.empty((self.sizes[index] if rows is None else len(rows), self.width), np.float16)
        start = 0
        for file in self._bags[index]:
            end = start + file.header.patch_count
            if rows is None:
                self._fill(file, [0], [features[start:end]])
                self._verify_once(file, features[start:end])
            else:
                first, last = np.searchsorted(rows, (start, end))
                self._fill(file, (rows[first:last] - start).tolist(), list(features[first:last]))
            start = end
        return features

    def _verify_once(self, file: FeatureFile, features: np.ndarray) -> None:
        expected = file.header.checksums.get("features")
        if expected and file.path not in self._verified and checksum(features) != expected:
            raise damaged(file.path)
        self._verified.add(file.path)

    def _fill(self, file: FeatureFile, first_rows: list[int], buffers: list[np.ndarray]) -> None:
        name = os.fspath(file.path)
        if name not in self._offsets:
            self._offsets[name] = array_offset(file.path, "features")
        with file.path.open("rb", buffering=0) as stream:
            for row, buffer in zip(first_rows, buffers, strict=True):
                stream.seek(self._offsets[name] + row * self.width * buffer.itemsize)
                left = buffer.data.cast("B")
                while left and (count := stream.readinto(left)):  # one read gives at most 2 GB
                    left = left[count:]
                if left:
                    raise changed_while_read(file.path)

"""What `explain` stores beside its page: each slide's patterns, and the means to give any other slide its own."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from wsipipe.names import file_name
from wsipipe.recipes import digest
from wsipipe.slides.fingerprint import whole_hash
from wsipipe.workspace.arrays import Header, read_arrays, read_header, write_arrays
from wsipipe.workspace.features import FeatureFile
from wsipipe.workspace.files import Stored, read_json

if TYPE_CHECKING:
    import numpy as np

SUMMARY_FILE, PATTERNS_FILE, PAGE_FILE = "explanation.json", "patterns.safetensors", "index.html"
PATTERNS_TABLE, PATCHES_TABLE, SLIDES_TABLE = "patterns.csv", "patches.csv", "slides.csv"
# All but the files of single slides. They show or name the slides, so they go when one is removed.
COHORT_FILES = (SUMMARY_FILE, PATTERNS_FILE, PAGE_FILE, PATTERNS_TABLE, PATCHES_TABLE, SLIDES_TABLE)


class Explanation(Stored, frozen=True):
    """It is written last, and vouches for the rest. `key` covers its inputs, and is empty if a slide failed."""

    key: str
    model_key: str
    # Of the file of patterns, whose `counts` [slides, patterns] are in the order of `slide_ids`
    patterns_hash: str
    slide_ids: list[str]
    # One for each pattern, in words
    titles: list[str]
    lines: list[str]


def read_explanation(folder: Path, model_key: str) -> Explanation | None:
    """None unless it is of this model, and its patterns are whole."""
    found, patterns = read_json(folder / SUMMARY_FILE, Explanation), folder / PATTERNS_FILE
    if found and found.model_key == model_key and patterns.is_file() and whole_hash(patterns) == found.patterns_hash:
        return found
    return None


class SlidePatterns:
    """The pattern of each patch of the cohort's slides, under one file of patterns."""

    def __init__(self, explanation_folder: Path, patterns_hash: str) -> None:
        self.folder, self._patterns_hash = explanation_folder / "slides", patterns_hash

    def path(self, slide_id: str) -> Path:
        """Of the slide's file."""
        return self.folder / file_name(slide_id, ".h5")

    def _key(self, features: FeatureFile) -> str:
        return digest(self._patterns_hash, features.header.key)

    def header(self, slide_id: str, features: FeatureFile) -> Header | None:
        """None unless the slide has a file that was made from these features."""
        return read_header(self.path(slide_id), Header, self._key(features))

    def read(self, slide_id: str, features: FeatureFile) -> "np.ndarray | None":
        """[N], or None as for `header`."""
        header = self.header(slide_id, features)
        return read_arrays(self.path(slide_id), "pattern", header=header)["pattern"] if header else None

    def write(self, slide_id: str, features: FeatureFile, arrays: Mapping[str, "np.ndarray"]) -> None:
        """`arrays` are `pattern`, and the coordinates that the features have."""
        of = features.header
        header = Header(key=self._key(features), patch_count=of.patch_count, patch_size_level0=of.patch_size_level0)
        write_arrays(self.path(slide_id), header, arrays)

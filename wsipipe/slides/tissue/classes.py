"""What the class of a drawn area says about it."""

import re
from collections.abc import Iterable

from wsipipe.diagnoses import is_benign, is_tumour

TISSUE_CLASS, EXCLUDED_CLASS = "Tissue", "Exclude"
# QuPath's class for a field of view, which says nothing of what lies in it
FIELD_CLASS = "Region*"

_EXCLUDED = re.compile(
    r"(?<![a-z])(exclu(de|ded|sion)|ignored?|art[ei]fact|pen|ink|marker|fold|bubble|blur|blurred|blurry"
    r"|background|glass)s?(?![a-z])",
    re.IGNORECASE,
)
_CAMELYON_TUMOUR_GROUPS = ("_0", "_1")
# On an outline, though not in every label sheet, these mean tumour; and those after them mean the tissue around it.
_OUTLINES_TUMOUR = re.compile(r"^(invasive|in[\W_]situ|mets?|itcs?|gleason[\W_]?[3-5].*)$", re.IGNORECASE)
_OUTLINES_SURROUNDINGS = re.compile(r"peri\W?tumou?r|infiltrating[\W_]lymphocyte", re.IGNORECASE)
_WORDS_OF_A_CLASS = 2


def is_tissue(name: str) -> bool:
    """Whether such areas replace the detected mask."""
    return name.casefold() == TISSUE_CLASS.casefold()


def is_excluded(name: str) -> bool:
    """Whether such areas are left out."""
    return bool(_EXCLUDED.search(name))


def names_tumour(name: str) -> bool:
    """Whether such areas are tumour."""
    return _speaks_of_tumour(name) and not is_excluded(name)


def _speaks_of_tumour(name: str) -> bool:
    is_named = is_tumour(name) or name in _CAMELYON_TUMOUR_GROUPS or _OUTLINES_TUMOUR.match(name)
    return bool(is_named) and not _OUTLINES_SURROUNDINGS.search(name)


def is_unknown(name: str) -> bool:
    """Whether the name is none of those that have a meaning here."""
    return not (is_tissue(name) or is_excluded(name) or names_tumour(name) or is_benign(name) or name == FIELD_CLASS)


def class_among(names: Iterable[str]) -> str:
    """Of the names that a tool gives one area, the first that has a meaning, or else the first of all.

    Raises ValueError for a phrase such as "carcinoma at ink", where a wrong guess would turn the outline inside out.
    """
    given = [name.strip() for name in names if name.strip()]
    chosen = next((name for name in given if not is_unknown(name)), given[0] if given else "")
    is_phrase = len(re.findall(r"[^\W\d_]+", chosen)) > _WORDS_OF_A_CLASS
    if is_phrase and is_excluded(chosen) and any(map(_speaks_of_tumour, given)):
        raise ValueError(f"{chosen!r:.80} could mean tumour or an area to leave out, so name it Tumor or Exclude")
    return chosen


def class_in_lineage(lineage: list[str]) -> str:
    """Of a class and those that it lies in, nearest first. All that lies in an excluded class is excluded."""
    return class_among([*filter(is_excluded, lineage), *lineage])

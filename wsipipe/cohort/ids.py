"""Matches the ids in a sheet to slides, and reads TCGA barcodes."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable

from wsipipe.names import slide_id_in_cell

_BARCODE = re.compile(r"TCGA-([0-9A-Z]{2})-[0-9A-Z]{4}(?![0-9A-Z])", re.IGNORECASE)
_SAMPLE_BARCODE = re.compile(rf"{_BARCODE.pattern}-(\d\d)(?!\d)", re.IGNORECASE)
_NORMAL_SAMPLE_TYPES = range(10, 20)
_WORD_END = re.compile(r"(?<=[^\W_])(?=[\W_]|$)")


def tcga_patient(name: str) -> str | None:
    """The patient's barcode, such as TCGA-05-4244, if the name starts with one."""
    return match[0].upper() if (match := _BARCODE.match(name)) else None


def tcga_site(name: str) -> str | None:
    """The two characters of the tissue source site, if the name starts with a barcode."""
    return match[1].upper() if (match := _BARCODE.match(name)) else None


def tcga_sample_type(name: str) -> int | None:
    """The code after the patient's barcode: 1 for a primary tumour, 6 for a metastasis, 11 for normal tissue."""
    return int(match[2]) if (match := _SAMPLE_BARCODE.match(name)) else None


def is_tcga_normal(name: str) -> bool:
    """Whether the name starts with the barcode of a sample of normal tissue."""
    return tcga_sample_type(name) in _NORMAL_SAMPLE_TYPES


def id_key(name: str) -> str:
    """Equal for ids that differ only in case or in Unicode form."""
    return unicodedata.normalize("NFKC", name).casefold()


def _without_uuid(name: str) -> str:
    return id_key(name.partition(".")[0] if tcga_patient(name) else name)


def _skeleton(name: str) -> str:
    return re.sub(r"[\W_]", "", re.sub(r"(?<!\d)0+(?=\d)", "", id_key(name).removesuffix(".0")))


def _index(slide_ids: Iterable[str], key: Callable[[str], str]) -> dict[str, list[str]]:
    index = defaultdict(list)
    for slide_id in slide_ids:
        index[key(slide_id)].append(slide_id)
    return index


class SlideFinder:
    """Looks up a sheet's cells among the known slide ids."""

    def __init__(self, slide_ids: Collection[str]) -> None:
        self._exact = set(slide_ids)
        self._by_key = _index(slide_ids, id_key)
        self._by_barcode = _index(slide_ids, _without_uuid)
        self._by_skeleton = _index(slide_ids, _skeleton)

    def find(self, cell: str) -> str | None:
        """The one slide that a cell means by its id, path or barcode. None if it fits none, or several."""
        if cell in self._exact:
            return cell
        if (name := slide_id_in_cell(cell)) in self._exact:
            return name
        matches = self._by_key.get(id_key(name)) or self._by_barcode.get(id_key(name), [])
        return matches[0] if len(matches) == 1 else None

    def lookalike(self, cell: str) -> str | None:
        """A slide that differs only in punctuation or leading zeros: worth a hint, too loose for a match."""
        return next(iter(self._by_skeleton.get(_skeleton(slide_id_in_cell(cell)), [])), None)


def patients_in_name(slide_id: str, case_keys: Collection[str]) -> list[str]:
    """The patients whose id starts this one and ends at a word's end, so that P1 never claims P10_a."""
    key = id_key(slide_id)
    return [key[: end.start()] for end in _WORD_END.finditer(key) if key[: end.start()] in case_keys]

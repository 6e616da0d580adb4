"""Whether the name of a class, in a sheet or an annotation, speaks of disease or of its absence."""

import re

_TUMOUR = r"tumou?r|metasta|malignan|cancer|carcinoma|sarcoma|melanoma|lymphoma|blastoma|glioma|neoplas"
_NAMES_TUMOUR = re.compile(rf"{_TUMOUR}|\b(dcis|lcis|idc|ilc|tnbc|gist|scc|hcc|rcc)\b")
# A denial must stand next to what it denies: "non small cell carcinoma" and "triple negative carcinoma" are tumours.
_DENIES_TUMOUR = re.compile(
    rf"\b(no[nt]? ?|without |(negative for|free of|no evidence of) )"
    rf"((residual|viable|(?<!non )(?<!non)invasive) )?({_TUMOUR})"
    rf"|({_TUMOUR})\w* (free|negative|absent)$"
    rf"|({_TUMOUR})\w* (associated |adjacent )?(stroma|normal|bed)\b"
    r"|\b(benign|normal|healthy)\b"
)
_NAMES_HARMLESS_TISSUE = re.compile(r"^(negative|control)\b|\bstroma")
_ABSENT = re.compile(r"^(negative|neg|no|none|not|false|absent|wt|wild|wildtype|low|mss|n|other|rest)\b|^non")
_ENDS_ABSENT = re.compile(r"(?<!triple )\b(negative|neg|wt|low|free|wild ?type)$")
_BARE_DENIALS = ("neg", "no", "none", "absent", "false")
_PRESENT = re.compile(r"^(positive|pos|yes|true|present|mut\w*|high|msi\w*|triple negative)\b")


def _words(name: str) -> str:
    return " ".join(re.sub(r"[\W_]", " ", name.casefold()).split())


def is_tumour(name: str) -> bool:
    """Whether the name speaks of a tumour without denying it."""
    words = _words(name)
    return bool(_NAMES_TUMOUR.search(words)) and not _DENIES_TUMOUR.search(words)


def is_benign(name: str) -> bool:
    """Whether the name denies a tumour, or speaks of harmless tissue."""
    words = _words(name)
    return not is_tumour(name) and bool(_DENIES_TUMOUR.search(words) or _NAMES_HARMLESS_TISSUE.search(words))


def is_tumour_free(label: str) -> bool:
    """Whether a slide's label says that it has no tumour. `neg` does, while `ER neg` speaks of something else."""
    return is_benign(label) or _words(label) in _BARE_DENIALS


def positivity(name: str) -> tuple[int, int]:
    """Orders two classes: first by benign against tumour, then by words and signs such as `neg`, `high` and `+`."""
    words = _words(name)
    is_absent = _ABSENT.search(words) or _ENDS_ABSENT.search(words) or name.endswith("-")
    sign = -1 if is_absent else 1 if _PRESENT.search(words) or name.endswith("+") else 0
    return is_tumour(name) - is_benign(name), sign

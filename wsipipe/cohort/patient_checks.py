"""Stops a study whose patients are in doubt: one patient taken for several, or several for one."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import dropwhile

from wsipipe.cohort.cells import text_key
from wsipipe.cohort.ids import id_key, tcga_patient
from wsipipe.cohort.sheets import Sheet
from wsipipe.errors import WsipipeError
from wsipipe.results import LabelledBag, counted

_SEPARATOR = re.compile(r"[\W_]+")
# A word also ends between a number and letters, as in P017A, unless it is a random hexadecimal id.
_END_OF_NUMBER = re.compile(r"(?<=\d\d)(?=[a-z])")
_HEXADECIMAL = re.compile(r"(?=.*[a-f].)[0-9a-f]{8,}")
_PATIENT_WORD = re.compile(r"(?<![a-z])(patient|pat|pt|p|case|subject|subj|donor)[\W_]?\d+")
# Stains, specimens and times, which may come before the patient in an id
_KINDS_OF_SLIDE = {"he", "h", "e", "hne", "ihc", "pas", "er", "pr", "her2", "ki67", "frozen", "ffpe", "pre", "post"}
_KINDS_OF_SLIDE |= {"primary", "primarytumor", "lymphnode", "ln", "biopsy", "resection", "left", "right"}
_LARGE_NUMBER = re.compile(r"[1-9]\d\d")
# What tells one patient's slides apart, such as A, 2, DX1 or rescan. It has no serial number.
_PART_MARK = re.compile(r"(?!.*\d\d).{0,12}")
# More slides than this under one stem are those of a class, a batch or a hospital.
_MOST_SLIDES_OF_A_PATIENT = 20
_FEW_STEMS = 5
_FEW_SHARED = 3
_AGREEING_SHARE = 0.9
_SERIAL_NUMBER = re.compile(r"\d{1,5}")
_MOST_REFERRED_SHARE = 0.25


def require_named_patients(sheet: Sheet, bags: Sequence[LabelledBag]) -> None:
    """Refuse slides without a case_id whose ids plainly share a patient, since the folds would part them."""
    if not any(bag.case_is_assumed for bag in bags):
        return
    parted = [
        siblings
        for siblings in _by_shared_stem(bags) or _by_patient_word(bags)
        if any(bag.case_is_assumed for bag in siblings) and len({bag.group for bag in siblings}) > 1
    ]
    if parted:
        first, second, *_ = (bag.slide_ids[0] for bag in parted[0])
        raise WsipipeError(
            f"{sheet.path} does not name the patient of every slide, and ids such as {first} and {second} look like "
            f"slides of one patient ({counted(len(parted), 'such group')}). On both sides of a split, they would "
            "flatter every figure. Give each slide's patient in a case_id column. If every slide is of another "
            "patient, repeat its slide_id there."
        )


def _words(slide_id: str) -> list[str]:
    """The words of an id, less any kinds of slide that it starts with."""
    words = []
    for word in dropwhile(_KINDS_OF_SLIDE.__contains__, _SEPARATOR.split(id_key(slide_id))):
        words += [word] if _HEXADECIMAL.fullmatch(word) else _END_OF_NUMBER.split(word)
    return words


def _by_patient_word(bags: Sequence[LabelledBag]) -> list[list[LabelledBag]]:
    """The bags whose ids have a part such as patient12 or P012 in common, wherever it stands."""
    by_word = defaultdict(list)
    for bag in bags:
        if found := _PATIENT_WORD.search(id_key(bag.slide_ids[0])):
            by_word[found[0]].append(bag)
    shared = [own for own in by_word.values() if 1 < len(own) <= _MOST_SLIDES_OF_A_PATIENT]
    return shared if len(by_word) >= _FEW_STEMS else []


def _by_shared_stem(bags: Sequence[LabelledBag]) -> list[list[LabelledBag]]:
    """The bags whose ids start with the same words and look like one patient's, for the shortest stems that do."""
    words = [_words(bag.slide_ids[0]) for bag in bags]
    for stem_words in range(1, max(map(len, words)) + 1):
        by_stem: dict[str, list[tuple[LabelledBag, str]]] = defaultdict(list)
        for bag, own in zip(bags, words, strict=True):
            by_stem[" ".join(own[:stem_words])].append((bag, " ".join(own[stem_words:])))
        # A study has more patients than a patient has slides.
        if len(by_stem) >= max(_FEW_STEMS, len(bags) / len(by_stem) * 2) and (found := _patients_among(by_stem)):
            return found
    return []


def _patients_among(by_stem: dict[str, list[tuple[LabelledBag, str]]]) -> list[list[LabelledBag]]:
    """Each stem has its bags, with the rest of their ids."""
    shared = {stem: own for stem, own in by_stem.items() if 1 < len(own) <= _MOST_SLIDES_OF_A_PATIENT}
    uses = Counter(rest for own in by_stem.values() for _, rest in own)
    are_many = len(shared) >= _FEW_SHARED
    agreeing = sum(len({(bag.value, bag.event) for bag, _ in own}) == 1 for own in shared.values())
    labels_agree = agreeing >= max(_FEW_STEMS, _AGREEING_SHARE * len(shared))

    def marks_a_part(rest: str) -> bool:
        return bool(_PART_MARK.fullmatch(rest)) or (uses[rest] > 1 and not _LARGE_NUMBER.search(rest))

    def is_patient(stem: str) -> bool:
        if not (are_many or re.search(r"\d", stem)):
            return False
        return labels_agree or all(marks_a_part(rest) for _, rest in shared[stem])

    return [[bag for bag, _ in own] for stem, own in shared.items() if is_patient(stem)]


def check_patients_across_sites(sheet: Sheet, bags: Sequence[LabelledBag]) -> list[str]:
    """Refuse a sheet whose hospitals seem each to have numbered their own patients. Return a note on any others."""
    by_case = defaultdict(list)
    for bag in bags:
        if bag.site and not (bag.case_is_assumed or tcga_patient(bag.case_id)):
            by_case[bag.case_id].append(bag)
    at_several = {case_id: own for case_id, own in by_case.items() if len({bag.site for bag in own}) > 1}
    # Different people would not all have the same label.
    labels_agree = all(len({(bag.value, bag.event) for bag in own}) == 1 for own in at_several.values())
    patients = [(case_id, bag.site) for case_id, own in by_case.items() for bag in own]
    require_unique_case_ids(sheet, patients, may_be_same_people=labels_agree)
    note = (
        f"The slides of {counted(len(at_several), 'case_id')}, such as {min(at_several, default='')}, are from several "
        "sites, and count as one patient's. If they are different people's, put the site into the case_id."
    )
    return [note] if at_several else []


def require_unique_case_ids(
    sheet: Sheet,
    patients: Iterable[tuple[str, str | None]],
    trained: Collection[tuple[str, str | None]] | None = None,
    *,
    may_be_same_people: bool = False,
) -> None:
    """Refuse case ids that two sites share, if they are bare numbers or too many to be referrals.

    Each pair is a case_id and its site, and `trained` are a model's patients. Given those, only their ids are checked.
    """
    known = {(text_key(case_id), site) for case_id, site in trained or () if site}
    given = {(text_key(case_id), site) for case_id, site in patients if site and not tcga_patient(case_id)}
    sites_of_case: dict[str, dict[str, str]] = defaultdict(dict)
    for case_id, site in sorted(known | given):
        sites_of_case[case_id][text_key(site)] = site
    sizes = Counter(site for sites in sites_of_case.values() for site in sites)
    in_question = {case_id for case_id, _ in given - known}
    if trained is not None:
        in_question &= {case_id for case_id, _ in known}
    at_several = sorted(case_id for case_id in in_question if len(sites_of_case[case_id]) > 1)
    shared = Counter(site for case_id in at_several for site in sites_of_case[case_id])

    def is_doubtful(case_id: str) -> bool:
        is_common = any(
            shared[site] >= max(_FEW_SHARED, _MOST_REFERRED_SHARE * sizes[site]) for site in sites_of_case[case_id]
        )
        return (is_common and not may_be_same_people) or bool(_SERIAL_NUMBER.fullmatch(case_id))

    if doubtful := list(filter(is_doubtful, at_several)):
        case_id = doubtful[0]
        first, second, *_ = sites_of_case[case_id].values()
        raise WsipipeError(
            f"{sheet.path}: {counted(len(at_several), 'case_id')} of this sheet {'or of the model ' * bool(known)}"
            f"cannot be told apart between sites, such as {case_id} at {first} and at {second}. If these are different "
            f"people, put the site into this sheet's case_id, as in {second}-{case_id}. If they are the same people, "
            "give each patient one site, or leave the site blank."
        )


def require_same_people(sheet: Sheet, given: Iterable[LabelledBag], trained: Sequence[LabelledBag]) -> None:
    """Refuse new slides that have the case ids of a model's patients, but often not their labels.

    That shows another hospital's numbering where a site is not known on both sides.
    """
    labels = defaultdict(set)
    for bag in trained:
        labels[id_key(bag.case_id)].add((bag.value, bag.event))
    has_sites = any(bag.site for bag in trained)

    def may_be_another(bag: LabelledBag) -> bool:
        is_local = _SERIAL_NUMBER.fullmatch(bag.case_id) or (bag.site and not has_sites)
        return bool(is_local) and not (bag.case_is_assumed or tcga_patient(bag.case_id))

    shared = {bag.case_id: bag for bag in given if id_key(bag.case_id) in labels and may_be_another(bag)}
    differing = [case_id for case_id, bag in shared.items() if (bag.value, bag.event) not in labels[id_key(case_id)]]
    if len(differing) >= max(_FEW_SHARED, (1 - _AGREEING_SHARE) * len(shared)):
        raise WsipipeError(
            f"{sheet.path}: {len(shared):,} case_ids are those of the model's patients, but {len(differing):,} of "
            f"them have another label, such as {differing[0]}. If these are different people, put the site into this "
            "sheet's case_id. If they are the same people, who cannot be evaluated, leave their labels blank."
        )

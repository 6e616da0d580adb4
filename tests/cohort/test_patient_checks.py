import uuid

import numpy as np
import pandas
import pytest

from wsipipe import WsipipeError
from wsipipe.cohort.labels import load_cohort, read_label_sheet
from wsipipe.cohort.patient_checks import require_named_patients
from wsipipe.results import Target
from wsipipe.user_files import FrameSheet


def check(slide_ids, labels=None, **columns):
    labels = np.random.default_rng(0).choice(["a", "b"], len(slide_ids)) if labels is None else labels
    frame = pandas.DataFrame({"slide_id": slide_ids, "label": labels, **columns})
    sheet = read_label_sheet(FrameSheet(frame, "labels"), Target())
    cohort = load_cohort(sheet, Target(), {name: name for name in slide_ids})
    require_named_patients(sheet, cohort.bags)
    return cohort


def ids(pattern, stems, parts):
    return [pattern.format(stem, part) for stem in stems for part in parts]


@pytest.mark.parametrize(
    "slide_ids",
    [
        ids("patient{:03}_{}", range(20), "AB"),
        ids("patient_{:03}_node_{}", range(20), range(5)),
        ids("S21-{}-{}", range(12000, 12020), ["A1", "B2"]),
        ids("P{:03}{}", range(20), "ab"),
        ids("P{:03}DX{}", range(20), [1, 2]),
        ids("{1}_S{0:03}", range(20), ["HE", "IHC"]),
        [f"slide{scan:03}_patient{scan // 2}" for scan in range(40)],
        ids("{1}_HE_{0:03}", range(20), ["PrimaryTumor", "LymphNode"]),
        ids("{} {:02}", range(20), [1, 2, 3]),
        ids("{}_{}", ["Abel", "Bose", "Cole", "Dunn", "Ek", "Fry"], ["HE", "PAS"]),
        [*ids("P{:03}{}", range(30), [""]), "P007_rescan"],
    ],
)
def test_ids_that_share_a_patient_need_a_case_id(slide_ids):
    with pytest.raises(WsipipeError, match=r"look like slides of one patient.*case_id column"):
        check(slide_ids)
    assert len({bag.group for bag in check(slide_ids, case_id=slide_ids).bags}) == len(slide_ids)


def test_serial_numbers_after_a_patient_are_known_by_their_labels_and_a_blank_case_id_is_noticed():
    with pytest.raises(WsipipeError, match="P0_8800 and P0_8801"):
        check([f"P{scan // 2}_{8800 + scan}" for scan in range(40)], ["a", "a", "b", "b"] * 10)
    with pytest.raises(WsipipeError, match="P9_A and P9_B"):
        check(ids("P{}_{}", range(10), "AB"), case_id=[*np.repeat(range(10), 2)[:-1], ""])


@pytest.mark.parametrize(
    "slide_ids",
    [
        ids("{}_{:03}", ["normal", "tumor", "test"], range(40)),
        ids("{}_{}", ["normal", "tumor"], range(4)),
        ids("site{}_{}", range(6), range(30)),
        ids("S{}-{}", [19], range(100, 140)) + ids("S{}-{}", [20], range(300, 330)),
        ids("TCGA-ZZ-{:04}-01Z-00-DX{}", range(20), [1, 2]),
        [str(uuid.UUID(bytes=np.random.default_rng(seed).bytes(16))) for seed in range(500)],
        [np.random.default_rng(seed).bytes(4).hex() for seed in range(500)],
        ids("S{}-{}", range(10, 22), [1663, 2040, 3310]),
        ids("S{}_{}", range(100, 140), ["p53"]),
    ],
)
def test_classes_batches_barcodes_and_random_ids_need_none(slide_ids):
    assert len(check(slide_ids).bags) == len(slide_ids)


@pytest.mark.parametrize(
    ("case_ids", "labels"),
    [([*range(1, 11), *range(10, 20)], ["a", "b"] * 10), ([f"P{n % 10}" for n in range(20)], None)],
)
def test_hospitals_that_number_their_own_patients_are_asked_about(case_ids, labels):
    with pytest.raises(WsipipeError, match=r"at Bern and at Lyon.*put the site into"):
        check([f"s{n}" for n in range(20)], labels, case_id=case_ids, site=["Bern"] * 10 + ["Lyon"] * 10)


def test_a_referred_patient_stays_one_and_is_named():
    case_ids = [f"P{n}" for n in (*range(10), *range(9, 19))]
    cohort = check([f"s{n}" for n in range(20)], case_id=case_ids, site=["Bern"] * 10 + ["Lyon"] * 10)
    assert len({bag.group for bag in cohort.bags}) == 19 and "such as P9, are from several sites" in cohort.notes[0]


def test_ids_that_pandas_has_rounded_are_refused():
    with pytest.raises(WsipipeError, match="pandas has rounded"):
        check(["a", "b", "c"], case_id=[123456789012345678.0, 123456789012345679.0, None])

import csv
import subprocess
import sys

import pytest

from tests.made_cohorts import BINARY, REGRESSION, SURVIVAL
from tests.shared_data import DATA, needs_shared
from wsipipe.cohort.labels import load_cohort
from wsipipe.cohort.splits import plan_folds
from wsipipe.errors import WsipipeError
from wsipipe.names import KNOWN_SUFFIXES
from wsipipe.results import Target
from wsipipe.views.summary import cohort_lines


@pytest.fixture
def load(tmp_path):
    def load(text, slides, target=None, **options):
        (path := tmp_path / "labels.csv").write_text(text.replace(" / ", "\n"), encoding="utf-8")
        fingerprints = slides if isinstance(slides, dict) else {name: f"#{name}" for name in slides.split()}
        return load_cohort(path, target or Target(), fingerprints, **options)

    return load


def labels(cohort):
    return {bag.name: cohort.target.classes[int(bag.value)] for bag in cohort.bags}


def test_ids_are_text_and_may_carry_a_folder_or_extension(load):
    cohort = load(r"slide_id,label / 007,a / 7,b / a.1.SVS,a / D:\x\a.2.svs,b / Test_1,a", "007 7 a.1 a.2 test_1")
    assert labels(cohort) == {"007": "a", "7": "b", "a.1": "a", "a.2": "b", "test_1": "a"}
    assert "no case_id column" in cohort.notes[0]


def test_every_row_and_slide_is_accounted_for(load):
    sheet = "slide_id,label / a,x / b,y / c, / d,N/A / 8,other / e,x"
    cohort = load(sheet, "a b c d 008", without_features={"e": "no tissue"})
    assert labels(cohort) == {"a": "x", "b": "y"}
    assert {(left.name, left.reason, left.detail) for left in cohort.exclusions} == {
        ("c", "blank label", "row 4"),
        ("d", "blank label", "row 5"),
        ("8", "row with no slide", "row 6; did you mean 008?"),
        ("008", "slide with no row", ""),
        ("e", "labelled slide without features", "no tissue"),
    }
    assert "Left out 1, labelled slide without features: e (no tissue)" in cohort_lines(cohort)


@pytest.mark.parametrize(
    ("cells", "classes"),
    [
        ("Tumor tumor tumor. normal", ("normal", "tumor")),
        ("1 1.0 0", ("0", "1")),
        ("1 -1", ("-1", "1")),
        ("cancer healthy", ("healthy", "cancer")),
        ("mutant wildtype", ("wildtype", "mutant")),
        ("ER+ ER-", ("ER-", "ER+")),
        ("MSI MSS", ("MSS", "MSI")),
        ("metastasis no_metastasis", ("no_metastasis", "metastasis")),
        ("Triple_negative_carcinoma normal", ("normal", "Triple_negative_carcinoma")),
        ("triple_negative unaffected", ("unaffected", "triple_negative")),
        ("Non-small_cell_carcinoma normal", ("normal", "Non-small_cell_carcinoma")),
        ("low_grade_tumor normal", ("normal", "low_grade_tumor")),
        ("stromal_tumor tumor_free", ("tumor_free", "stromal_tumor")),
        ("G10 G2 None", ("G2", "G10", "None")),
    ],
)
def test_class_order(load, cells, classes):
    rows = " / ".join(f"{index},{cell}" for index, cell in enumerate(cells.split()))
    assert load(f"slide_id,label / {rows}", "0 1 2 3").target.classes == classes


def test_plus_and_minus_are_classes(load):
    assert labels(load("slide_id,label / a,+ / b,-", "a b")) == {"a": "+", "b": "-"}
    assert labels(load("slide_id,label / a,x / b,-", "a b")) == {"a": "x"}


def test_positive_class_and_a_models_classes(load):
    sheet = "slide_id,label / a,TUMOR / b,normal"
    assert load(sheet, "a b", Target(positive="Normal")).target.classes == ("TUMOR", "normal")
    assert labels(load(sheet, "a", BINARY)) == {"a": "tumor"}


def test_labels_by_patient(load):
    barcode = "TCGA-05-4250-01Z-00-DX1.90f6"
    cohort = load("Patient ID,label / P1,x / P10,y / tcga-05-4250,x / P2,y", f"P1_a P1-b P10_a P100 {barcode}")
    assert labels(cohort) == {"P1_a": "x", "P1-b": "x", "P10_a": "y", barcode: "x"}
    assert len({bag.group for bag in cohort.bags}) == 3
    assert [left.name for left in cohort.exclusions] == ["P2", "P100"]


def test_barcodes_give_patient_and_site(load):
    sheet = "slide_id,label / TCGA-A1-0001-01Z-00-DX1,x / TCGA-A1-0001-01Z-00-DX2,x"
    cohort = load(sheet, "TCGA-A1-0001-01Z-00-DX1.AB TCGA-A1-0001-01Z-00-DX2.CD")
    assert [(bag.case_id, bag.site, bag.group) for bag in cohort.bags] == [("TCGA-A1-0001", "A1", 0)] * 2
    assert not cohort.notes


def test_copies_of_a_slide_join_their_patients(load):
    sheet = "slide_id,case_id,label / a,P1,x / b,P2,y / c,p2,y / d,P3,x"
    cohort = load(sheet, {"a": "same", "b": "same", "c": "c", "d": "d"})
    assert [bag.group for bag in cohort.bags] == [0, 0, 0, 1]
    assert "a and b are copies of one slide with different labels" in cohort.notes[0]


def test_slides_of_training_patients_are_kept_out_with_their_siblings(load):
    sheet = "slide_id,case_id,label / new,p1,x / renamed,P7,y / sibling,P7,y / b,,y"
    slides = {"new": "1", "renamed": "#b", "sibling": "2", "b": "another scan"}
    cohort = load(sheet, slides, Target(classes=("x", "y")), trained_on={"new", "renamed"})
    assert labels(cohort) == {"b": "y"}
    assert [left.name for left in cohort.exclusions] == ["new", "renamed", "sibling"]


def test_pooling(load):
    sheet = "slide_id,case_id,label / a,P1,x / b,P1,x / c,P2,y / d,P2,x"
    pooled = load(sheet, "a b c", pool_patients=True)
    assert {bag.name: bag.slide_ids for bag in pooled.bags} == {"P1": ("a", "b"), "P2": ("c",)}
    with pytest.raises(WsipipeError, match="c and d of patient P2 differ in label"):
        load(sheet, "a b c d", pool_patients=True)


def test_numbers_and_events(load):
    assert [bag.value for bag in load("slide_id;age / a;1.234,5 / b;−2,25", "a b", REGRESSION).bags] == [1234.5, -2.25]
    sheet = "slide_id,months,dead / a,3.5,1.0 / b,7,0 / c,9,"
    assert [(bag.value, bag.event) for bag in load(sheet, "a b c", SURVIVAL).bags] == [(3.5, True), (7, False)]
    censored = Target("survival", "months", censored="dead")
    assert [bag.event for bag in load(sheet, "a b", censored).bags] == [False, True]


@pytest.mark.parametrize(
    ("sheet", "target", "message"),
    [
        ("slide_id,label / 1,x / 2,y / 1.svs,y", None, r"row 4: 1 is listed twice.*\[1, x\] in row 2"),
        ("slide_id,label / " + " / ".join(f"{n},{n}.5" for n in range(20)), None, "--task regression"),
        ("slide_id,label / 1,benign", BINARY, "row 2: 'benign' is not one of the model's classes"),
        ("slide_id,label / 1,x / 2,y", Target(positive="z"), "--positive z"),
        ("slide_id,label / z,x", None, "no slide has both.*row with no slide: 1, such as 'z'"),
        ("case_id,label / P,x / P-1,y", None, "P-1-a could belong to patient P or P-1"),
        ("slide_id,months,dead / 1,-3,1", SURVIVAL, "row 2.*negative"),
        ("slide_id,months,dead / 1,3,2", SURVIVAL, "row 2: dead is '2'"),
        ("slide_id,months / 1,3", Target("survival", "months"), "one of --event"),
    ],
)
def test_errors(load, sheet, target, message):
    with pytest.raises(WsipipeError, match=message):
        load(sheet, " ".join(map(str, range(20))) + " P-1-a", target)


def test_reading_sheets_and_applying_a_model_import_nothing_slow():
    names = ("cohort.labels", "cohort.slide_mpp", "stats.calibration", "views.tables", "stats.novelty")
    modules = ", ".join(f"wsipipe.{name}" for name in names)
    code = f"import sys, {modules}; print(*{{'torch', 'scipy', 'sklearn'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


BARCODES = [f"TCGA-ZZ-000{n}" for n in range(4)]
TCGA_SLIDES = " ".join(f"{patient}-01Z-00-DX1.AB12" for patient in BARCODES)
# Each has the same four made patients: dead, alive, dead, and one of whom nothing is known.
PUBLISHED = {
    "gdc": (
        "case_id,case_submitter_id,vital_status,days_to_death,days_to_last_follow_up",
        ["u0,{},Dead,5,'--", "u1,{},Alive,'--,9", "u2,{},Dead,7,3", "u3,{},Not Reported,'--,'--"],
        ("days_to_death|days_to_last_follow_up", "vital_status"),
    ),
    "gdc with table names": (
        "cases.case_id,cases.submitter_id,demographic.vital_status,"
        "demographic.days_to_death,diagnoses.days_to_last_follow_up",
        ["u0,{},Dead,5,'--", "u1,{},Alive,'--,9", "u2,{},Dead,7,3", "u3,{},Unknown,'--,2"],
        ("days_to_death|days_to_last_follow_up", "vital_status"),
    ),
    "cdr": (
        ",bcr_patient_barcode,OS,OS.time",
        ["1,{},1,5", "2,{},0,9", "3,{},1,7", "4,{},#N/A,[Discrepancy]"],
        ("OS.time", "OS"),
    ),
    "cbioportal": (
        "#Patient Identifier,Status,Months / #STRING,STRING,NUMBER / #1,1,1 / PATIENT_ID,DFS_STATUS,DFS_MONTHS",
        ["{},1:Recurred/Progressed,5", "{},0:DiseaseFree,9", "{},1:Recurred/Progressed,7", "{},,[Not Available]"],
        ("DFS_MONTHS", "DFS_STATUS"),
    ),
}


@pytest.mark.parametrize("source", PUBLISHED)
def test_survival_as_the_portals_publish_it(load, source):
    header, rows, (time, event) = PUBLISHED[source]
    sheet = " / ".join([header, *(row.format(patient) for row, patient in zip(rows, BARCODES, strict=True))])
    bags = load(sheet, TCGA_SLIDES, Target("survival", time, event)).bags
    assert [(bag.case_id, bag.value, bag.event) for bag in bags] == list(
        zip(BARCODES, (5, 9, 7), (1, 0, 1), strict=False)
    )


def test_a_slide_takes_the_row_of_its_own_sample(load):
    sheet = "Patient ID,Sample ID,label / TCGA-ZZ-0001,TCGA-ZZ-0001-06,y / TCGA-ZZ-0001,TCGA-ZZ-0001-01,x"
    assert list(labels(load(sheet, "TCGA-ZZ-0001-01Z-00-DX1 TCGA-ZZ-0001-06Z-00-DX1")).values()) == ["x", "y"]


@pytest.mark.parametrize(("blank", "side"), [("Alive", "without"), ("Dead", "with")])
def test_times_that_are_blank_on_one_side_are_an_error_and_a_stray_blank_is_not(load, blank, side):
    statuses, slides = ["Alive", "Dead"] * 10, " ".join(map(str, range(20)))

    def sheet(count):
        rows = (f"{n},{'' if status == blank and n < 2 * count else 5},{status}" for n, status in enumerate(statuses))
        return " / ".join(["slide_id,months,dead", *rows])

    assert len(load(sheet(1), slides, SURVIVAL).bags) == 19
    with pytest.raises(WsipipeError, match=f"months is blank for 8 of the 10 {side} an event"):
        load(sheet(8), slides, SURVIVAL)


@pytest.mark.parametrize("suffix", [*KNOWN_SUFFIXES, ".svs.h5", ".hdf5"])
def test_ids_lose_every_extension_that_discovery_knows(load, suffix):
    assert list(labels(load(f"slide_id,label / a.1{suffix.upper()},x", "a.1"))) == ["a.1"]


@needs_shared
def test_published_sheets():
    def load(name, target):
        with (DATA / name).open() as file:
            slides = [row["slide_id"].removesuffix(".svs") for row in csv.DictReader(file)]
        return load_cohort(DATA / name, target, {slide: slide for slide in slides})

    assert "0 (239), 1 (160)" in cohort_lines(load("labels/camelyon16.csv", Target()))[0]
    lung = load("tcga_lung/clinical.csv", Target(column="oncotree_code"))
    assert (len(lung.bags), len({bag.site for bag in lung.bags}), plan_folds(lung).grouped_by) == (958, 66, "site")
    with pytest.raises(WsipipeError, match="no header row"):
        load_cohort(DATA / "labels/camelyon16_test_no_header.csv", Target(), {})


def test_a_long_sheet_of_plain_letters_gets_no_remark_on_its_encoding(load):
    rows = [f"synthetic-{n:02d},patient-{n:02d},{('tumor', 'normal')[n % 2]}" for n in range(24)]
    cohort = load(" / ".join(["slide_id,case_id,label", *rows]), " ".join(row.partition(",")[0] for row in rows))
    assert cohort.notes == ()


@pytest.mark.parametrize(
    "sheet",
    [
        "PATIENT_ID,SAMPLE_ID,label / TCGA-ZZ-0001,TCGA-ZZ-0001-01,x",
        "sample,label / TCGA-ZZ-0001-01A,x",
        "case_submitter_id,sample_submitter_id,label / TCGA-ZZ-0001,TCGA-ZZ-0001-01B,x",
    ],
)
def test_a_tcga_slide_of_another_sample_type_takes_no_label(load, sheet):
    cohort = load(sheet, "TCGA-ZZ-0001-01Z-00-DX1 TCGA-ZZ-0001-06Z-00-DX1 TCGA-ZZ-0001-11A-01-TS1")
    assert labels(cohort) == {"TCGA-ZZ-0001-01Z-00-DX1": "x"}
    assert [left.reason for left in cohort.exclusions] == ["slide with no row"] * 2


def test_normal_tissue_takes_only_a_label_of_its_own(load):
    tumour, normal = "TCGA-ZZ-0001-01Z-00-DX1", "TCGA-ZZ-0001-11A-01-TS1"
    by_patient = load("bcr_patient_barcode,label / TCGA-ZZ-0001,x", f"{tumour} {normal}")
    assert (labels(by_patient), by_patient.exclusions[0].name) == ({tumour: "x"}, normal)
    assert labels(load(f"slide_id,label / {normal},y", normal)) == {normal: "y"}
    assert labels(load("patient,sample,label / TCGA-ZZ-0001,TCGA-ZZ-0001-11,y", normal)) == {normal: "y"}


def test_a_comment_is_the_header_only_if_no_other_row_is(load):
    assert labels(load("#Patient Identifier,Label / #STRING,STRING / PATIENT_ID,LABEL / P1,x", "P1")) == {"P1": "x"}
    assert load("#Patient Identifier,Label / #STRING,STRING / PATIENT_ID,LABEL / P1,x", "P1").exclusions == ()
    assert labels(load("#slide_id,label / a,x", "a")) == {"a": "x"}


@pytest.mark.parametrize(
    "word", ["Not Available", "not_reported", "[Not Performed]", "Not Applicable", "'--", "Blank(s)", "not evaluated"]
)
def test_the_portals_words_for_a_blank_are_no_class(load, word):
    assert labels(load(f"slide_id,label / a,x / b,{word} / c,not detected", "a b c")) == {"a": "x", "c": "not detected"}


def test_a_models_class_is_never_a_blank(load):
    assert labels(load("slide_id,label / a,- / b,–", "a b", Target(classes=("-", "+")))) == {"a": "-", "b": "-"}


def test_a_patient_id_that_lost_its_zeros_gets_a_hint(load):
    with pytest.raises(WsipipeError, match=r"did you mean 001\?"):
        load("patient_id,label / 1,x", "001")


def test_patients_that_a_spreadsheet_rounded_are_refused(load):
    with pytest.raises(WsipipeError, match=r"row 2: case_id is '1.23457E\+11'.*rounded"):
        load("slide_id,case_id,label / a,1.23457E+11,x / b,1.23457E+11,y", "a b")

import pytest

from wsipipe import WsipipeError
from wsipipe.cohort.labels import load_cohort, read_label_sheet
from wsipipe.cohort.matching import PATIENT_ROW
from wsipipe.cohort.variables import with_covariates, with_subgroups
from wsipipe.results import Target


def load(tmp_path, text, slides, target=None, headings=None, **options):
    (path := tmp_path / "sheet.csv").write_text(text)
    sheet = read_label_sheet(path, target or Target(), headings)
    return load_cohort(sheet, target or Target(), {name: name for name in slides}, **options), sheet


def column(tmp_path, cells, read=with_covariates, name="x"):
    rows = "".join(f"\ns{number:02d};{number % 2};{cell}" for number, cell in enumerate(cells))
    cohort = read(*load(tmp_path, f"slide_id;label;{name}{rows}", [f"s{n:02d}" for n in range(len(cells))]), [name])
    return list((cohort.covariates | cohort.subgroups)[name].values())


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["61,5", "NA", " 70 ", "unknown", "[Not Available]"], [61.5, None, 70, None, None]),
        (["Male", "MALE ", "Male", "female", ""], ["Male", "Male", "Male", "female", None]),
        (["1", "2.0", "2", "3a"], ["1", "2", "2", "3a"]),
        (["+", "-", "?"], ["+", "-", None]),
        (["++", "-", "+++"], ["++", "-", "+++"]),
        (["0", "1+", "2+", "3+"], ["0", "1+", "2+", "3+"]),
        (["-", "1+", "3+"], ["-", "1+", "3+"]),
        (["-", "0", "3+"], [None, "0", "3+"]),
        (["0", "1", "2", ">2"], ["0", "1", "2", ">2"]),
        (["<50", ">=50"], ["<50", ">=50"]),
        (["5%", "12,5 %"], [5, 12.5]),
        (["12345678901234567", "12345678901234568"], ["12345678901234567", "12345678901234568"]),
    ],
)
def test_cells_become_numbers_or_categories(tmp_path, cells, values):
    assert column(tmp_path, cells) == values


def test_numbered_sites_are_categories_and_a_measurement_is_split_at_its_median(tmp_path):
    assert column(tmp_path, ["5", "18"], name="site") == ["5", "18"]
    assert column(tmp_path, [*range(15), ""], with_subgroups) == ["at most 7"] * 8 + ["above 7"] * 7 + ["(blank)"]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([*range(40, 70), "90+"], r"row 32: x is '90\+'"),
        ([5, 10, 20, "<5"], "row 5: x is '<5'"),
        ([*range(10, 80, 10), "low"], "row 9: x is 'low'"),
        (["", "NA"], "blank for every"),
        ([f"a{n}" for n in range(201)], "limit"),
    ],
)
def test_a_column_that_cannot_be_used_is_named(tmp_path, cells, message):
    with pytest.raises(WsipipeError, match=message):
        column(tmp_path, cells)


def test_the_outcome_an_id_a_missing_column_and_a_patient_with_two_ages_are_refused(tmp_path):
    text = "slide_id,patient,label,age\na,p,x,50\nb,p,x,51\nc,q,y,60"
    for name, message in {"Label": "predicts", "patient": "names the", "age,stage": "column 'stage'"}.items():
        with pytest.raises(WsipipeError, match=message):
            with_covariates(*load(tmp_path, text, "abc"), [name])
    with pytest.raises(WsipipeError, match="row 3: age of p is '51' here but '50' in row 2"):
        with_covariates(*load(tmp_path, text, "abc", pool_patients=True), ["age"])


def test_flags_name_columns_over_the_usual_headings(tmp_path):
    text = "patient,donor,site,lab,label\na,p,colon,Bern,x\nb,p,liver,Lyon,y"
    cohort, _ = load(tmp_path, text, "ab", headings={"slide_id": "patient", "case_id": "Donor", "site": "lab"})
    assert [(bag.name, bag.case_id, bag.site) for bag in cohort.bags] == [("a", "p", "Bern"), ("b", "p", "Lyon")]
    with pytest.raises(WsipipeError, match=r"no column is named 'mrn'.*--case-column"):
        load(tmp_path, text, "ab", headings={"case_id": "mrn"})


def test_a_sheet_of_patients_and_their_slides_says_so_and_both_remedies_work(tmp_path):
    slides, stage = (
        [f"patient_00{patient}_node_{node}" for patient in (0, 1) for node in (0, 1)],
        Target(column="stage"),
    )
    rows = ["patient,stage", "patient_000.zip,pN0", *(f"{name}.tif,negative" for name in slides[:2])]
    rows += ["patient_001.zip,pN1", f"{slides[2]}.tif,macro", f"{slides[3]}.tif,negative"]
    with pytest.raises(WsipipeError, match=r"row 3: the column 'patient' mixes slides.*--slide-column patient"):
        load(tmp_path, "\n".join(rows), slides, stage)
    cohort, _ = load(tmp_path, "\n".join(rows), slides, stage, {"slide_id": "patient"})
    assert [bag.case_id for bag in cohort.bags] == ["patient_000"] * 2 + ["patient_001"] * 2
    assert (cohort.target.classes, {left.reason for left in cohort.exclusions}) == (
        ("negative", "macro"),
        {PATIENT_ROW},
    )
    cohort, _ = load(tmp_path, "\n".join(row for row in rows if ".tif" not in row), slides, stage, pool_patients=True)
    assert [len(bag.slide_ids) for bag in cohort.bags] == [2, 2]


def test_long_codes_stay_apart_as_subgroups(tmp_path):
    assert column(tmp_path, [10000001, 10000002], with_subgroups) == ["10000001", "10000002"]

import csv
import io

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from wsipipe.cohort import sheets
from wsipipe.cohort.sheets import read_sheet
from wsipipe.cohort.slide_mpp import read_slide_mpp
from wsipipe.errors import WsipipeError

CLEAN = "slide_id,label\n007,bénin\n1e5,tumor\nNA,tumor\n"
SAVED_AS = {
    "clean": CLEAN.encode(),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "windows": CLEAN.replace("\n", "\r\n").replace(",", ";").encode("cp1252"),
    "unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "old mac": CLEAN.replace("\n", "\r").encode(),
    "no last newline": CLEAN.strip().encode(),
    "title": f"Study 4, final\nsep=,\n\n{CLEAN}".encode(),
    "empty rows": CLEAN.replace("\n", "\n,\n\n").encode(),
    "headings": CLEAN.replace("slide_id,label", "Slide ID,LABEL").encode(),
    "spaces": CLEAN.replace(",", "\xa0 , ").encode(),
    "index": ",slide_id,label\n0,007,bénin\n1,1e5,tumor\n2,NA,tumor\n".encode(),
    "joined files": CLEAN.replace("NA,", "slide_id,label\nNA,").encode(),
}


def write(tmp_path, content):
    path = tmp_path / "sheet.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("form", SAVED_AS)
def test_every_saved_form_reads_the_same(tmp_path, form):
    sheet = read_sheet(write(tmp_path, SAVED_AS[form]), ["label"])
    assert sheet.column("slide_id") == ["007", "1e5", "NA"]
    assert sheet.column("label") == ["bénin", "tumor", "tumor"]


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        ("互撑寥碱互撑寥碱", "utf-8"),
        ("ok 👨‍💻 ✅", "utf-8"),
        pytest.param(
            "Genève",
            "cp1252",
            marks=pytest.mark.xfail(reason="chardet takes it for cp1250, where this byte is č", strict=True),
        ),
        ("Zürich", "cp1252"),
        ("niño", "cp1252"),
        ("złośliwy", "cp1250"),
        ("nádor žádný", "cp1250"),
        ("опухоль", "cp1251"),
    ],
)
def test_short_sheets_keep_their_letters(tmp_path, name, encoding):
    path = write(tmp_path, f"slide_id,label\na,{name}\nb,normal\n".encode(encoding))
    assert read_sheet(path, ["label"]).column("label") == [name, "normal"]


def test_workbook_with_a_cover_sheet_numbers_and_merged_cells(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Read me"])
    workbook.create_sheet("empty")
    table = workbook.create_sheet()
    for row in ([], ["Cohort"], [None, "Patient ID", "slide_id", "label"], [None, "P1", 7, 1], [None, None, "007", 0]):
        table.append(row)
    table.merge_cells("B4:B5")
    workbook.save(path := tmp_path / "labels.xlsx")
    sheet = read_sheet(path, ["label"])
    assert [sheet.column(name) for name in ("case_id", "slide_id", "label")] == [["P1", "P1"], ["7", "007"], ["1", "0"]]
    assert sheet.row_numbers == [4, 5]
    workbook.copy_worksheet(table)
    workbook.save(path)
    with pytest.raises(WsipipeError, match="2 worksheets"):
        read_sheet(path, ["label"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("slide_id,label\n", "no rows"),
        ("Test_001,Tumor\nTest_002,Normal\n", "no header row.*Row 1 reads: Test_001, Tumor"),
        ("slide_id;grade\na;1\n", "no column is named 'label'.*slide_id, grade.*--target"),
        ("slide_id,label\na,x\nb,tumor, invasive\n", "row 3: 3 cells under 2 headings"),
        ('slide_id,label\na,"x\nb,y\n', "row 2: a quote is never closed"),
        ("slide_id,label,Label\na,x,y\n", "2 different columns"),
        (b"PK\x03\x04 cut short", "cannot open the workbook"),
        (b"II*\0" + bytes(300) + bytes(range(256)), "neither text nor"),
    ],
)
def test_bad_sheets_name_the_cause(tmp_path, content, message):
    with pytest.raises(WsipipeError, match=f"sheet.csv.*{message}"):
        read_sheet(write(tmp_path, content), ["label"]).column("label")


def test_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(sheets, "MAX_ROWS", 100)
    assert len(read_sheet(write(tmp_path, "slide_id,label\n" + "a,b\n" * 100), ["label"]).rows) == 100
    with pytest.raises(WsipipeError, match="limit of 100 rows"):
        read_sheet(write(tmp_path, "slide_id,label\n" + "a,b\n" * 101), ["label"])
    monkeypatch.setattr(sheets, "MAX_FILE_MB", 0)
    with pytest.raises(WsipipeError, match="limit of 0 MB"):
        read_sheet(tmp_path / "sheet.csv", ["label"])
    with pytest.raises(WsipipeError, match="cannot read"):
        read_sheet(tmp_path / "absent.csv", ["label"])


cells = st.text("xy01 ,;|\t\"'.éж腫", min_size=1, max_size=8).map(str.strip).filter(bool)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.tuples(cells, cells), min_size=1, max_size=5), st.sampled_from(",;\t|"))
def test_what_csv_writes_is_read_back(tmp_path_factory, rows, separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([("slide_id", "label"), *rows])
    sheet = read_sheet(write(tmp_path_factory.getbasetemp(), text.getvalue()), ["label"])
    assert list(map(tuple, sheet.rows)) == rows


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.binary(max_size=40))
def test_any_bytes_give_rows_or_a_message(tmp_path_factory, tail):
    path = write(tmp_path_factory.getbasetemp(), b"slide_id,label\n" + tail)
    try:
        assert read_sheet(path, ["label"]).rows
    except WsipipeError as error:
        assert str(path) in str(error)


def test_slide_mpp(tmp_path):
    path = write(tmp_path, "Slide ID;MPP\na.1.SVS;0,499\n007;0,25\nc.ome.tif;1\nd;\n")
    assert read_slide_mpp(path) == {"a.1": 0.499, "007": 0.25, "c": 1}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a;0.5\na.svs;0.25", "row 3: a has mpp"),
        ("a;0", "row 2: mpp is 0"),
        ("a;40x", "row 2.*not a number"),
        ("a;1,250", "row 2.*decimals or thousands"),
        ("a;0,5\nb;0.5", "one decimal mark"),
    ],
)
def test_bad_slide_mpp(tmp_path, rows, message):
    with pytest.raises(WsipipeError, match=message):
        read_slide_mpp(write(tmp_path, f"slide_id;mpp\n{rows}\n"))

import csv
import io

import pytest

from tests.made_cohorts import REGRESSION, SURVIVAL, hold_out, make_cohort
from wsipipe.cohort.splits import plan_folds
from wsipipe.views.tables import csv_text, exclusions_csv, held_out_rows, split_rows


@pytest.mark.parametrize("text", ["=1+1", "+a", "-a", "@SUM(A1)", " =1", "\t=1", "-1+1", "a;=1", "a\r=1"])
def test_text_never_becomes_a_formula(text):
    for separator in ",;\t":
        rows = csv.reader(io.StringIO(csv_text([{text: text}]), newline=None), delimiter=separator)
        assert not any(cell.strip().startswith(tuple("=+-@")) for row in rows for cell in row)


def test_numbers_and_ordinary_ids_are_unchanged():
    row = {"a": -0.5, "b": "-1", "c": "TCGA-05", "d": "007", "e": None}
    assert csv_text([row]) == "a,b,c,d,e\n-0.5,-1,TCGA-05,007,\n"


def test_prediction_columns():
    cohort = make_cohort([0])
    assert csv_text(held_out_rows(cohort, hold_out(cohort, [0.75]))).splitlines() == [
        "slide_id,case_id,fold,label,prediction,p_normal,p_tumor",
        "s0,p0,0,normal,tumor,0.25,0.75",
    ]
    cohort = make_cohort([-2], REGRESSION)
    repeated = csv_text(held_out_rows(cohort, hold_out(cohort, [-1.5]) + hold_out(cohort, [3], 1)))
    assert repeated == "slide_id,case_id,repeat,fold,label,prediction\ns0,p0,0,0,-2,-1.5\ns0,p0,1,0,-2,3\n"
    cohort = make_cohort([7], SURVIVAL, events=[True])
    assert (
        csv_text(held_out_rows(cohort, hold_out(cohort, [-1])))
        == "slide_id,case_id,fold,time,event,risk,risk_group\ns0,p0,0,7,1,-1,low\n"
    )
    assert exclusions_csv(cohort) == "id,reason,detail\n"


def test_splits_have_one_row_for_each_slide():
    cohort = make_cohort([0, 1] * 5)
    plan = plan_folds(cohort)
    rows = list(csv.DictReader(io.StringIO(csv_text(split_rows(cohort, plan)))))
    assert [row["slide_id"] for row in rows] == [bag.name for bag in cohort.bags]
    assert all(row[f"fold_{row['fold']}"] == "test" for row in rows)
    assert [index for index, row in enumerate(rows) if row["fold_2"] == "val"] == plan.folds[2].val

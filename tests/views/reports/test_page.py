import re
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pypdfium2
import pytest
from markupsafe import escape
from msgspec.structs import replace

from tests.made_cohorts import BINARY, REGRESSION, SURVIVAL, hold_out, make_cohort
from wsipipe.cohort.splits import plan_folds
from wsipipe.results import MAIN_METRIC, METRIC_TITLES, Estimate, Exclusion, Target
from wsipipe.stats.comparison import Contender
from wsipipe.stats.evaluation import evaluate
from wsipipe.stats.site_audit import audit_sites
from wsipipe.views.exhibits.digits import estimate_text, estimate_texts, rough
from wsipipe.views.reports.contents import Report
from wsipipe.views.reports.page import report_document

AWKWARD = "<script>$\\frac$ 腫瘍 & co"


def document_of(cohort, held_out, name="abmil", **parts):
    return report_document(Report(name, cohort, held_out, evaluate(cohort, held_out), **parts))


def pdf_text(content):
    return " ".join(" ".join(page.get_textpage().get_text_bounded() for page in pypdfium2.PdfDocument(content)).split())


@pytest.mark.parametrize(
    ("target", "chart"), [(BINARY, "precision_recall"), (REGRESSION, "scatter"), (SURVIVAL, "kaplan_meier")]
)
def test_a_training_report_is_complete_and_each_exhibit_is_a_file(target, chart):
    rng = np.random.default_rng(0)
    values = np.arange(40) % 2 if target.classes else rng.random(40)
    cohort = make_cohort(values, target, sites=np.arange(40) % 4, events=np.arange(40) % 3)
    held_out = hold_out(cohort, rng.random(40)) + hold_out(cohort, rng.random(40), 1)
    audit, rival = audit_sites(cohort, held_out, rng.random((40, 3))), Contender("rival", cohort, held_out)
    history = [SimpleNamespace(stage="mhim", epoch=n, train_loss=1 / n, val_loss=None, val_score=None) for n in (1, 2)]
    parts = {"histories": [history], "audit": audit, "comparisons": [rival.minus(rival)], "methods": ["128 µm wide."]}
    document = document_of(cohort, held_out, plan=plan_folds(cohort), **parts)
    page, files = document.html(), document.exhibit_files()
    interval = estimate_texts(evaluate(cohort, held_out).by_slide.metrics[MAIN_METRIC[target.task]])[1]
    for expected in (interval, "Training loss", audit.sentence, "rival", "128 µm wide.", "not for diagnosis"):
        assert expected in page
    assert "Validation loss" not in page
    links = {
        link for link in re.findall(r'(?:href="|src="|url\()([^")]*)', page) if not link.startswith(("#", "data:"))
    }
    assert links == files.keys() > {f"figures/{chart}.svg", "tables/sites.csv"}
    assert len(files) == 2 * page.count("<svg") + page.count("<table")
    assert "Epoch" in pdf_text(files["figures/train_loss.pdf"]) and b"/Type3" not in files["figures/train_loss.pdf"]
    assert b">Epoch</text>" in files["figures/train_loss.svg"]


def test_names_are_escaped_and_shown():
    cohort = make_cohort([0, 1, 2] * 4, Target(column=AWKWARD, classes=("=a", "_b", AWKWARD)), sites=[AWKWARD, "x"] * 6)
    bags = tuple(replace(bag, name=AWKWARD + bag.name) for bag in cohort.bags)
    cohort = replace(cohort, bags=bags, notes=(AWKWARD,), exclusions=(Exclusion(AWKWARD, "blank label", AWKWARD),))
    held_out = hold_out(cohort, np.random.default_rng(0).dirichlet([1, 1, 1], 12))
    document = document_of(cohort, held_out, AWKWARD, audit=audit_sites(cohort, held_out))
    assert "<script" not in document.html() and f">{escape(AWKWARD)}</td>" in document.html()
    files = document.exhibit_files()
    assert {"=a", "_b", AWKWARD} < set(ElementTree.fromstring(files["figures/roc.svg"]).itertext())
    assert b"\n'=a," in files["tables/confusion.csv"]


def test_a_prediction_on_one_class_shows_the_auc_as_undefined():
    cohort = make_cohort([1, 1])
    assert '<div class="figure">undefined</div>' in document_of(cohort, hold_out(cohort, [0.8, 0.9])).html()


@pytest.mark.parametrize(
    ("estimate", "text"),
    [
        ((0.95012, 0.93144, 0.96778), "0.950 (0.931 to 0.968)"),
        ((0.7312, 0.5234, 0.9123), "0.73 (0.52 to 0.92)"),
        ((1, 0.99981, 1), "1.000 (0.999 to 1.000)"),
        ((412.337, 380.1, 455.9), "412 (380 to 456)"),
        ((0.000123, 0.000101, 0.000151), "0.00012 (0.00010 to 0.00016)"),
        ((4.21, 0.512, 34.6), "4.21 (0.51 to 34.60)"),
    ],
)
def test_digits_follow_the_intervals_width(estimate, text):
    assert estimate_text(Estimate(*estimate)) == text
    assert [rough(value) for value in (0.8712, 0.996, 1, 0.0213, 66.3, 0)] == [
        "0.87",
        "0.996",
        "1.00",
        "0.021",
        "66",
        "0.00",
    ]


def test_a_report_prints_whole_and_fits_a_phone(tmp_path, page):
    classes, sites = [f"kind{number:02d}" for number in range(14)], [f"site{number:02d}" for number in range(66)]
    cohort = make_cohort(np.arange(462) % 14, Target(classes=tuple(classes)), sites=sites * 7)
    cohort = replace(cohort, exclusions=tuple(Exclusion(f"gone{number}", "blank label") for number in range(40)))
    held_out = hold_out(cohort, np.random.default_rng(0).dirichlet([1] * 14, 462), folds=np.arange(462) % 3)
    document = document_of(cohort, held_out, plan=plan_folds(cohort, 3), audit=audit_sites(cohort, held_out))
    (tmp_path / "report.html").write_text(document.html())
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto((tmp_path / "report.html").as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    printed = pdf_text(page.pdf(format="A4"))
    assert all(site in printed for site in sites) and "the first 30 of 40 rows" in printed
    by_fold, legend = printed.partition("Results by fold")[2], printed.partition("Held-out metrics")[0]
    assert all(word in by_fold for word in (METRIC_TITLES["brier"].split()[0], "Calibration", *classes))
    assert all(legend.count(name) == 2 for name in classes)
    strokes = re.findall(r"stroke: (#\w+); stroke-width: 1.5", document.exhibit_files()["figures/roc.svg"].decode())
    assert len(set(strokes)) == 10

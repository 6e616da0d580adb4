import re
from types import SimpleNamespace

import numpy as np
import pytest
from markupsafe import escape
from msgspec.structs import replace

from tests.made_cohorts import BINARY, REGRESSION, SURVIVAL, hold_out, make_cohort
from wsipipe.cohort.splits import plan_folds
from wsipipe.results import MAIN_METRIC, Exclusion, Target
from wsipipe.stats.evaluation import compare, evaluate
from wsipipe.stats.site_audit import audit_sites
from wsipipe.views.reports.page import render_report

AWKWARD = "<script>$\\frac$ 腫瘍 & co"


@pytest.mark.parametrize(
    ("target", "chart"), [(BINARY, "Precision and recall"), (REGRESSION, "against true"), (SURVIVAL, "Kaplan-Meier")]
)
def test_training_report_is_complete_and_self_contained(target, chart):
    rng = np.random.default_rng(0)
    values = np.arange(40) % 2 if target.classes else rng.random(40)
    cohort = make_cohort(values, target, sites=np.arange(40) % 4, events=np.arange(40) % 3)
    held_out = hold_out(cohort, rng.random(40)) + hold_out(cohort, rng.random(40), 1)
    evaluation, audit = evaluate(cohort, held_out), audit_sites(cohort, held_out, rng.random((40, 3)))
    history = [SimpleNamespace(stage="mhim", epoch=n, train_loss=1 / n, val_loss=None, val_score=None) for n in (1, 2)]
    page = render_report(
        "abmil",
        cohort,
        evaluation,
        plan=plan_folds(cohort),
        methods=["Patches were 128 µm wide."],
        histories=[history],
        audit=audit,
        comparisons=[compare(cohort, held_out, "rival", held_out)],
        synthetic=True,
    )
    score = evaluation.by_slide.metrics[MAIN_METRIC[target.task]]
    for expected in (
        score.interval,
        chart,
        "Training loss",
        audit.sentence,
        "rival",
        "Patches were 128 µm wide. The cohort held 40 slides",
        "slides are synthetic",
        "For research, not for diagnosis",
    ):
        assert expected in page
    assert "Validation loss" not in page
    assert all(link.startswith(("#", "data:")) for link in re.findall(r'(?:href="|src="|url\()([^")]*)', page))


def test_names_are_escaped_and_shown():
    cohort = make_cohort([0, 1, 2] * 4, Target(column=AWKWARD, classes=("a", "b", AWKWARD)), sites=[AWKWARD, "x"] * 6)
    bags = tuple(replace(bag, name=AWKWARD + bag.name) for bag in cohort.bags)
    cohort = replace(cohort, bags=bags, notes=(AWKWARD,), exclusions=(Exclusion(AWKWARD, "blank label", AWKWARD),))
    held_out = hold_out(cohort, np.random.default_rng(0).dirichlet([1, 1, 1], 12))
    page = render_report(AWKWARD, cohort, evaluate(cohort, held_out), audit=audit_sites(cohort, held_out))
    assert "<script" not in page
    assert f"</i>{escape(AWKWARD)}</span>" in page
    assert "synthetic" not in page


def test_a_prediction_on_one_class_shows_the_auc_as_undefined():
    cohort = make_cohort([1, 1])
    page = render_report("abmil", cohort, evaluate(cohort, hold_out(cohort, [0.8, 0.9])))
    assert '<div class="figure">undefined</div>' in page
    assert "applied unchanged" in page

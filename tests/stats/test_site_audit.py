import numpy as np
import pytest

from tests.made_cohorts import REGRESSION, SURVIVAL, hold_out, make_cohort
from wsipipe.stats.site_audit import audit_sites

SITES = np.arange(240) % 6
NOISE = np.random.default_rng(0).normal(size=(240, 6))


def test_sites_with_one_class_each_are_named_plainly():
    cohort = make_cohort(SITES % 2, sites=SITES)
    audit = audit_sites(cohort, hold_out(cohort, np.full(240, 0.9)), NOISE + 6 * np.eye(6)[SITES])
    assert audit.confounded and audit.sentence.startswith("Each of the 6 sites has only one class")
    assert audit.label_from_site == 1 and audit.site_from_features > 0.95
    assert [(row.labels, row.metrics["accuracy"]) for row in audit.sites[:2]] == [([40, 0], 0), ([0, 40], 1)]


def test_unrelated_sites_score_near_chance():
    cohort = make_cohort(NOISE[:, 0] > 0, sites=SITES)
    audit = audit_sites(cohort, hold_out(cohort, np.full(240, 0.9)), NOISE)
    assert not audit.confounded
    assert (audit.label_from_site, audit.site_from_features) == pytest.approx((0.5, 1 / 6), abs=0.12)


@pytest.mark.parametrize("target", [REGRESSION, SURVIVAL])
def test_a_site_effect_on_a_number_is_found(target):
    cohort = make_cohort(10 + 5 * SITES + NOISE[:, 0], target, sites=SITES, events=np.ones(240))
    audit = audit_sites(cohort, hold_out(cohort, NOISE[:, 1]))
    assert audit.confounded and audit.label_from_site > 0.85


def test_no_audit_without_sites():
    cohort = make_cohort([0, 1])
    assert audit_sites(cohort, hold_out(cohort, [0.1, 0.9])) is None

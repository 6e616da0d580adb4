import numpy as np
import pandas
import pytest
from lifelines import CoxPHFitter, KaplanMeierFitter
from lifelines.statistics import logrank_test
from msgspec.structs import replace
from scipy import stats

from tests.made_cohorts import SURVIVAL, hold_out, make_cohort
from wsipipe.stats.cox import fit_cox
from wsipipe.stats.evaluation import evaluate
from wsipipe.stats.hazards import hazard_ratios, log_rank_p
from wsipipe.stats.scored_rows import by_repeat


def made_survival(seed, count=150, coarseness=1):
    rng = np.random.default_rng(seed)
    terms = np.c_[rng.normal(size=count), rng.normal(60, 10, count), rng.random(count) < 0.3]
    time = np.ceil(20 * rng.exponential(size=count) / np.exp(terms[:, 0] + terms[:, 2]) / coarseness)
    return terms, time, rng.random(count) < 0.7


@pytest.mark.parametrize("coarseness", [0.001, 1, 20])
@pytest.mark.parametrize("seed", range(3))
def test_cox_matches_lifelines_with_few_ties_or_many_in_any_strata(seed, coarseness):
    terms, time, event = made_survival(seed, coarseness=coarseness)
    table = pandas.DataFrame(terms, columns=list("abc")).assign(time=time, event=event)
    table["fold"] = table.index % (1 + 2 * seed)
    expected = CoxPHFitter().fit(table, "time", "event", strata="fold")
    fit = fit_cox(terms, time, event, list(table.groupby("fold").indices.values()))
    assert fit.coefficients == pytest.approx(expected.params_.to_numpy(), abs=1e-4)
    assert fit.standard_errors == pytest.approx(expected.standard_errors_.to_numpy(), rel=1e-4)


def test_terms_that_cannot_be_estimated_do_not_spoil_the_others():
    terms, time, event = made_survival(0)
    never_dies = ~event & (np.arange(len(event)) % 3 == 0)
    troubled = np.c_[terms[:, 0], never_dies, np.ones(len(time)), terms[:, 1], 2 * terms[:, 1]]
    fit = fit_cox(troubled, time, event, [np.arange(len(time))])
    without = fit_cox(terms[:, :2], time, event, [np.flatnonzero(~never_dies)])
    assert np.isnan(fit.coefficients[1:]).all()
    assert fit.coefficients[0] == pytest.approx(without.coefficients[0], abs=1e-4)


def test_groups_numbers_at_risk_and_events_are_by_patient_and_by_each_folds_cutoff():
    terms, time, event = made_survival(1)
    patient = np.r_[np.arange(150), np.arange(40)]
    cohort = make_cohort(time[patient], SURVIVAL, patients=patient, events=event[patient])
    parts = hold_out(cohort, terms[patient, 0], folds=patient % 2)
    held_out = [replace(part, risk_cutoff=cutoff) for part, cutoff in zip(parts, (0.5, -0.2), strict=True)]
    is_high = terms[:, 0] > np.where(np.arange(150) % 2, -0.2, 0.5)
    at_risk = evaluate(cohort, held_out).details.at_risk
    for name, members in {"Low risk": ~is_high, "High risk": is_high}.items():
        table = KaplanMeierFitter().fit(time[members], event[members]).event_table
        assert at_risk.counts[name] == [table.at_risk[table.index >= t].head(1).sum() for t in at_risk.times]
    ratio = hazard_ratios(cohort, held_out)[0]
    table = pandas.DataFrame({"high": is_high, "time": time, "event": event, "fold": np.arange(150) % 2})
    fitted = CoxPHFitter().fit(table, "time", "event", strata="fold").summary.loc["high"]
    expected = fitted[["exp(coef)", "exp(coef) lower 95%", "exp(coef) upper 95%"]]
    assert (ratio.ratio.value, ratio.ratio.low, ratio.ratio.high) == pytest.approx(expected, rel=5e-3)
    assert ratio.p_value == pytest.approx(stats.chi2.sf(fitted.z**2 / 2, 1), rel=5e-3)
    assert (ratio.patients, ratio.events) == (150, event.sum())


def test_two_equal_folds_give_the_log_rank_test_of_one():
    terms, time, event = made_survival(2, count=40, coarseness=5)
    cohort, is_high = make_cohort(np.tile(time, 2), SURVIVAL, events=np.tile(event, 2)), terms[:, 0] > 0
    held_out = hold_out(cohort, np.tile(terms[:, 0], 2), folds=np.repeat([0, 1], 40))
    expected = logrank_test(time[is_high], time[~is_high], event[is_high], event[~is_high]).p_value
    assert evaluate(cohort, held_out).details.log_rank_p == pytest.approx(expected)


@pytest.mark.parametrize("site_effect", [0, 1])
def test_cross_validated_noise_is_seldom_significant(site_effect):
    rng, fold, found = np.random.default_rng(0), np.arange(100) % 5, []
    for _ in range(300):
        features = rng.normal(size=(100, 30)) + site_effect * rng.normal(size=(5, 30))[fold]
        time = rng.exponential(size=100) * np.exp(site_effect * rng.normal(size=5))[fold]
        earliness = np.log(time).mean() - np.log(time)
        likeness_to_training = features @ features.T * (fold[:, None] != fold)
        cohort = make_cohort(time, SURVIVAL, events=np.ones(100))
        held_out = hold_out(cohort, likeness_to_training @ earliness, folds=fold)
        ratios = hazard_ratios(cohort, held_out)
        assert all((one.p_value < 0.05) != (one.ratio.low <= 1 <= one.ratio.high) for one in ratios if one.p_value)
        found.append([*(one.p_value or 1 for one in ratios), log_rank_p(by_repeat(cohort, held_out)[0]) or 1])
    assert (np.array(found) < 0.05).mean(0).max() < 0.07


@pytest.mark.parametrize(("events", "risks"), [([0, 0, 0], [1, -1, 2]), ([1, 1, 1], [1, 1, 1]), ([1], [1])])
def test_a_cohort_that_defines_no_ratio_gives_none(events, risks):
    cohort = make_cohort(range(1, len(events) + 1), SURVIVAL, events=events)
    assert all(one.ratio.value is None for one in hazard_ratios(cohort, hold_out(cohort, risks)))

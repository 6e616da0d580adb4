import msgspec
import numpy as np
import pytest
from scipy import stats
from sklearn import metrics as sk

from tests.made_cohorts import REGRESSION, SURVIVAL, hold_out, make_cohort
from wsipipe.errors import WsipipeError
from wsipipe.results import Estimate, Evaluation, Target
from wsipipe.stats.comparison import Contender
from wsipipe.stats.evaluation import evaluate
from wsipipe.stats.metrics import metrics, statistics_by_fold
from wsipipe.stats.scored_rows import by_repeat
from wsipipe.views.summary import summary_lines

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def values(level):
    return {name: estimate.value for name, estimate in level.metrics.items()}


def made(kind, count=150):
    """Scores are rounded, so that there are ties."""
    rng = np.random.default_rng(1)
    if kind == "binary":
        truth = (rng.random(count) < 0.3).astype(int)
        return make_cohort(truth), truth, np.round(1 / (1 + np.exp(1 - rng.normal(2 * truth))), 2)
    if kind == "three":
        truth = rng.integers(3, size=count)
        scores = rng.integers(1, 9, (count, 3)) + 3 * np.eye(3)[truth]
        return make_cohort(truth, Target(classes=("a", "b", "c"))), truth, scores / scores.sum(1, keepdims=True)
    truth = rng.integers(1, 30, count)
    scores = np.round(truth + rng.normal(0, 9, count))
    if kind == "regression":
        return make_cohort(truth, REGRESSION), truth, scores
    return make_cohort(truth, SURVIVAL, events=rng.random(count) < 0.6), truth, -scores


def test_binary_metrics_match_scikit_learn():
    cohort, truth, scores = made("binary")
    evaluation, called = evaluate(cohort, hold_out(cohort, scores)), scores > 0.5
    bins = np.minimum((scores * 10).astype(int), 9)
    assert values(evaluation.by_slide) == pytest.approx(
        {
            "auc": sk.roc_auc_score(truth, scores),
            "average_precision": sk.average_precision_score(truth, scores),
            "accuracy": sk.accuracy_score(truth, called),
            "balanced_accuracy": sk.balanced_accuracy_score(truth, called),
            "f1": sk.f1_score(truth, called),
            "sensitivity": sk.recall_score(truth, called),
            "specificity": sk.recall_score(truth, called, pos_label=0),
            "brier": sk.brier_score_loss(truth, scores),
            "ece": sum(np.mean(bins == b) * abs(np.mean((scores - truth)[bins == b])) for b in set(bins)),
        }
    )
    assert evaluation.details.confusion == sk.confusion_matrix(truth, called).tolist()
    (roc,) = evaluation.details.roc
    assert np.trapezoid(roc.y, roc.x) == pytest.approx(sk.roc_auc_score(truth, scores), abs=0.005)
    assert evaluation.details.mistakes[0].size == pytest.approx(np.abs(scores - truth).max())
    assert msgspec.json.decode(msgspec.json.encode(evaluation), type=Evaluation) == evaluation


def test_three_class_metrics_match_scikit_learn():
    cohort, truth, scores = made("three")
    found = values(evaluate(cohort, hold_out(cohort, scores)).by_slide)
    assert found["auc"] == pytest.approx(sk.roc_auc_score(truth, scores, multi_class="ovr"))
    assert found["f1"] == pytest.approx(sk.f1_score(truth, scores.argmax(1), average="macro"))
    assert found["brier"] == pytest.approx(sk.brier_score_loss(truth, scores))


def test_regression_metrics_match_scipy_and_scikit_learn():
    cohort, truth, scores = made("regression")
    assert values(evaluate(cohort, hold_out(cohort, scores)).by_slide) == pytest.approx(
        {
            "r2": sk.r2_score(truth, scores),
            "mae": sk.mean_absolute_error(truth, scores),
            "rmse": sk.root_mean_squared_error(truth, scores),
            "pearson": stats.pearsonr(truth, scores).statistic,
            "spearman": stats.spearmanr(truth, scores).statistic,
        }
    )


def test_survival_matches_lifelines():
    lifelines = pytest.importorskip("lifelines")
    cohort, time, risk = made("survival")
    event, high = np.array([bag.event for bag in cohort.bags]), risk > 0
    evaluation = evaluate(cohort, hold_out(cohort, risk))
    c_index = lifelines.utils.concordance_index(time, -risk, event)
    assert values(evaluation.by_patient)["c_index"] == pytest.approx(c_index)
    log_rank = lifelines.statistics.logrank_test(time[high], time[~high], event[high], event[~high])
    assert evaluation.details.log_rank_p == pytest.approx(log_rank.p_value, rel=1e-6, abs=0)
    curve = evaluation.details.kaplan_meier[1]
    expected = lifelines.KaplanMeierFitter().fit(time[high], event[high]).predict(curve.x)
    assert curve.y == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("kind", ["binary", "three", "regression", "survival"])
def test_a_weight_equals_repeating_the_row(kind):
    cohort, _, scores = made(kind)
    (rows,) = by_repeat(cohort, hold_out(cohort, scores))
    weights = np.random.default_rng(0).poisson(1, len(rows)) + 1
    weighted = statistics_by_fold(cohort.target.task, [rows])(weights[None].astype(float))
    repeated = metrics(cohort.target.task, [rows[np.repeat(np.arange(len(rows)), weights)]])
    assert {name: value[0, 0] for name, value in weighted.items()} == pytest.approx(repeated)


def test_intervals_match_the_binomial_and_do_not_narrow_with_copied_slides():
    cohort, truth, scores = made("binary", 300)
    copies = make_cohort(np.repeat(truth, 4), patients=np.repeat(np.arange(300), 4))
    accuracy = evaluate(cohort, hold_out(cohort, scores)).by_slide.metrics["accuracy"]
    binomial = 2 * 1.96 * np.sqrt(accuracy.value * (1 - accuracy.value) / 300)
    assert accuracy.high - accuracy.low == pytest.approx(binomial, rel=0.12)
    of_copies = evaluate(copies, hold_out(copies, np.repeat(scores, 4))).by_slide.metrics["accuracy"]
    # Resampling weights are not whole numbers, so the sums differ by rounding.
    assert msgspec.structs.asdict(of_copies) == pytest.approx(msgspec.structs.asdict(accuracy), abs=1e-12)


def test_patients_are_averaged_and_mixed_ones_left_out():
    cohort = make_cohort([1, 1, 0, 0, 0, 1], patients=[0, 0, 1, 1, 2, 2])
    evaluation = evaluate(cohort, hold_out(cohort, [0.9, 0.3, 0.6, 0.2, 0.5, 0.5]))
    assert (evaluation.by_patient.count, evaluation.mixed_patients) == (2, 1)
    assert values(evaluation.by_patient)["brier"] == pytest.approx(0.4**2)
    assert summary_lines(evaluation)[1].startswith("Held out, 2 patients: AUC 1.000")


def test_repeats_are_averaged():
    cohort = make_cohort([0, 0, 1, 1])
    evaluation = evaluate(cohort, hold_out(cohort, [0.1, 0.2, 0.8, 0.9]) + hold_out(cohort, [0.1, 0.8, 0.2, 0.9], 1))
    assert [part.metrics["auc"] for part in evaluation.by_repeat] == [1, 0.75]
    assert values(evaluation.by_slide)["auc"] == 0.875


@pytest.mark.parametrize("count", [1, 3])
def test_undefined_metrics_are_none(count):
    for cohort, metric in [
        (make_cohort([1] * count), "auc"),
        (make_cohort([0] * count), "auc"),
        (make_cohort([0.1] * count, REGRESSION), "r2"),
        (make_cohort([5] * count, SURVIVAL), "c_index"),
    ]:
        evaluation = evaluate(cohort, hold_out(cohort, [0.2, 0.7, 0.9][:count]))
        assert values(evaluation.by_slide)[metric] is None
        assert "undefined" in summary_lines(evaluation)[0]


def test_a_score_that_is_not_finite_is_refused():
    cohort = make_cohort([0, 1])
    with pytest.raises(WsipipeError, match="no finite score for s1"):
        evaluate(cohort, hold_out(cohort, [0.2, np.nan]))


def compare(cohort, ours, name, theirs):
    return Contender("", cohort, ours).minus(Contender(name, cohort, theirs))


def test_paired_test_matches_a_paired_scipy_bootstrap():
    cohort, truth, scores = made("regression")
    worse = scores + np.random.default_rng(2).normal(0, 6, len(scores))
    ours = hold_out(cohort, scores)
    comparison = compare(cohort, ours, "worse", hold_out(cohort, worse))

    def gain(truth, first, second, axis):
        return ((second - truth) ** 2 - (first - truth) ** 2).mean(axis) / truth.var(axis)

    expected = stats.bootstrap((truth, scores, worse), gain, paired=True, method="percentile", random_state=0)
    difference = comparison.difference
    assert (difference.low, difference.high) == pytest.approx(tuple(expected.confidence_interval), abs=0.04)
    assert comparison.p_value < 0.05
    assert compare(cohort, ours, "same", ours).p_value == 1


def test_the_headline_and_the_roc_curve_are_means_of_the_folds_whatever_each_folds_scale():
    cohort, truth, scores = made("binary")
    folds = np.arange(len(truth)) % 3
    evaluation = evaluate(cohort, hold_out(cohort, (scores + folds) / 3, folds=folds))
    aucs = [sk.roc_auc_score(truth[folds == fold], scores[folds == fold]) for fold in range(3)]
    auc, (roc,) = evaluation.by_slide.metrics["auc"], evaluation.details.roc
    assert (auc.value, auc.sd, auc.folds) == pytest.approx((np.mean(aucs), np.std(aucs, ddof=1), 3))
    assert np.trapezoid(roc.y, roc.x) == pytest.approx(np.mean(aucs), abs=0.005)
    assert f"AUC {np.mean(aucs):.3f} (95% CI {auc.interval}; mean of 3 folds, SD" in summary_lines(evaluation)[0]
    rival = hold_out(cohort, scores, folds=folds)
    assert compare(cohort, hold_out(cohort, (scores + folds) / 3, folds=folds), "rival", rival).difference.value == 0


def test_risks_are_ranked_and_halved_only_within_their_fold():
    cohort, _, risk = made("survival")
    folds = np.arange(len(risk)) % 3
    parts = hold_out(cohort, risk + 100 * folds, folds=folds)
    shifted = evaluate(cohort, [msgspec.structs.replace(part, risk_cutoff=100 * part.fold) for part in parts])
    plain = evaluate(cohort, hold_out(cohort, risk, folds=folds))
    assert shifted.by_patient == plain.by_patient
    assert shifted.details.kaplan_meier == plain.details.kaplan_meier


@pytest.mark.parametrize("task", ["classes", "survival"])
def test_noise_scores_a_half_although_each_fold_adds_its_own_prior(task):
    folds, estimates = np.arange(100) % 5, []
    level = np.array([0.15, 0.3, 0.5, 0.7, 0.85])[folds]
    for seed in range(40):
        rng = np.random.default_rng(seed)
        if task == "classes":
            cohort = make_cohort(rng.random(100) < level)
        else:
            cohort = make_cohort(rng.exponential(1 / level), SURVIVAL, events=rng.random(100) < 0.7)
        scores = (1 - level + rng.random(100) / 10) / 2
        estimates.append(next(iter(evaluate(cohort, hold_out(cohort, scores, folds=folds)).by_slide.metrics.values())))
    assert np.mean([estimate.value for estimate in estimates]) == pytest.approx(0.5, abs=0.03)
    assert sum(estimate.low < 0.5 < estimate.high for estimate in estimates) >= 36


def test_a_fold_without_a_class_is_named_and_left_out_of_the_mean():
    cohort = make_cohort([0, 1, 0, 1, 0, 0])
    evaluation = evaluate(cohort, hold_out(cohort, [0.1, 0.9, 0.6, 0.4, 0.2, 0.3], folds=np.arange(6) // 2))
    auc, accuracy = (evaluation.by_slide.metrics[name] for name in ("auc", "accuracy"))
    assert (auc.value, auc.folds, accuracy.folds) == (0.5, 2, 3)
    assert "Fold 2 tests no slide of tumor, so it has no AUC" in summary_lines(evaluation)[-1]


@pytest.mark.parametrize("count", [12, 200])
@pytest.mark.parametrize("noise", [0, 1])
@pytest.mark.parametrize("kind", ["binary", "regression", "survival"])
def test_every_interval_has_a_width_and_holds_its_estimate(kind, noise, count):
    rng, truth = np.random.default_rng(0), np.arange(count)
    cohort, scores = {
        "binary": (make_cohort(truth % 2), np.abs(truth % 2 - noise * rng.random(count) * 0.7)),
        "regression": (make_cohort(truth, REGRESSION), truth + noise * rng.normal(size=count)),
        "survival": (make_cohort(truth, SURVIVAL, events=truth >= 0), noise * rng.normal(size=count) - truth),
    }[kind]
    held_out = hold_out(cohort, scores, folds=truth % 3)
    for estimate in (
        *evaluate(cohort, held_out).by_slide.metrics.values(),
        compare(cohort, held_out, "", held_out).difference,
    ):
        assert estimate.low <= estimate.value <= estimate.high
        assert estimate.low < estimate.high


def test_a_flawless_result_gets_the_exact_binomial_interval():
    cohort = make_cohort([0] * 30 + [1] * 10)
    found = evaluate(cohort, hold_out(cohort, [0.1] * 30 + [0.9] * 10)).by_slide.metrics
    for name, count in {"auc": 10, "sensitivity": 10, "specificity": 30, "accuracy": 40}.items():
        assert found[name].low == pytest.approx(stats.binomtest(count, count).proportion_ci().low)
    assert Estimate(1, 0.9998, 1).interval == "0.999 to 1.000"

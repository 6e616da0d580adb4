"""The report of a training run or a labelled prediction, as one self-contained page."""

from collections import Counter
from collections.abc import Sequence

from wsipipe import results
from wsipipe.results import Cohort, Comparison, EpochRecord, Evaluation, ModelPart, Plan, SiteAudit
from wsipipe.views.pages import render
from wsipipe.views.reports.charts import learning_charts, result_charts
from wsipipe.views.reports.methods import statistics_sentences


def render_report(
    name: str,
    cohort: Cohort,
    evaluation: Evaluation,
    *,
    plan: Plan | None = None,
    methods: Sequence[str] = (),
    histories: Sequence[Sequence[EpochRecord]] = (),
    audit: SiteAudit | None = None,
    comparisons: Sequence[Comparison] = (),
    parts: Sequence[ModelPart] = (),
    guided_folds: int = 0,
    is_calibrated: bool = True,
    synthetic: bool = False,
) -> str:
    """`plan` is None for a labelled prediction. `histories` holds one list of epochs for each fold.

    `methods` are the sentences about tiling, the encoder and the model. `guided_folds` counts the folds with
    detectors, and `is_calibrated` says that each fold had a validation set.
    """
    return render(
        "report.html",
        results=results,
        name=name,
        cohort=cohort,
        cohort_rows=_cohort_rows(cohort),
        exclusion_counts=Counter(exclusion.reason for exclusion in cohort.exclusions),
        evaluation=evaluation,
        plan=plan,
        audit=audit,
        comparisons=comparisons,
        parts=parts,
        guided_folds=guided_folds,
        synthetic=synthetic,
        charts=result_charts(evaluation),
        learning_charts=learning_charts(histories),
        methods=" ".join(
            [*methods, *statistics_sentences(cohort, evaluation, plan, bool(comparisons or parts), is_calibrated)]
        ),
    )


def _cohort_rows(cohort: Cohort) -> list[tuple[str, int, int, int]]:
    """A title and its numbers of slides, patients and sites."""
    subsets = [
        (name, [bag for bag in cohort.bags if bag.value == index]) for index, name in enumerate(cohort.target.classes)
    ]
    if cohort.target.task == "survival":
        subsets = [
            (name, [bag for bag in cohort.bags if bag.event == event])
            for name, event in (("Event", True), ("Censored", False))
        ]
    return [
        (
            title,
            sum(len(bag.slide_ids) for bag in bags),
            len({bag.case_id for bag in bags}),
            len({bag.site for bag in bags if bag.site}),
        )
        for title, bags in (*subsets, ("All", list(cohort.bags)))
    ]

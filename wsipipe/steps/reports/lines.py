"""What a command prints of a model's metrics."""

from wsipipe.views import summary
from wsipipe.workspace.models import Metrics


def finding_lines(metrics: Metrics, is_held_out: bool = True) -> list[str]:
    """The leading figures first."""
    return [
        *summary.summary_lines(metrics.evaluation, is_held_out),
        *summary.hazard_lines(metrics.hazard_ratios),
        *summary.covariate_lines(metrics.covariates),
        *summary.subgroup_lines(metrics.subgroups),
        *summary.site_lines(metrics.site_audit),
        *summary.comparison_lines(metrics.parts, metrics.comparisons),
    ]

"""What a command prints of a model's metrics."""

from wsipipe.views import summary
from wsipipe.workspace.models import Metrics


def finding_lines(metrics: Metrics) -> list[str]:
    """The leading figures first."""
    return [
        *summary.summary_lines(metrics.evaluation),
        *summary.hazard_lines(metrics.hazard_ratios),
        *summary.covariate_lines(metrics.covariates),
        *summary.subgroup_lines(metrics.subgroups),
        *summary.site_lines(metrics.site_audit),
        *summary.comparison_lines(metrics.parts, metrics.comparisons),
    ]

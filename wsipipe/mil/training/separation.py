"""How well a score, or a set of features, tells the training slides apart."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from wsipipe.results import CLASS_TASKS


class Cuts(NamedTuple):
    """For each of K scores, the threshold that best sets one group of slides apart."""

    log_likelihood_ratio: Tensor  # [K]
    group: Tensor  # [K]: the one that is commoner above the threshold
    is_above: Tensor  # [slides, K]


def target_contrasts(targets: np.ndarray, task: str) -> Tensor:
    """[slides, groups], largest for a slide's own group: its class, or whether it lies above what was expected."""
    if task in CLASS_TASKS:
        return functional.one_hot(torch.tensor(np.unique(targets, return_inverse=True)[1])).float()
    if task == "regression":
        excess = targets - targets.mean()
    else:  # the martingale residual: events seen, less those expected in the time that the patient was followed
        time, event = targets.T
        _, moment, leaving = np.unique(time, return_inverse=True, return_counts=True)
        hazard = np.bincount(moment, event) / leaving[::-1].cumsum()[::-1]
        excess = event - hazard.cumsum()[moment]
    return torch.tensor(np.column_stack([-excess, excess]), dtype=torch.float32)


def best_cuts(scores: Tensor, groups: Tensor) -> Cuts:
    """`scores` are [slides, K], and `groups` [slides, G] is one-hot."""

    def log_likelihood(members: Tensor, count: Tensor) -> Tensor:
        return torch.xlogy(members, members / count) + torch.xlogy(count - members, 1 - members / count)

    ranked, order = scores.sort(0, descending=True)
    above = torch.arange(1, len(groups) + 1, device=groups.device)[:, None]
    everyone, is_between_scores = above[-1], ranked > ranked.roll(-1, 0)
    ratios, places = [], []
    for is_member in groups.T:
        members_above, members = is_member[order].cumsum(0), is_member.sum()
        apart = log_likelihood(members_above, above) + log_likelihood(members - members_above, everyone - above)
        is_usable = is_between_scores & (members_above / above > members / everyone)
        ratio, place = torch.where(is_usable, apart - log_likelihood(members, everyone), 0).max(0)
        ratios.append(ratio)
        places.append(place)
    ratio, group = torch.stack(ratios).max(0)
    thresholds = ranked.gather(0, torch.stack(places).gather(0, group[None]))
    return Cuts(ratio, group, scores >= thresholds)


def leave_one_out_error(features: Tensor, targets: Tensor) -> float:
    """The mean squared error of ridge regression from [slides, D] to [slides, G], at the best of four penalties."""
    left, singular, _ = torch.linalg.svd(features - features.mean(0), full_matrices=False)
    centred, variances, errors = targets - targets.mean(0), singular.square(), []
    for penalty in (0.01, 0.1, 1, 10):
        shrunk = left * variances / (variances + penalty * variances.mean() + 1e-12)
        leverage = (shrunk * left).sum(1, keepdim=True) + 1 / len(features)
        residuals = (centred - shrunk @ (left.T @ centred)) / (1 - leverage)
        errors.append(float(residuals.square().mean()))
    return min(errors)

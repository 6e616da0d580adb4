"""Fits the patch scorer in a few passes over the bags, with no gradient descent on its weights.

A detector is a matched filter: the covariance between the bags' targets and their summed patches, whitened by the
covariance of all patches. The first round sums every patch. Each later round sums only those that the one before scored
highest, so common tissue cancels between the classes and a rare lesion remains.

A training bag is always scored by detectors that were fitted without it. The weights of the detectors, and the
attention prior that the network trains with, therefore rest on scores as noisy as a new slide's.
"""

from collections.abc import Iterable

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from wsipipe.mil.layers import Standardiser
from wsipipe.mil.networks.scorer import SCALES, PatchScorer, scan, smooth_max
from wsipipe.mil.training.context import FitContext

_PARTS = 10
_LEAST_CHOSEN = 256  # patches in all training bags; a detector made from fewer is mostly noise
_LARGEST_FLOOR = 0.25  # in a tiny cohort, that minimum gives way at this share of the patches
_SPARSITY = 2.0  # a detector is used only if one standard deviation of its finding saves this much total loss
_RIDGE = 0.5  # keeps the trust finite where the training bags are separable


class _MatchedFilters:
    """Makes detectors [parts + 1, K, D]: row j is fitted without part j of the training bags, the last on them all."""

    def __init__(
        self, directions: Tensor, sample: Tensor, covariance: Tensor, standardiser: Standardiser, context: FitContext
    ) -> None:
        self.sample, self.covariance, self.standardiser = sample, covariance, standardiser
        # With about as many patches as features the covariance is mostly noise, which whitening would amplify.
        shrinkage = max(context.hp.scorer_shrinkage, (sample.shape[1] / len(sample)) ** 2)
        ridge = shrinkage * covariance.diagonal().mean().clamp(min=1e-12)
        self.factor = torch.linalg.cholesky_ex(covariance.diagonal_scatter(covariance.diagonal() + ridge)).L
        least_share = min(_LEAST_CHOSEN / sum(context.store.sizes[bag] for bag in context.train), _LARGEST_FLOOR)
        shares = torch.tensor([context.hp.scorer_wide_share, context.hp.scorer_narrow_share]).clamp(min=least_share)
        self.ranks = ((1 - shares) * (len(sample) - 1)).long().repeat_interleave(len(directions) // SCALES)

        pull = _pull(directions, context)
        parts = min(_PARTS, len(pull))
        # Dealing the bags in the order of their targets gives each part its share of every class.
        order = np.lexsort(pull.T.cpu().numpy())
        self.part_of = [int(rank) % parts for rank in order.argsort()]
        included = (torch.tensor(self.part_of) != torch.arange(parts + 1)[:, None]).to(pull.device)
        means = included.float() @ pull / included.sum(1, keepdim=True).clamp(min=1)
        self.contrast = (pull[:, None] - means) * included.T[..., None]  # [bags, parts + 1, K]

    def fit(self, sums: Iterable[Tensor]) -> Tensor:
        """`sums` has each training bag's standardised patches, summed for each detector: [K, D] or [D]."""
        difference = self.contrast.new_zeros(*self.contrast.shape[1:], self.sample.shape[1])
        for contrast, total in zip(self.contrast, sums, strict=True):
            difference.addcmul_(contrast[..., None], total)
        weight = torch.cholesky_solve(difference.flatten(0, 1).T, self.factor).T
        deviation = (weight @ self.covariance * weight).sum(1, keepdim=True).sqrt()
        return torch.where(deviation > 0, weight / deviation, 0).view_as(difference)

    def thresholds(self, weights: Tensor) -> Tensor:
        """The scores [parts + 1, K] above which each detector has its share of all patches."""
        scores = (scan(self.sample, part, self.standardiser) for part in weights)
        return torch.cat([part.sort(0).values.gather(0, self.ranks.to(part.device)[None]) for part in scores])


def _pull(directions: Tensor, context: FitContext) -> Tensor:
    """How much each training bag's loss asks for each direction, [bags, K]. For classes this is the centred label."""
    outputs = directions.new_zeros(len(context.train), directions.shape[1], requires_grad=True)
    (gradient,) = torch.autograd.grad(context.objective.loss(outputs, context.targets_of(context.train)).sum(), outputs)
    return -gradient @ directions.T


def _sum_of_chosen(features: Tensor, chosen: Tensor, standardiser: Standardiser) -> Tensor:
    """Sum each detector's chosen [N, K] standardised patches, as a share of the bag: [K, D]."""
    rows = chosen.any(1).nonzero()[:, 0]
    return chosen[rows].T.float() @ standardiser(features[rows]) / len(features)


def train_scorer(
    scorer: PatchScorer, standardiser: Standardiser, sample: Tensor, covariance: Tensor, context: FitContext
) -> None:
    """Fit `scorer`, and fill in the context's priors and verdicts. `sample` holds patches of the training bags."""
    hp, store = context.hp, context.store
    filters = _MatchedFilters(scorer.directions, sample, covariance, standardiser, context)
    bags = list(zip(context.train, filters.part_of, strict=True))

    def chosen_sums(weights: Tensor) -> Iterable[Tensor]:
        thresholds = filters.thresholds(weights)
        for bag, part in bags:
            features = store.read(bag)
            chosen = scan(features, weights[part], standardiser) >= thresholds[part]
            yield _sum_of_chosen(features, chosen, standardiser)

    weights = filters.fit(standardiser(store.mean(bag)) for bag in context.train)
    for _ in range(hp.scorer_rounds):
        weights = filters.fit(chosen_sums(weights))
    scorer.weight = weights[-1].clone()

    found = weights.new_empty(len(bags), len(scorer.trust))
    for row, (bag, part) in zip(found, bags, strict=True):
        row.copy_(smooth_max(scan(store.read(bag), weights[part], standardiser), scorer.sharpness))
    _fit_trust(scorer, found, context)
    for bag, part in [*bags, *((bag, -1) for bag in context.val)]:
        prior, verdict = scorer.guide(scan(store.read(bag), weights[part], standardiser))
        context.priors[bag], context.verdicts[bag] = prior.cpu(), verdict


def _fit_trust(scorer: PatchScorer, found: Tensor, context: FitContext) -> None:
    """Weigh the detectors by a sparse, non-negative regression of the targets on their findings [bags, K]."""
    mean, deviation = found.mean(0), found.std(0, correction=0).clamp(min=1e-3)
    targets, sizes = context.targets_of(context.train), [len(scorer.trust), len(scorer.bias)]

    def adopt(values: Tensor) -> Tensor:
        weights, bias = values.split(sizes)
        scorer.trust = weights / deviation
        scorer.bias = bias - (mean * scorer.trust) @ scorer.directions
        return weights

    def objective(values: np.ndarray) -> tuple[float, np.ndarray]:
        parameters = found.new_tensor(values).requires_grad_()
        weights = adopt(parameters)
        loss = context.objective.loss(scorer.to_output(found), targets).sum()
        loss = loss + _SPARSITY * weights.sum() + _RIDGE * weights.square().sum() / 2
        return loss.item(), torch.autograd.grad(loss, parameters)[0].double().cpu().numpy()

    bounds = [(0, None)] * sizes[0] + [(None, None)] * sizes[1]
    adopt(found.new_tensor(minimize(objective, np.zeros(sum(sizes)), jac=True, method="L-BFGS-B", bounds=bounds).x))
    fitted, blind = (context.objective.loss(scale * scorer.to_output(found), targets).sum() for scale in (1, 0))
    scorer.merit = (1 - fitted / blind).nan_to_num(0).clamp(0, 1)

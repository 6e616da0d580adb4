"""Looks for focal findings that tell the training slides apart, which attention on small samples would never meet.

Candidates are clusters of unusual patches, made without labels. Those whose presence marks a group of slides are
widened from one look of a finding to the finding. They are kept only if pooling by them predicts clearly better.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from wsipipe.mil.memory import DETECTOR_COMPONENTS, MOST_DETECTORS, panel_size
from wsipipe.mil.networks.detectors import Detectors
from wsipipe.mil.networks.network import Network
from wsipipe.mil.networks.reducer import Components
from wsipipe.mil.options import SampledOptions
from wsipipe.mil.training.context import FitContext
from wsipipe.mil.training.pool import Choice, Pool, PoolReader, uniform_rows
from wsipipe.mil.training.separation import best_cuts, leave_one_out_error, target_contrasts

_CANDIDATES, _CLUSTERED_PATCHES, _CLUSTERING_ROUNDS = 768, 20_000, 6
_LEAST_LOG_LIKELIHOOD_RATIO = 10.0
_SOFTNESS = 0.05  # of the soft maximum over a slide's cosines
_WIDENING_DEVIATIONS = (2.0, 2.5)  # by round: a patch this far above the mean cosine is part of the finding
_ERROR_TO_BEAT = 0.85  # as a share of the error without detectors
_WHITENING_RIDGE = 1e-3
_ALIKE = 0.8  # the cosine above which two widened directions are one finding
# A low prior keeps a finding's share of the tissue readable, and a high one lets two patches outweigh thousands.
_HEIGHTS, _HEIGHT_SLACK = (3, 6, 12), 1.3  # the lowest is taken whose error is within this factor of the least


def guided_pool(network: Network, components: Components | None, context: FitContext, options: SampledOptions) -> Pool:
    """Fit the network's detectors, if any help. Return the training bags' pool, with the patches that they fire on."""
    reader, chosen = PoolReader(context.store, network.reducer, options, len(context.train)), None
    if network.detectors and components:
        chosen = _Search(network, network.detectors, components, reader, context).run()
    return reader.read(chosen or [reader.uniform(bag) for bag in context.train], network.axes)


class _Search:
    """Works on a panel of the training bags. Directions are unit vectors among whitened components."""

    def __init__(
        self, network: Network, detectors: Detectors, components: Components, reader: PoolReader, context: FitContext
    ) -> None:
        self._network, self._detectors, self._reader, self._train = network, detectors, reader, context.train
        self._panel = [self._train[index] for index in uniform_rows(len(self._train), panel_size(reader.kept))]
        self._contrasts = target_contrasts(context.targets[self._panel], context.task).to(context.store.device)
        self._groups = functional.one_hot(self._contrasts.argmax(1)).float()
        # A small lesion shows in weak components too, so detectors see more of them than the network does.
        count = max(DETECTOR_COMPONENTS, network.reducer.width)
        self._axes = components.axes[:, :count]
        self._whitening = (components.variances[:count] + _WHITENING_RIDGE).rsqrt()
        self._seed_axes = (self._axes * self._whitening)[:, : network.reducer.width]

    def run(self) -> list[Choice] | None:
        """The patches to keep of each training bag, or None if no detector is worth having."""
        seeds, marked = self._find_seeds()
        if not len(seeds):
            return None

        def response(patches: Tensor) -> Tensor:
            return (functional.normalize(patches) @ seeds.T.to(patches.dtype)).amax(1)

        def choose(bag: int) -> Choice:
            return self._reader.best(bag, self._seed_axes, response)

        chosen = {bag: choose(bag) for bag in self._panel}
        self._detectors.filters = self._fit_filters(list(chosen.values()), seeds, marked)
        if not (self._detectors.count and self._guidance_pays(list(chosen.values()))):
            self._detectors.filters = self._detectors.filters[:, :0]
            return None
        return [chosen.get(bag) or choose(bag) for bag in self._train]

    def _read_directions(self, choices: list[Choice]) -> Pool:
        pool = self._reader.read(choices, self._seed_axes)
        pool.replace_patches(functional.normalize)
        return pool

    def _find_seeds(self) -> tuple[Tensor, Tensor]:
        """The candidates [K, network's components] whose presence marks a group of slides, and that group for each."""
        unusual = self._read_directions([self._reader.unusual(bag, with_sample=False) for bag in self._panel])
        shuffled = unusual.patches[torch.randperm(len(unusual.patches))[:_CLUSTERED_PATCHES]]
        candidates = _cluster_centres(shuffled.to(unusual.dtype))
        survey = self._read_directions([self._reader.unusual(bag, with_sample=True) for bag in self._panel])
        cuts = best_cuts(_presence(survey, candidates), self._groups)
        passing = int((cuts.log_likelihood_ratio > _LEAST_LOG_LIKELIHOOD_RATIO).sum())
        best = cuts.log_likelihood_ratio.topk(min(passing, MOST_DETECTORS)).indices
        return candidates[best], cuts.group[best]

    def _fit_filters(self, choices: list[Choice], seeds: Tensor, marked: Tensor) -> Tensor:
        """Widen the seeds and test them again. Return those that hold, as filters [D, K]."""
        pool, count = self._reader.read(choices, self._axes), len(self._whitening)
        # Divided by the length before whitening, which carries over better to slides from other sources
        length_factor = (count / self._network.reducer.width) ** 0.5
        whitening = (self._whitening / length_factor).to(pool.dtype)
        pool.replace_patches(lambda patches: patches * whitening / self._detectors.lengths(patches))
        directions = functional.pad(seeds, (0, count - seeds.shape[1]))
        for deviations in _WIDENING_DEVIATIONS:
            directions = _widened(pool, directions, self._groups[:, marked], deviations)
        directions = _merged(directions)
        cuts = best_cuts(_presence(pool, directions), self._groups)
        typical = (_strongest(pool, directions) * cuts.is_above).sum(0) / cuts.is_above.sum(0)
        holds = (cuts.log_likelihood_ratio > _LEAST_LOG_LIKELIHOOD_RATIO) & (typical > 0)
        scaled = directions[holds] / typical[holds, None] / length_factor
        return self._axes * self._whitening @ scaled.T

    def _guidance_pays(self, choices: list[Choice]) -> bool:
        """Set the prior's height. Say whether a ridge model on the bags' means and deviations gains clearly by it."""
        plain = self._reader.read(choices, self._network.axes)

        def error(pool: Pool) -> float:
            reduced = replace(pool, patches=pool.patches[:, : self._network.reducer.width])
            return leave_one_out_error(_moments(reduced), self._contrasts)

        errors = {}
        for height in _HEIGHTS:
            self._detectors.height.fill_(height)
            errors[height] = error(plain.reweighted(plain.per_patch(self._detectors.prior)))
        least = min(errors.values())
        self._detectors.height.fill_(next(height for height in _HEIGHTS if errors[height] <= _HEIGHT_SLACK * least))
        return least < _ERROR_TO_BEAT * error(plain)


def _cluster_centres(points: Tensor) -> Tensor:
    """Spherical k-means of shuffled unit vectors."""
    centres = points[:_CANDIDATES].float()
    for _ in range(_CLUSTERING_ROUNDS):
        nearest = (points @ centres.T.to(points.dtype)).max(1).indices
        centres = functional.normalize((1e-3 * centres).index_add_(0, nearest, points.float()))  # an empty one stays
    return centres


def _merged(directions: Tensor) -> Tensor:
    """Those that have come to show one finding are averaged, since the strongest of many would be the noisiest."""
    merged = []
    while len(directions):
        is_alike = directions @ directions[0] > _ALIKE
        is_alike[0] = True
        merged.append(directions[is_alike].sum(0))
        directions = directions[~is_alike]
    return functional.normalize(torch.stack(merged))


def _cosines(patches: Tensor, directions: Tensor) -> Tensor:
    # A length is only an estimate, and one that is far too short must not overflow the soft maximum.
    return (patches @ directions.T.to(patches.dtype)).float().clamp_(-2, 2)


def _presence(pool: Pool, directions: Tensor) -> Tensor:
    """[bags, K]: a soft maximum of each bag's cosines."""
    return pool.means(lambda patches: _cosines(patches, directions).div_(_SOFTNESS).exp_()).log()


def _strongest(pool: Pool, directions: Tensor) -> Tensor:
    """[bags, K]: each bag's highest cosine."""
    highest = directions.new_full((pool.bag_count, len(directions)), -1)
    for patches, owners, _ in pool.blocks():
        cosines = _cosines(patches, directions)
        highest.scatter_reduce_(0, owners[:, None].expand_as(cosines), cosines, "amax")
    return highest


def _widened(pool: Pool, directions: Tensor, is_member: Tensor, deviations: float) -> Tensor:
    """Turn each direction to what its near patches have in the marked slides [bags, K] and lack in the others."""
    cosines = replace(pool, patches=pool.per_patch(lambda patches: _cosines(patches, directions)), dtype=torch.float32)
    mean, mean_square = cosines.means(_with_squares).mean(0).chunk(2)
    threshold = mean + deviations * (mean_square - mean.square()).relu().sqrt()
    contrast = is_member / is_member.sum(0) - (1 - is_member) / (1 - is_member).sum(0)
    total = torch.zeros_like(directions)
    for (patches, owners, shares), (block, _, _) in zip(pool.blocks(), cosines.blocks(), strict=True):
        weights = (block > threshold) * shares[:, None] * contrast[owners]
        total += weights.T.to(patches.dtype) @ patches
    return functional.normalize(total)


def _with_squares(values: Tensor) -> Tensor:
    values = values.float()
    return torch.cat([values, values.square()], 1)


def _moments(pool: Pool) -> Tensor:
    """[bags, 2 width]: each bag's mean and standard deviation."""
    mean, mean_square = pool.means(_with_squares).chunk(2, 1)
    return torch.cat([mean, (mean_square - mean.square()).relu().sqrt()], 1)

"""The default training: many small, noisy samples of the bags in each step, and the average of the weights."""

import copy
import itertools
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from wsipipe.errors import WsipipeError
from wsipipe.mil.batch import Batch, unpadded
from wsipipe.mil.networks.network import Network
from wsipipe.mil.objectives import CLASS_OBJECTIVES, Cox, Objective, Regression
from wsipipe.mil.options import SURVIVAL_RATE, MhimOptions, SampledOptions, many_class_rate
from wsipipe.mil.training.checkpoint import NO_FINITE_LOSS
from wsipipe.mil.training.context import FitContext
from wsipipe.mil.training.masking import surviving_rows
from wsipipe.mil.training.optimiser import Adam, follow
from wsipipe.mil.training.pool import Pool
from wsipipe.results import CLASS_TASKS
from wsipipe.stats.calibration import best_shift

_WARM_UP_SHARE = 1 / 8  # of the steps, which are left out of the average
_NOISE_PATCHES = 8192
_CENTRING_STEPS = 8
# The rest of a prior is added to attention. A sample of nothing but lesion would leave attention to all else untrained.
_MOST_DRAWN_PRIOR = 6.0
# A diffuse signal needs slow, noisy training, or the network learns each slide's stain. A focal one does not.
_FOCAL_RATE, _FOCAL_NOISE = 4.0, 0.5


def _draw(ladder: Tensor, marks: Tensor) -> Tensor:
    """The items in whose stretch of a cumulative sum the marks fall."""
    return torch.searchsorted(ladder, marks).clamp(max=len(ladder) - 1)


class SampledTrainer:
    """Trains on a pool, drawing patches in proportion to exp(prior). With `mhim`, the average is also the teacher."""

    def __init__(
        self, network: Network, pool: Pool, context: FitContext, options: SampledOptions, mhim: MhimOptions | None
    ) -> None:
        self._network, self._pool, self._context, self._options, self._mhim = network, pool, context, options, mhim
        self._device, targets = pool.patches.device, context.targets[context.train]
        self._objective = self._choose_objective(targets).to(self._device)
        self._targets = self._objective.encode(targets).to(self._device)
        self._chances = self._bag_chances(targets)
        prior = pool.per_patch(network.detectors.prior) if network.detectors else torch.zeros_like(pool.shares)
        drawn_prior = prior.clamp(max=_MOST_DRAWN_PRIOR)
        # In float64, or rounding would add up until a bag was given its neighbour's patches
        self._patch_ladder = pool.reweighted(drawn_prior.double()).shares.cumsum(0)
        self._biases = prior - drawn_prior
        pool.patches = pool.patches[:, : network.reducer.width]

        is_focal = network.detectors is not None and network.detectors.count > 0
        faster, noise = (_FOCAL_RATE, _FOCAL_NOISE) if is_focal else (1.0, 1.0)
        if context.task == "survival":
            faster *= SURVIVAL_RATE
        if context.task == "classification":
            faster = max(faster, many_class_rate(context.outputs))
        by_epochs = math.ceil(options.epochs * pool.bag_count / options.bags_per_step)
        self.steps = max(options.min_steps, by_epochs)
        self._learning_rate = faster * options.learning_rate
        self._prepare_noise(noise)

    def _choose_objective(self, targets: np.ndarray) -> Objective:
        if self._context.task in CLASS_TASKS:
            return CLASS_OBJECTIVES[self._context.task](np.ones(self._context.outputs))
        return Regression(targets) if self._context.task == "regression" else Cox()

    def _bag_chances(self, targets: np.ndarray) -> np.ndarray:
        """Patients count equally. Classes, and bags with and without an event, count by the root of their number."""
        _, patient, bags_of_patient = np.unique(
            self._context.groups[self._context.train], return_inverse=True, return_counts=True
        )
        chances, task = 1 / bags_of_patient[patient], self._context.task
        if task == "survival" or (task in CLASS_TASKS and self._options.balance_classes):
            strata = (targets[:, 1] if task == "survival" else targets).astype(int)
            chances /= np.sqrt(np.bincount(strata, chances))[strata]
        return chances / chances.sum()

    def _prepare_noise(self, scale: float) -> None:
        """Noise that varies as the slides do, and as the patches do."""
        pool, options = self._pool, self._options
        looks = pool.means(lambda patches: patches)
        self._looks = scale * options.bag_noise * (looks - looks.mean(0))
        others = pool.patches[torch.randint(len(pool.patches), (_NOISE_PATCHES,))].float()
        grain = scale * (others - others.mean(0)) + torch.randn_like(others)
        self._grain = (options.tile_noise * grain).to(pool.dtype)

    def _bags_of_each_step(self) -> Iterator[Tensor]:
        """Without end. Each round draws every bag as nearly in proportion to its chance as it can."""
        ladder, per_step = torch.tensor(self._chances.cumsum(), device=self._device), self._options.bags_per_step
        count = per_step * math.ceil(len(ladder) / per_step)
        while True:
            marks = (torch.randperm(count, device=self._device) + torch.rand(1, device=self._device).double()) / count
            yield from _draw(ladder, marks).split(per_step)

    def sample(self, bags: Tensor) -> Batch:
        """`sampled_tiles` patches of each bag: one from each equal part of its weight."""
        size = self._options.sampled_tiles
        within_part = torch.rand(len(bags), size, device=self._device, dtype=torch.float64)
        marks = bags[:, None] + (torch.arange(size, device=self._device) + within_part) / size
        rows = _draw(self._patch_ladder, marks)
        return unpadded(self._pool.patches[rows].to(self._pool.dtype), self._biases[rows])

    def _add_noise(self, patches: Tensor) -> None:
        bag_count, size, _ = patches.shape
        looks = self._looks[torch.randint(len(self._looks), (bag_count,), device=self._device)]
        patches += (torch.randn(bag_count, 1, device=self._device) * looks).to(patches.dtype)[:, None]
        patches += functional.embedding(
            torch.randint(len(self._grain), (bag_count, size), device=self._device), self._grain
        )

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self._device.type, torch.bfloat16, self._pool.dtype == torch.bfloat16)

    def _loss(self, bags: Tensor, teacher: Network, progress: float) -> Tensor:
        batch = self.sample(bags)
        self._add_noise(batch.patches)
        with self._autocast():
            if self._mhim:
                taught = teacher(batch)
                rows = surviving_rows(taught.masking_scores, self._mhim, progress)
                kept = torch.arange(len(bags), device=self._device)[:, None], rows
                batch = unpadded(batch.patches[kept], batch.bias[kept])
            pooled = self._network(batch)
            pooled = pooled._replace(output=pooled.output.float())
            loss = self._network.aggregator.loss(pooled, batch, self._objective, self._targets[bags]).mean()
        if self._mhim:
            loss = loss + self._mhim.consistency_weight * self._objective.disagreement(
                pooled.output, taught.output.float()
            )
        return loss

    def run(self) -> Network:
        """Return the average of the weights, as a new network."""
        drawn_log_shares = self._start_at_the_drawn_shares()
        average = copy.deepcopy(self._network).eval().requires_grad_(False)
        optimiser = Adam(
            self._network.train().parameters(), self._learning_rate, self._options.weight_decay, decoupled=True
        )
        bags_of_each_step = self._bags_of_each_step()
        for epoch, steps in enumerate(np.array_split(range(self.steps), min(self._options.epochs, self.steps)), 1):
            losses = []
            for step, bags in zip(steps.tolist(), bags_of_each_step, strict=False):
                loss = self._loss(bags, average, step / self.steps)
                optimiser.descend(loss)
                follow(average, self._network, 1 - 1 / max(1, step - _WARM_UP_SHARE * self.steps))
                losses.append(loss.detach())
            record = self._context.record("student" if self._mhim else "network", epoch, torch.stack(losses).mean())
            if record.train_loss is None:
                raise WsipipeError(NO_FINITE_LOSS)
        self._set_units(average, drawn_log_shares)
        return average

    @torch.no_grad()
    def _start_at_the_drawn_shares(self) -> Tensor | None:
        """Let a classifier begin by knowing how often each class is drawn, and return the logs of those shares."""
        if self._context.task not in CLASS_TASKS:
            return None
        shares = np.bincount(self._context.targets[self._context.train], self._chances, self._context.outputs)
        log_shares = torch.tensor(shares.clip(min=1e-6), dtype=torch.float32, device=self._device).log()
        for head in self._network.heads():
            head.bias.add_(log_shares)
        return log_shares

    @torch.no_grad()
    def _set_units(self, network: Network, drawn_log_shares: Tensor | None) -> None:
        """Logits weigh the classes equally, values are in the target's units, and a typical patient's risk is 0."""
        network.spread.fill_(self._objective.spread)
        network.centre.fill_(self._objective.centre)
        if self._context.task == "regression":
            return
        steps = list(itertools.islice(self._bags_of_each_step(), _CENTRING_STEPS))
        with self._autocast():
            outputs = torch.cat([network(self.sample(bags)).output for bags in steps]).float()
        if drawn_log_shares is None:  # Cox's likelihood leaves the level free
            network.centre -= outputs.mean()
        else:  # without the noise every bag's deviation is lower, which shifts all logits
            labels = self._targets[torch.cat(steps)]
            network.centre += outputs.new_tensor(best_shift(outputs.cpu().numpy(), labels.cpu().numpy()))
            network.centre -= drawn_log_shares - drawn_log_shares.mean()

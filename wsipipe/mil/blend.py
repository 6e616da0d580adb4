"""Decides how much of the output comes from the network, and how much from the tile scorer."""

import torch

from wsipipe.mil.fold import Fold
from wsipipe.mil.loop import Trainer
from wsipipe.mil.network import Network

_LARGEST_STRETCH = 3
_LEAST_SHARE = 0.05
# A good scorer carries over to other laboratories better than the network does, which validation slides from the
# training laboratories cannot show. These are the log-odds by which a flawless scorer starts ahead.
_HEAD_START = 12.0


def fit_stretch(network: Network, fold: Fold) -> None:
    """Noise and label smoothing make a network timid. Scale its output to fit the training bags without them."""
    outputs, targets = Trainer(network, fold).outputs(fold.train), fold.targets_of(fold.train)
    stretches = torch.linspace(1, _LARGEST_STRETCH, 21, device=outputs.device)
    losses = torch.stack([fold.task.loss(stretch * outputs, targets).sum() for stretch in stretches])
    network.stretch = stretches[losses.argmin()].clone()


def fit_share(network: Network, fold: Fold) -> None:
    """Give the network the probability, after seeing the validation bags, that it is the better of the two."""
    if network.scorer is None or not fold.val:
        return
    outputs, targets = network.stretch * Trainer(network, fold).outputs(fold.val), fold.targets_of(fold.val)
    verdicts = torch.stack([fold.verdicts[bag] for bag in fold.val])
    saved = (fold.task.loss(verdicts, targets) - fold.task.loss(outputs, targets)).sum()
    network.share = (saved - _HEAD_START * network.scorer.merit).sigmoid().clamp(min=_LEAST_SHARE)

"""Decides how much of the output comes from the network, and how much from the patch scorer."""

import torch

from wsipipe.mil.networks.network import Network
from wsipipe.mil.training.context import FitContext
from wsipipe.mil.training.loop import Trainer

_LARGEST_STRETCH = 3
_LEAST_SHARE = 0.05
# A good scorer carries over to other laboratories better than the network does, which validation slides from the
# training laboratories cannot show. These are the log-odds by which a flawless scorer starts ahead.
_HEAD_START = 12.0


def fit_stretch(network: Network, context: FitContext) -> None:
    """Noise and label smoothing make a network timid. Scale its output to fit the training bags without them."""
    outputs, targets = Trainer(network, context).outputs(context.train), context.targets_of(context.train)
    stretches = torch.linspace(1, _LARGEST_STRETCH, 21, device=outputs.device)
    losses = torch.stack([context.objective.loss(stretch * outputs, targets).sum() for stretch in stretches])
    network.stretch = stretches[losses.argmin()].clone()


def fit_share(network: Network, context: FitContext) -> None:
    """Give the network the probability, after seeing the validation bags, that it is the better of the two."""
    if network.scorer is None or not context.val:
        return
    outputs, targets = network.stretch * Trainer(network, context).outputs(context.val), context.targets_of(context.val)
    verdicts = torch.stack([context.verdicts[bag] for bag in context.val])
    saved = (context.objective.loss(verdicts, targets) - context.objective.loss(outputs, targets)).sum()
    network.share = (saved - _HEAD_START * network.scorer.merit).sigmoid().clamp(min=_LEAST_SHARE)

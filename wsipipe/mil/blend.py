"""Decides how much of the output comes from the network, and how much from the tile scorer."""

import torch
from torch import Tensor

from wsipipe.mil.fold import Fold
from wsipipe.mil.scorer import TileScorer

_LEAST_SHARE = 0.05
# A good scorer carries over to other laboratories better than the network does, which validation slides from the
# training laboratories cannot show. These are the log-odds by which a flawless scorer starts ahead.
_HEAD_START = 12.0


def network_share(val_outputs: Tensor, scorer: TileScorer, fold: Fold) -> Tensor:
    """The probability that the network, with outputs [validation bags, outputs], is the better of the two."""
    verdicts, targets = torch.stack([fold.verdicts[bag] for bag in fold.val]), fold.targets_of(fold.val)
    saved = (fold.task.loss(verdicts, targets) - fold.task.loss(val_outputs, targets)).sum()
    return (saved - _HEAD_START * scorer.merit).sigmoid().clamp(min=_LEAST_SHARE)

"""Which weights a run of epochs ends with."""

import copy
import math

import torch
from torch import Tensor

from wsipipe.errors import WsipipeError
from wsipipe.mil.options import WholeBagOptions
from wsipipe.results import EpochRecord

NO_FINITE_LOSS = "Training gave no finite loss. Check the features for NaN or infinity, or lower learning_rate."
_WARM_UP_SHARE = 0.25  # of the epochs, which are left out of the average


class Checkpoint:
    """Keeps the best epoch's weights, or their running mean. An undefined figure never beats a defined one."""

    def __init__(self, options: WholeBagOptions, epochs: int) -> None:
        self._options, self._warm_up = options, int(epochs * _WARM_UP_SHARE)
        self._rank: tuple[float, ...] = ()
        self._state: dict[str, Tensor] | None = None
        self._worse_epochs = 0

    def offer(self, record: EpochRecord, network: torch.nn.Module) -> None:
        """Consider the weights that an epoch has ended with."""
        if record.train_loss is None or not torch.stack([p.isfinite().all() for p in network.parameters()]).all():
            self._worse_epochs += 1
            return
        if self._options.select_by == "average" and self._state and record.epoch > self._warm_up:
            for name, parameter in network.named_parameters():
                self._state[name].lerp_(parameter.detach(), 1 / (record.epoch - self._warm_up))
            return
        score = -math.inf if record.val_score is None else record.val_score
        fit = -math.inf if record.val_loss is None else -record.val_loss
        # A few validation bags soon reach an AUC of 1, so the loss breaks ties. With neither, the later epoch wins.
        rank = {"score": (score, fit), "loss": (fit,)}.get(self._options.select_by, (0.0,))
        self._worse_epochs = self._worse_epochs + 1 if rank[:1] < self._rank[:1] else 0
        if rank >= self._rank:
            self._rank, self._state = rank, copy.deepcopy(network.state_dict())

    def should_stop(self, epoch: int) -> bool:
        """Whether patience has run out."""
        return epoch >= self._options.min_epochs and 0 < self._options.patience <= self._worse_epochs

    def restore(self, network: torch.nn.Module) -> None:
        """Load the kept weights into the network."""
        if self._state is None:
            raise WsipipeError(NO_FINITE_LOSS)
        network.load_state_dict(self._state)

"""Which weights a run of epochs ends with."""

import copy
import math

import torch
from torch import Tensor

from wsipipe.errors import WsipipeError
from wsipipe.mil.config import Hyperparameters
from wsipipe.results import EpochRecord

_WARM_UP_SHARE = 0.25  # of the epochs, which are left out of the average


class Checkpoint:
    """Keeps the best epoch's weights, or their running mean. An undefined figure never beats a defined one."""

    def __init__(self, hp: Hyperparameters, epochs: int) -> None:
        self._hp, self._warm_up = hp, int(epochs * _WARM_UP_SHARE)
        self._merit: tuple[float, ...] = ()
        self._state: dict[str, Tensor] | None = None
        self._worse_epochs = 0

    def offer(self, record: EpochRecord, network: torch.nn.Module) -> None:
        """Consider the weights that an epoch has ended with."""
        if record.train_loss is None or not torch.stack([p.isfinite().all() for p in network.parameters()]).all():
            self._worse_epochs += 1
            return
        if self._hp.select_by == "average" and self._state and record.epoch > self._warm_up:
            for name, parameter in network.named_parameters():
                self._state[name].lerp_(parameter.detach(), 1 / (record.epoch - self._warm_up))
            return
        score = -math.inf if record.val_score is None else record.val_score
        fit = -math.inf if record.val_loss is None else -record.val_loss
        # A few validation bags soon reach an AUC of 1, so the loss breaks ties. With neither, the later epoch wins.
        merit = {"score": (score, fit), "loss": (fit,)}.get(self._hp.select_by, (0.0,))
        self._worse_epochs = self._worse_epochs + 1 if merit[:1] < self._merit[:1] else 0
        if merit >= self._merit:
            self._merit, self._state = merit, copy.deepcopy(network.state_dict())

    def should_stop(self, epoch: int) -> bool:
        """Whether patience has run out."""
        return epoch >= self._hp.min_epochs and 0 < self._hp.patience <= self._worse_epochs

    def restore(self, network: torch.nn.Module) -> None:
        """Load the kept weights into the network."""
        if self._state is None:
            raise WsipipeError(
                "Training gave no finite loss. Check the features for NaN or infinity, or lower learning_rate."
            )
        network.load_state_dict(self._state)

"""Ways to move weights. Adam is torch's, without the `Optimizer` class, whose imports add 1 s to a `train` of 4 s."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim.adam import adam


def cosine(progress: float) -> float:
    """Falls from 1 to 0 as progress goes from 0 to 1."""
    return (1 + math.cos(math.pi * progress)) / 2


@torch.no_grad()
def follow(average: nn.Module, network: nn.Module, momentum: float) -> None:
    """Move one network's weights towards another's, keeping the share `momentum` of their own."""
    for slow, fast in zip(average.parameters(), network.parameters(), strict=True):
        slow.lerp_(fast, 1 - momentum)


class Adam:
    """Fused Adam with the default betas. With `decoupled` weight decay it is AdamW."""

    def __init__(
        self, parameters: Iterable[Tensor], learning_rate: float, weight_decay: float, *, decoupled: bool = False
    ) -> None:
        self._decoupled = decoupled
        self.learning_rate, self._weight_decay = learning_rate, weight_decay
        self._parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self._means = [torch.zeros_like(parameter) for parameter in self._parameters]
        self._squares = [torch.zeros_like(parameter) for parameter in self._parameters]
        self._steps = [torch.zeros((), device=parameter.device) for parameter in self._parameters]

    def descend(self, loss: Tensor) -> None:
        """Take one step down the gradient of a scalar."""
        gradients = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        with torch.no_grad():
            # The fused kernel reads memory in order, and autograd may return a transposed gradient.
            adam(
                self._parameters, [gradient.contiguous() for gradient in gradients], self._means, self._squares, [],
                self._steps, fused=True, amsgrad=False, beta1=0.9, beta2=0.999, lr=self.learning_rate,
                weight_decay=self._weight_decay, decoupled_weight_decay=self._decoupled, eps=1e-8, maximize=False,
            )  # fmt: skip

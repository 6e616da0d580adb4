"""Adam without `torch.optim.Optimizer`, whose first use imports the compiler and takes longer than a small fit."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim.adam import adam


class Adam:
    """Fused Adam with the default betas and coupled weight decay."""

    def __init__(self, parameters: Iterable[Tensor], learning_rate: float, weight_decay: float) -> None:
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
                weight_decay=self._weight_decay, eps=1e-8, maximize=False,
            )  # fmt: skip

"""A user's own aggregator: a module from a bag [N, width] to outputs [outputs], with or without attention [N]."""

import math
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from wsipipe.errors import UsageError
from wsipipe.mil.batch import Batch, pad
from wsipipe.mil.networks.aggregator import Aggregator, Pooled
from wsipipe.mil.networks.unshared import build_unshared
from wsipipe.mil.seeding import seeded
from wsipipe.settings import AggregatorClass

_BAGS_AT_ONCE = 1024
_PROBE_PATCHES = 512
_PROBE_TOLERANCE = 0.01  # devices round differently


class CustomAggregator(Aggregator):
    """Calls the module on one bag at a time, so that it never meets padding."""

    # Its output for a fixed bag. Weights alone cannot show that the class given at loading is the one that was trained.
    probe_output: Tensor

    def __init__(self, width: int, outputs: int, build: AggregatorClass) -> None:
        super().__init__()
        self._width, self._outputs = width, outputs
        self.module = build_unshared(lambda: build(width, outputs), (_PROBE_PATCHES, width))
        if not any(parameter.requires_grad for parameter in self.module.parameters()):
            raise UsageError("aggregator(width, outputs) must give a torch.nn.Module that has parameters to train.")
        self.register_buffer("probe_output", torch.zeros(outputs))

    def _pool(self, patches: Tensor) -> tuple[Tensor, Tensor | None]:
        result = self.module(patches.clone())  # it may change its input in place
        output, attention = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
        self.has_attention = attention is not None
        output = self._checked(output, self._outputs, patches)
        return output, self._checked(attention, len(patches), patches) if self.has_attention else None

    def _checked(self, value: object, count: int, patches: Tensor) -> Tensor:
        if isinstance(value, Tensor) and value.numel() == count:
            return value.flatten().float()
        found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
        raise UsageError(
            f"{type(self.module).__name__}.forward gave {found} for a bag of {list(patches.shape)}. It must "
            f"return outputs [{self._outputs}], or a pair of those and attention [{len(patches)}]."
        )

    def forward(self, patches: Tensor, batch: Batch) -> Pooled:
        """Pool standardised features [B, N, width]."""
        outputs, attentions = [], []
        for bag, size in zip(patches, batch.sizes, strict=True):
            output, attention = self._pool(bag[:size])
            outputs.append(output)
            attentions.append(bag.new_zeros(size) if attention is None else attention)
        stacked = torch.stack(outputs)
        return Pooled(stacked, stacked, pad(attentions, -math.inf)[..., None], patches)

    def evidence(self, pooled: Pooled) -> Tensor:
        """The output [1, N, outputs] for a bag of each patch alone. It is there twice, so that it has a variance."""
        bags = pooled.patches[0, :, None].expand(-1, 2, -1)

        def output_of(bag: Tensor) -> Tensor:
            return self._pool(bag)[0]

        with suppress(RuntimeError):  # code that branches on values cannot be vectorised
            return torch.vmap(output_of, randomness="different", chunk_size=_BAGS_AT_ONCE)(bags)[None]
        try:
            return torch.stack(list(map(output_of, bags)))[None]
        except RuntimeError as error:
            raise UsageError(
                f"For its evidence map, {type(self.module).__name__} must take a bag of two patches, and it failed: "
                f"{error}. Let it take bags of any size."
            ) from error

    @torch.no_grad()
    def probe(self) -> Tensor:
        """The output for a bag that is the same in every run."""
        device = self.probe_output.device
        bag = np.random.RandomState(0).standard_normal((_PROBE_PATCHES, self._width))
        with seeded(0, device):
            return self.eval()._pool(torch.tensor(bag, dtype=torch.float32, device=device))[0]

    def behaves_as_trained(self) -> bool:
        """Whether the module, with the stored weights, gives the stored output."""
        return torch.allclose(self.probe(), self.probe_output, _PROBE_TOLERANCE, _PROBE_TOLERANCE / 10, equal_nan=True)

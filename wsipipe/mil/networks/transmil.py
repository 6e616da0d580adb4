"""TransMIL (Shao et al., 2021): two self-attention layers around a convolutional position encoding."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from wsipipe.mil.bags import to_device
from wsipipe.mil.batch import Batch, hide_padding
from wsipipe.mil.networks.aggregator import Aggregator, Pooled
from wsipipe.mil.networks.self_attention import SelfAttention
from wsipipe.mil.options import TransmilOptions


def _square_side(count: int) -> int:
    return math.isqrt(count - 1) + 1


class PositionEncoding(nn.Module):
    """PPEG: lays each bag out row by row as a square, filled up with its first patches, and convolves it."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.convolutions = nn.ModuleList(nn.Conv2d(width, width, side, groups=width) for side in (7, 5, 3))

    def forward(self, patches: Tensor, sizes: list[int]) -> Tensor:
        """Add the convolution to embeddings [B, N, H], of which bag b has `sizes[b]`."""
        # Every square sits in the corner of one zero canvas, which is what zero padding would surround it with.
        canvas = _square_side(max(sizes))
        source = torch.full((len(sizes), canvas, canvas), patches.shape[1])
        place = torch.zeros(patches.shape[:2], dtype=torch.int64)
        for bag, size in enumerate(sizes):
            side = _square_side(size)
            cells = torch.arange(side * side)
            source[bag, :side, :side] = (cells % size).view(side, side)
            place[bag, :size] = (cells // side * canvas + cells % side)[:size]
        grid = _rows(functional.pad(patches, (0, 0, 0, 1)), source.flatten(1)).unflatten(1, (canvas, canvas))
        return patches + _rows(self._convolve(grid.permute(0, 3, 1, 2)).flatten(2).mT, place)

    def _convolve(self, grid: Tensor) -> Tensor:
        """The sum of three convolutions is one convolution with the sum of their kernels."""
        layers: list[nn.Conv2d] = list(self.convolutions)  # type: ignore[arg-type]
        kernel = torch.stack([functional.pad(layer.weight, [rim] * 4) for rim, layer in enumerate(layers)]).sum(0)
        bias = torch.stack([layer.get_parameter("bias") for layer in layers]).sum(0)
        with torch.autocast(grid.device.type, enabled=False):
            return functional.conv2d(grid, kernel, bias, padding=3, groups=len(kernel))


def _rows(values: Tensor, rows: Tensor) -> Tensor:
    """Pick rows [B, M], a CPU tensor, from values [B, N, H]."""
    flat = rows + torch.arange(len(rows))[:, None] * values.shape[1]
    return values.flatten(0, 1).index_select(0, to_device(flat.flatten(), values.device)).unflatten(0, rows.shape)


class TransMIL(Aggregator):
    """A class token gathers the bag through two layers of self-attention."""

    def __init__(self, options: TransmilOptions, outputs: int) -> None:
        super().__init__()
        self.options = options
        self.class_token = nn.Parameter(torch.randn(1, 1, options.hidden))
        self.first = SelfAttention(options)
        self.position = PositionEncoding(options.hidden)
        self.second = SelfAttention(options)
        self.norm = nn.LayerNorm(options.hidden)
        self.head = nn.Linear(options.hidden, outputs)

    def forward(self, patches: Tensor, batch: Batch) -> Pooled:
        """Classify the class token after it has attended to the embeddings [B, N, H]."""
        tokens = torch.cat([self.class_token.expand(len(patches), -1, -1), patches.float()], 1)
        bias = functional.pad(batch.bias, (1, 0))
        update, first_attention = self.first(tokens, bias)[:2]
        tokens = tokens + update
        del update  # as large as the bag
        tokens = torch.cat([tokens[:, :1], self.position(tokens[:, 1:], batch.sizes)], 1)
        second = self.second(tokens, bias, class_token_only=True)
        embedding = self.norm(tokens[:, 0] + second.update[:, 0])
        attention = second.class_attention[:, 1:].mean(-1, keepdim=True).clamp(min=1e-30).log()
        parts = torch.cat([tokens[:, :1], second.values[:, 1:]], 1)
        salience = hide_padding(first_attention[:, 1:], batch.bias)
        return Pooled(self.head(embedding), embedding, attention, parts, salience)

    def evidence(self, pooled: Pooled) -> Tensor:
        """The output [B, N, outputs] if the last layer attended to one patch alone."""
        class_token, values = pooled.patches[:, :1], pooled.patches[:, 1:]
        return self.head(self.norm(class_token + self.second.output(values)))

"""Detectors of focal findings. They have no output of their own: they tell attention where to start."""

import torch
from torch import Tensor, nn

_FIRES_AT = 0.6  # as a share of a typical finding's response
_STEEPEST = 30  # the prior's slope there
_LENGTH_WIDTH = 128  # among fewer components a finding is most of the length, so average ones make up the number


class Detectors(nn.Module):
    """Linear filters on standardised features. There are none until some are fitted, and often none after."""

    filters: Tensor  # [D, K], scaled so that a typical finding's response is 1
    height: Tensor  # a patch that one fires on weighs exp(height) times as much as the others

    def __init__(self, feature_count: int, width: int) -> None:
        super().__init__()
        self.register_buffer("filters", torch.zeros(feature_count, 0))
        self.register_buffer("height", torch.tensor(1.0))
        self._width = width
        self.register_load_state_dict_pre_hook(_make_room)

    @property
    def count(self) -> int:
        """K."""
        return self.filters.shape[1]

    def lengths(self, patches: Tensor) -> Tensor:
        """[N, 1], from the reducer's components. Responses are relative to these, or odd patches would all fire."""
        squares = patches[:, : self._width].norm(dim=1, keepdim=True).square()
        missing = max(0, _LENGTH_WIDTH - self._width)
        return ((squares + missing) * (self._width / (self._width + missing))).sqrt().clamp(min=1e-6)

    def prior(self, patches: Tensor) -> Tensor:
        """float32 [N], to add to the attention logits, from patches along the components and then the filters."""
        if not self.count:
            return torch.zeros(len(patches), device=patches.device)
        response = patches[:, -self.count :].amax(1).float() / self.lengths(patches)[:, 0]
        return self.height * ((response - _FIRES_AT) * 4 * _STEEPEST / self.height).sigmoid()


def _make_room(detectors: Detectors, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Their number is known only from the stored weights."""
    stored = state.get(f"{prefix}filters", detectors.filters)
    detectors.filters = detectors.filters.new_zeros(stored.shape)

"""The hyperparameters, by the network or trainer that takes them. The values are the default recipe's.

They stand apart from those classes so that they can be checked without importing torch. docs/methods.md explains each.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=0)]
PositiveCount = Annotated[int, Meta(ge=1)]
Weight = Annotated[float, Meta(ge=0)]
Positive = Annotated[float, Meta(gt=0)]
Share = Annotated[float, Meta(ge=0, lt=1)]
Fraction = Annotated[float, Meta(gt=0, le=1)]

# Of the default training's learning rate: a time to an event says less than a class does, and is overfitted sooner
SURVIVAL_RATE = 0.4


def many_class_rate(class_count: int) -> float:
    """Of the same rate. Each class has fewer of a step's slides the more there are, and would be left half learnt."""
    return min(max(class_count / 4, 1), 4)


class Options(Struct, frozen=True):
    """The hyperparameters of one part of a model."""


class InputOptions(Options, frozen=True):
    """What is done to the features before any weight that is trained."""

    standardise: bool = True
    components: Count = 256
    equal_lengths: bool = True


class NetworkOptions(Options, frozen=True):
    """The projection, which every built-in aggregator follows."""

    hidden: PositiveCount = 128
    dropout: Share = 0.0
    initialisation: Literal["small", "uniform", "xavier"] = "small"


class AbmilOptions(NetworkOptions, frozen=True):
    """Attention pooling."""

    attention: Literal["plain", "gated"] = "gated"
    attention_width: PositiveCount = 32
    attention_activation: Literal["tanh", "relu"] = "tanh"
    attention_bias: bool = True
    attention_dropout: Share = 0.0
    pool_deviation: bool = True


class ClamOptions(AbmilOptions, frozen=True):
    """Attention pooling with a clustering loss."""

    branches: Literal["single", "multi"] = "single"
    cluster_tiles: PositiveCount = 8
    cluster_weight: Share = 0.3
    subtyping: bool = False


class DsmilOptions(NetworkOptions, frozen=True):
    """Attention by likeness to a critical patch."""

    attention_width: PositiveCount = 32


class TransmilOptions(NetworkOptions, frozen=True):
    """Self-attention."""

    heads: PositiveCount = 4
    landmarks: Count = 0
    attended_patches: Count = 512

    def __post_init__(self) -> None:
        if self.hidden % self.heads:
            raise ValueError(f"hidden ({self.hidden}) must be a multiple of heads ({self.heads})")


class BaselineOptions(NetworkOptions, frozen=True):
    """Mean and max pooling."""

    level: Literal["embedding", "instance"] = "embedding"


class TrainingOptions(Options, frozen=True):
    """What both ways of training have."""

    epochs: PositiveCount = 16
    min_steps: Count = 200
    bags_per_step: PositiveCount = 32
    learning_rate: Positive = 1e-3
    weight_decay: Weight = 0.05
    balance_classes: bool = True
    mixed_precision: bool = True


class SampledOptions(TrainingOptions, frozen=True):
    """Training on many small, noisy samples of the bags."""

    sampled_tiles: PositiveCount = 32
    kept_patches: PositiveCount = 512
    detectors: bool = True
    bag_noise: Weight = 1.0
    tile_noise: Weight = 0.5


class WholeBagOptions(TrainingOptions, frozen=True):
    """Training on whole bags, with a validation set."""

    sampled_tiles: Count = 0
    cosine_schedule: bool = False
    select_by: Literal["loss", "score", "last", "average"] = "average"
    patience: Count = 0
    min_epochs: Count = 0
    time_bins: PositiveCount = 4


class MhimOptions(Options, frozen=True):
    """What a teacher hides from its student."""

    student: Literal["abmil", "transmil", "dsmil"] = "abmil"
    masks: Literal["ham", "l-ham", "r-ham", "lr-ham"] = "ham"
    mask_high: Share = 0.03
    mask_high_share: Fraction = 0.5
    mask_high_decay: bool = False
    mask_low: Share = 0.2
    mask_random: Share = 0.5
    consistency_weight: Weight = 0.03


class TwoStageMhimOptions(MhimOptions, frozen=True):
    """MHIM as published, whose teacher is trained first."""

    teacher_temperature: Positive = 0.1
    ema_momentum: Annotated[float, Meta(ge=0, le=1)] = 0.9999
    ema_schedule: bool = False


NETWORK_OPTIONS: dict[str, type[NetworkOptions]] = {
    "abmil": AbmilOptions,
    "transmil": TransmilOptions,
    "dsmil": DsmilOptions,
    "clam": ClamOptions,
    "mean": BaselineOptions,
    "max": BaselineOptions,
}

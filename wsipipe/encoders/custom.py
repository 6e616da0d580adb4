"""A user's own module as an encoder. A workspace holds no code, so the module is known by its weights and behaviour."""

import copy
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import nn

from wsipipe.encoders.backbone import Backbone, Preprocess
from wsipipe.encoders.catalog import IMAGENET
from wsipipe.encoders.int8 import drawn_patches
from wsipipe.encoders.storage import RESCALE, float16_problem, is_too_small, peak_of
from wsipipe.encoders.weights import weights_digest
from wsipipe.errors import UsageError
from wsipipe.recipes import Colour, EncoderRecipe

_PROBE_VALUES = 16


@dataclass(frozen=True)
class CustomEncoder:
    """A module from normalised images [B, 3, input_px, input_px] to features [B, D].

    What is left out comes from a timm model's own settings, and is otherwise 224 px with ImageNet's statistics.
    """

    module: nn.Module
    _: KW_ONLY
    name: str | None = None
    input_px: int | None = None
    mean: Colour | None = None
    std: Colour | None = None


def load(given: object) -> tuple[EncoderRecipe, Backbone]:
    """The recipe and a frozen copy of a module, or of a CustomEncoder's."""
    custom = CustomEncoder(given) if isinstance(given, nn.Module) else given
    if not (isinstance(custom, CustomEncoder) and isinstance(custom.module, nn.Module)):
        raise UsageError(f"encoder= takes a name, an nn.Module or a CustomEncoder, not {type(given).__name__}.")
    stated = getattr(custom.module, "pretrained_cfg", {})
    name = custom.name or type(custom.module).__name__
    described: dict[str, Any] = {
        "weights_layout": "module",
        "pooling": "model",
        "input_px": custom.input_px or stated.get("input_size", [224])[-1],
        "mean": tuple(map(float, stated.get("mean", IMAGENET[0]) if custom.mean is None else custom.mean)),
        "std": tuple(map(float, stated.get("std", IMAGENET[1]) if custom.std is None else custom.std)),
    }
    network = copy.deepcopy(custom.module).cpu().float().eval().requires_grad_(False)
    preprocess = Preprocess(EncoderRecipe(name, "", **described), {})
    backbone = Backbone(name, preprocess, network, weights_digest(network.state_dict()))
    return EncoderRecipe(name, "", **described, probe=_probe(backbone)), backbone


def _probe(backbone: Backbone) -> tuple[float, ...]:
    """A few fixed mixtures of the features of fixed patches. Other code on the same weights gives others."""
    side_px = backbone.preprocess.input_px
    patches = (torch.arange(2 * side_px**2 * 3) ** 2 % 251).to(torch.uint8).view(2, side_px, side_px, 3).numpy()
    contract = f"{backbone.name} must take images [B, 3, {side_px}, {side_px}] and give a tensor [B, D]"
    try:
        with torch.no_grad():
            features = backbone.network(backbone.plain_images(patches))
    except Exception as error:
        raise UsageError(
            f"{contract}, but raised {error!r}. Mend its forward method or, if it takes another size, "
            "give that as CustomEncoder(module, input_px=...)."
        ) from error
    if not (isinstance(features, torch.Tensor) and features.ndim == 2 and len(features) == len(patches)):
        found = list(features.shape) if isinstance(features, torch.Tensor) else type(features).__name__
        raise UsageError(f"{contract}, but gave {found}. Pool its output in its forward method.")
    if not features.isfinite().all():
        raise UsageError(f"{backbone.name} gives features that are not finite. Check its weights.")
    values = features.double().flatten()
    if is_too_small(peak_of(values.numpy())):
        _require_larger_on_tissue(backbone)
    mixtures = torch.outer(torch.arange(1, _PROBE_VALUES + 1), torch.arange(len(values)).double().square()).cos()
    return tuple(float(f"{value:.5g}") for value in (mixtures @ values).tolist())


def _require_larger_on_tissue(backbone: Backbone) -> None:
    """Refuse it now, and not slide by slide. The probe alone is no proof, as its patches are noise."""
    features = backbone.plain_features(drawn_patches(backbone.preprocess.input_px).numpy())
    if is_too_small(peak := peak_of(features.double().numpy())):
        raise UsageError(f"{backbone.name} gives {float16_problem(peak)}. {RESCALE}")

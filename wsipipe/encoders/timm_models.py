"""Builds the encoders that timm has a network for: the catalogue's rows, and any of its names."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn

from wsipipe.encoders import layouts
from wsipipe.encoders.backbone import Backbone, Preprocess
from wsipipe.encoders.catalog import REVISIONS
from wsipipe.encoders.checkpoints import State, read_tensors
from wsipipe.encoders.conch import ConchTower
from wsipipe.encoders.config_files import CONFIG, local_config, with_config
from wsipipe.encoders.hub import Repository, revision_of
from wsipipe.encoders.weights import encoder_prefix, misfit, under, weights_digest
from wsipipe.errors import UsageError, WsipipeError
from wsipipe.recipes import EncoderRecipe


def _class_and_mean(network: Any, images: Tensor) -> Tensor:
    tokens = network.forward_features(images).float()
    return torch.cat([tokens[:, 0], tokens[:, network.num_prefix_tokens :].mean(1)], dim=1)


_POOLINGS: dict[str, Callable[[Any, Tensor], Tensor]] = {
    "model": lambda network, images: network(images),
    "spatial_mean": lambda network, images: network(images)[-1].mean((2, 3), dtype=torch.float32),
    "class": lambda network, images: network.forward_features(images)[:, 0],
    "class_and_mean": _class_and_mean,
}


class PooledNetwork(nn.Module):
    """Normalised images [B, 3, S, S] -> features [B, D]."""

    def __init__(self, network: nn.Module, pooling: str) -> None:
        super().__init__()
        self.network, self.pooling = network, pooling

    def forward(self, images: Tensor) -> Tensor:
        """Features [B, D] of normalised images [B, 3, S, S]."""
        return _POOLINGS[self.pooling](self.network, images)


def _require_known(recipe: EncoderRecipe) -> None:
    name = recipe.timm_name
    has_source = name.startswith(("hf-hub:", "hf_hub:", "local-dir:"))
    if not (has_source or (name in timm.list_pretrained() if "." in name else timm.is_model(name))):
        raise UsageError(
            f"{recipe.name!r} is neither listed by `wsipipe encoders` nor the name of a timm model. "
            "Write a transformers model as hf:OWNER/NAME."
        )


def fetch(recipe: EncoderRecipe) -> list[Path]:
    """The files of the published weights."""
    _require_known(recipe)
    source, name = timm.models.parse_model_name(recipe.timm_name)
    config = None if source else timm.models.get_pretrained_cfg(name)
    published = recipe.hub_repo or (name if source == "hf-hub" else config and config.hf_hub_id)
    if not published:
        raise WsipipeError(f"timm has no published weights for {recipe.name!r}. Give a file with --weights.")
    repo, _, asked = published.partition("@")
    revisions = (REVISIONS[recipe.name], None) if recipe.name in REVISIONS else (asked or None,)
    return Repository(recipe.name, repo, revisions).weights()


def _without_head(timm_name: str, state: State) -> State:
    with torch.device("meta"):
        with_head, without = (timm.create_model(timm_name, num_classes=count).state_dict() for count in (1, 0))
    # By layer, since training may have put a projector of several in the classifier's place
    heads = tuple(name.rpartition(".")[0] + "." for name in with_head.keys() - without.keys())
    return {name: tensor for name, tensor in state.items() if not name.startswith(heads)}


def create_model(recipe: EncoderRecipe, state: State | None, shown_arguments: dict[str, Any] | None = None) -> Any:
    """The recipe's network, loaded strictly from `state`, or with random weights."""
    arguments = (shown_arguments or {}) | recipe.timm_arguments
    if recipe.weights_layout == "conch":
        tower = ConchTower(recipe.timm_name, **arguments)
        if state is not None:
            tower.load(state)
        return tower.eval().requires_grad_(False)
    if "mlp_layer" in arguments:
        arguments["mlp_layer"] = getattr(timm.layers, arguments["mlp_layer"])
    if state is not None:
        if recipe.weights_layout == "transformers":
            state = layouts.from_transformers(state, arguments["img_size"])
        # If timm had a classifier to drop, it would also let missing weights pass, and leave them random.
        headless = _without_head(recipe.timm_name, state)
        overlay = {"source": "timm", "state_dict": headless, "custom_load": False, "num_classes": 0, "label_offset": 0}
        arguments |= {"pretrained": True, "pretrained_cfg_overlay": overlay}
    model: Any = timm.create_model(recipe.timm_name, num_classes=0, **arguments)
    model.pretrained_cfg.pop("state_dict", None)  # or every copy of the model would hold the weights once more
    return model.eval().requires_grad_(False)


def _prefix(recipe: EncoderRecipe, path: Path, tensors: State) -> str:
    with torch.device("meta"):
        names = create_model(recipe, None).state_dict().keys()
    from_transformers = recipe.weights_layout == "transformers"
    return encoder_prefix(
        path, tensors, lambda name: layouts.timm_name_of(name, from_transformers=from_transformers) in names
    )


def _config_path(recipe: EncoderRecipe) -> Path | None:
    """The file that timm has built the network from. For one of its own names there is none."""
    source, name = timm.models.parse_model_name(recipe.timm_name)
    if source != "hf-hub":
        return local_config(recipe, None)
    repo, _, revision = name.partition("@")
    return Repository(recipe.name, repo, (revision or None,)).file(CONFIG)


def load(recipe: EncoderRecipe, weights: Path | None) -> Backbone:
    """Build the encoder from a file of weights or a checkpoint, or else from its published weights."""
    _require_known(recipe)
    files = [weights] if weights else fetch(recipe)
    tensors = {name: tensor for file in files for name, tensor in read_tensors(file).items()}
    try:
        prefix = _prefix(recipe, files[0], tensors)
        state, shown = under(prefix, tensors), {}
        if "mask_token" in state and "patch_embed.proj.weight" in state:
            state = layouts.from_dinov2(state)
            # A bare state dict is fitted to timm's network as it stands, as stored features rely on.
            shown = layouts.dinov2_arguments(state) if "backbone" in prefix else {}
        digest, network = weights_digest(state), create_model(recipe, state, shown)
    except (RuntimeError, KeyError, TypeError) as error:
        raise misfit(files[0], recipe.name, error) from error
    config = timm.data.resolve_data_config({"img_size": shown.get("img_size")}, model=network)
    pooled = PooledNetwork(network, recipe.pooling).eval()
    digest = with_config(digest, _config_path(recipe))
    return Backbone(recipe.name, Preprocess(recipe, config), pooled, digest, "" if weights else revision_of(files[0]))

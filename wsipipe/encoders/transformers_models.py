"""Builds `hf:OWNER/NAME`: a vision model of the transformers library. Code from its repository is never run."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from msgspec.structs import replace
from PIL import Image
from torch import Tensor, nn

from wsipipe.encoders.backbone import Backbone, Preprocess
from wsipipe.encoders.catalog import ENCODERS
from wsipipe.encoders.checkpoints import read_tensors
from wsipipe.encoders.config_files import CONFIG, PREPROCESSOR, PROCESSOR, local_config, read_config, with_config
from wsipipe.encoders.hub import Repository, revision_of
from wsipipe.encoders.weights import encoder_prefix, misfit, under, weights_digest
from wsipipe.errors import UsageError, WsipipeError
from wsipipe.recipes import EncoderRecipe

_CLASS_TOKENS = ("cls_token", "class_embedding")
_PROBE_PX = 224
_KERNEL_OF_A_REPOSITORY = re.compile(r'implementation\w*": [^,]*/')  # transformers would download and run it


class TransformersNetwork(nn.Module):
    """Gives the class token of the last hidden state; without one, the pooled output; and without that, the mean."""

    def __init__(self, model: nn.Module, takes_bgr: bool) -> None:
        super().__init__()
        self.model, self._takes_bgr = model, takes_bgr
        self.has_class_token = any(name.endswith(_CLASS_TOKENS) for name, _ in model.named_parameters())

    def forward(self, images: Tensor) -> Tensor:
        """Features [B, D] of normalised images [B, 3, S, S]."""
        output = self.model(pixel_values=images.flip(1) if self._takes_bgr else images)
        hidden = output.last_hidden_state
        if self.has_class_token and hidden.ndim == 3:
            return hidden[:, 0]
        for name in ("cls_token_value", "pooler_output"):
            if (pooled := output.get(name)) is not None:
                return pooled.flatten(1)
        return hidden.mean(1 if hidden.ndim == 3 else (2, 3), dtype=torch.float32)


def _repository(recipe: EncoderRecipe) -> Repository:
    repo, _, revision = (recipe.hub_repo or "").partition("@")
    if repo.count("/") != 1 or not all(repo.split("/")):
        raise UsageError(f"{recipe.name!r} names no repository. Write it as hf:OWNER/NAME.")
    return Repository(recipe.name, repo, (revision or None,))


def _require_built_in(recipe: EncoderRecipe, config_path: Path) -> None:
    stated, repo = read_config(config_path), _repository(recipe).repo
    rows = [name for name, row in ENCODERS.items() if (row.recipe.hub_repo or "").lower() == repo.lower()]
    # Such a model may borrow a built-in type's name, and would then load without its own layers.
    has_own_class = any(name.startswith("AutoModel") for name in stated.get("auto_map", ()))
    if has_own_class or _KERNEL_OF_A_REPOSITORY.search(json.dumps(stated)):
        remedy = f"Use --encoder {rows[0]}" if rows else "Build it yourself in Python, and pass it as encoder="
        raise WsipipeError(f"{repo} needs remote code from its repository, which wsipipe never runs. {remedy}.")
    if stated.get("quantization_config"):
        raise WsipipeError(
            f"{config_path} is of a quantised model, for which transformers can download and run code. "
            "Use the model that it was made from."
        )
    if "model_type" not in stated:
        name = rows[0] if rows else f"hf-hub:{repo}"
        raise UsageError(f"{repo} is not a transformers model. If it is timm's, use --encoder {name}.")


def _fetch_settings(recipe: EncoderRecipe) -> Path:
    """The path of the model's config, with its image processor's beside it."""
    repository = _repository(recipe)
    config_path = repository.file(CONFIG)
    _require_built_in(recipe, config_path)
    repository.at_revision_of(config_path).file(PREPROCESSOR, PROCESSOR)
    return config_path


def fetch(recipe: EncoderRecipe) -> list[Path]:
    """The files of the published weights. The model's settings are fetched too."""
    return _repository(recipe).at_revision_of(_fetch_settings(recipe)).weights()


@contextmanager
def _quietly() -> Iterator[None]:
    """transformers would print a bar, and a table of the weights that a classifier leaves over."""
    logging = transformers.utils.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def _image_tower(folder: Path) -> tuple[Any, Any]:
    """The class and the config. Of a model of images and text, such as CLIP, they are its image tower's."""
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config = getattr(config, "vision_config", None) or config
    # For flash attention, transformers would download a kernel. Its default gives the same features.
    if config._attn_implementation != "eager":
        config._attn_implementation = None
    config._experts_implementation = None
    if hasattr(config, "mask_ratio"):  # a masked autoencoder would hide most of each patch, at random
        config.mask_ratio = 0.0
    model_class: Any = transformers.MODEL_MAPPING[type(config)]
    if model_class.main_input_name != "pixel_values" or getattr(config, "is_encoder_decoder", False):
        raise ValueError(f"{model_class.__name__} is not an encoder of images")
    return model_class, config


def _preprocess(recipe: EncoderRecipe, processor: Any) -> Preprocess:
    """Processors state their size and statistics in many ways, so these are read from what one does to flat images."""
    flat = [Image.new("RGB", (_PROBE_PX, _PROBE_PX), colour) for colour in ("black", "white")]
    processed = processor(flat, return_tensors="pt")["pixel_values"].double()
    side_px = processed.shape[-1]
    black, white = processed[:, :, side_px // 2, side_px // 2]
    std = 1 / (white - black)
    is_bicubic = getattr(processor, "resample", None) == Image.Resampling.BICUBIC
    stated = {"input_size": [side_px], "mean": (-black * std).tolist(), "std": std.tolist()}
    return Preprocess(replace(recipe, interpolation="bicubic" if is_bicubic else "bilinear"), stated)


def _with_weights(recipe: EncoderRecipe, files: list[Path], model_class: Any, config: Any) -> tuple[Any, set[str], str]:
    """The model, the names of the weights that it found none for, and the digest of those that were given."""
    tensors = {name: tensor for file in files for name, tensor in read_tensors(file).items()}
    with torch.device("meta"):
        names = model_class(config).state_dict().keys()
    state = under(encoder_prefix(files[0], tensors, names.__contains__), tensors)
    digest = weights_digest(state)
    try:
        model, report = model_class.from_pretrained(
            None, config=config, state_dict=state, dtype=torch.float32, output_loading_info=True, use_kernels=False
        )
    except RuntimeError as error:
        raise misfit(files[0], recipe.name, "its layers have other sizes") from error
    return model.eval().requires_grad_(False), set(report["missing_keys"]), digest


def load(recipe: EncoderRecipe, weights: Path | None) -> Backbone:
    """Build the encoder. Weights that `save_pretrained` wrote have their settings beside them, and need no network."""
    if config_path := local_config(recipe, weights):
        _require_built_in(recipe, config_path)
    else:
        config_path = _fetch_settings(recipe)
    with _quietly():
        try:
            model_class, config = _image_tower(config_path.parent)
            processor = transformers.AutoImageProcessor.from_pretrained(config_path.parent, trust_remote_code=False)
            preprocess = _preprocess(recipe, processor)
        except (ValueError, KeyError, OSError, ImportError) as error:
            raise WsipipeError(
                f"{recipe.name} is no vision model that transformers {transformers.__version__} can build without "
                f"remote code ({str(error).strip().splitlines()[0][:200]}). Check --encoder, or upgrade transformers."
            ) from error
        files = [weights] if weights else fetch(recipe)
        model, missing, digest = _with_weights(recipe, files, model_class, config)
    network = TransformersNetwork(model, getattr(processor, "do_flip_channel_order", False)).eval()
    # A classifier's checkpoint has no pooler, which the class token does not pass through.
    if left_random := sorted(name for name in missing if not (network.has_class_token and "pooler" in name)):
        raise misfit(files[0], recipe.name, f"it lacks {', '.join(left_random)}")
    revision = "" if weights else revision_of(files[0])
    return Backbone(recipe.name, preprocess, network, with_config(digest, config_path), revision)

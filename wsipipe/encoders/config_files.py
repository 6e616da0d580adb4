"""The JSON files that say how to build and feed some encoders. They decide the features as the weights do."""

import json
from pathlib import Path
from typing import Any

from wsipipe.errors import WsipipeError
from wsipipe.recipes import EncoderRecipe, digest

CONFIG, PREPROCESSOR, PROCESSOR = "config.json", "preprocessor_config.json", "processor_config.json"
_TIMM_FOLDER = "local-dir:"
_SEPARATOR = "+"
# Saving or publishing a model again may change these, and no feature depends on them.
_BOOKKEEPING = {
    *("transformers_version", "_name_or_path", "architectures", "dtype", "torch_dtype", "processor_class"),
    *("id2label", "label2id", "label_names", "label_descriptions", "license", "origin_url", "paper_ids"),
}


def read_config(path: Path) -> dict[str, Any]:
    """What the file states, less its bookkeeping. A missing file states nothing."""

    def without_bookkeeping(stated: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in stated.items() if key not in _BOOKKEEPING}

    try:
        return dict(json.loads(path.read_bytes(), object_hook=without_bookkeeping)) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise WsipipeError(f"{path} is damaged ({error}). Mend it, or delete it and fetch it again.") from error


def local_config(recipe: EncoderRecipe, weights: Path | None) -> Path | None:
    """The user's own config.json, if the encoder is built from one. `save_pretrained` puts it beside the weights."""
    if recipe.timm_name.startswith(_TIMM_FOLDER):
        return Path(recipe.timm_name.removeprefix(_TIMM_FOLDER), CONFIG)
    if weights and recipe.weights_layout == "transformers_model":
        has_both = weights.with_name(CONFIG).exists() and weights.with_name(PREPROCESSOR).exists()
        return weights.with_name(CONFIG) if has_both else None
    return None


def with_config(weights_digest: str, config_path: Path | None) -> str:
    """A digest or hash of weights, followed by one of this config and its image processor's. It stays a prefix."""
    if config_path is None:
        return weights_digest
    nested = read_config(config_path.with_name(PROCESSOR)).get("image_processor")  # transformers prefers it
    processor = nested or read_config(config_path.with_name(PREPROCESSOR))
    return weights_digest + _SEPARATOR + digest(read_config(config_path), processor)


def weights_part(weights_digest: str) -> str:
    """What `with_config` was given."""
    return weights_digest.partition(_SEPARATOR)[0]


def config_part(weights_digest: str | None) -> str:
    """What `with_config` added, if anything."""
    return (weights_digest or "").partition(_SEPARATOR)[2]

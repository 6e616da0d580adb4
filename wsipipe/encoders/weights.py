"""Finds, fetches and reads an encoder's weights."""

import hashlib
import pickle
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors.torch
import timm
import torch
from huggingface_hub.errors import EntryNotFoundError, GatedRepoError, HfHubHTTPError, LocalEntryNotFoundError
from xxhash import xxh3_128

from wsipipe.errors import WsipipeError
from wsipipe.recipes import EncoderRecipe

State = dict[str, torch.Tensor]

_FILE_NAMES = ("model.safetensors", "pytorch_model.bin")
_DIGESTED_VALUES = 4096


def _hub_repo(recipe: EncoderRecipe) -> str:
    source, name = timm.models.parse_model_name(recipe.timm_name)
    config = None if source == "hf-hub" else timm.models.get_pretrained_cfg(name)
    if repo := recipe.hub_repo or (name if source == "hf-hub" else config and config.hf_hub_id):
        return repo
    raise WsipipeError(f"timm has no published weights for {recipe.name!r}. Give a file with --weights.")


def fetch_weights(recipe: EncoderRecipe) -> Path:
    """Return the published weights. A cached copy is used without touching the network."""
    repo = _hub_repo(recipe)
    for name in _FILE_NAMES:
        if isinstance(cached := huggingface_hub.try_to_load_from_cache(repo, name), str):
            return Path(cached)
    for name in _FILE_NAMES:
        try:
            return Path(huggingface_hub.hf_hub_download(repo, name))
        except GatedRepoError as error:
            raise WsipipeError(
                f"{recipe.name} is gated. Ask for access at https://huggingface.co/{repo}, then set HF_TOKEN to a "
                "read token of that account, or give a downloaded file with --weights."
            ) from error
        except (LocalEntryNotFoundError, HfHubHTTPError, OSError) as error:
            if isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError):
                continue
            raise WsipipeError(
                f"The weights of {recipe.name} ({repo}) are not in {huggingface_hub.constants.HF_HUB_CACHE} and could "
                f"not be downloaded ({str(error).splitlines()[0]}). Run `wsipipe encoders --fetch {recipe.name}` on a "
                "machine with a network and the same HF_HOME, or give a file with --weights."
            ) from error
    raise WsipipeError(f"{repo} holds none of {', '.join(_FILE_NAMES)}. Give a file with --weights.")


def read_weights(path: Path) -> State:
    """The state dict in a safetensors or PyTorch file. Pickled code is never run."""
    state: Any
    try:
        if path.suffix.lower() == ".safetensors":
            state = safetensors.torch.load_file(path)
        else:
            state = torch.load(path, map_location="cpu", weights_only=True)
    except (OSError, EOFError, RuntimeError, pickle.UnpicklingError, safetensors.SafetensorError) as error:
        raise WsipipeError(
            f"{path} is not a readable file of weights ({type(error).__name__}). "
            "Give a whole .safetensors file, or a PyTorch state dict that holds only tensors."
        ) from error
    state = state.get("state_dict", state) if isinstance(state, dict) else None
    if not state or not all(isinstance(value, torch.Tensor) for value in state.values()):
        raise WsipipeError(f"{path} is not a state dict. Save the encoder with torch.save(model.state_dict(), ...).")
    return timm.models.clean_state_dict(state)


def weights_digest(state: State) -> str:
    """Equal for the same weights in any file format. Its first half is of a sample, and its second of every value."""
    sampled, whole = hashlib.sha256(), xxh3_128()
    for name, tensor in sorted(state.items()):
        if tensor.is_floating_point():
            values = tensor.detach().float().contiguous().flatten().numpy()
            sampled.update(name.encode() + values[:: max(1, len(values) // _DIGESTED_VALUES)].tobytes())
            whole.update(values.data)
    return sampled.hexdigest()[:32] + whole.hexdigest()

"""Finds an encoder's weights among a checkpoint's tensors, and tells one set of weights from another."""

import hashlib
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from xxhash import xxh3_128

from wsipipe.encoders.checkpoints import State
from wsipipe.errors import WsipipeError

# Self-supervised training keeps several networks, of which these are the ones to use.
_PREFERRED = ("teacher", "ema", "encoder_q", "base_encoder")
_DIGESTED_VALUES = 4096


def encoder_prefix(path: Path, tensors: State, is_own: Callable[[str], bool]) -> str:
    """What comes before the encoder's names, such as "teacher.backbone.". `is_own` says if it has such a name."""
    matches = Counter(
        name[:start]
        for name in tensors
        for start in range(len(name))
        if (start == 0 or name[start - 1] == ".") and is_own(name[start:])
    )
    most = max(matches.values(), default=0)
    prefixes = [prefix for prefix, count in matches.items() if count == most] or [""]
    if "state_dict." in prefixes:  # what its owner meant, even with an average beside it
        return "state_dict."
    for word in _PREFERRED:
        prefixes = [prefix for prefix in prefixes if word in prefix.lower()] or prefixes
    if len(prefixes) > 1 and len({weights_digest(under(prefix, tensors)) for prefix in prefixes}) > 1:
        raise WsipipeError(
            f"{path} holds several networks that fit the encoder: {', '.join(prefix[:-1] for prefix in prefixes)}. "
            "Save the one that you want with torch.save(network.state_dict(), ...)."
        )
    return prefixes[0]


def under(prefix: str, tensors: State) -> State:
    """The tensors whose names start with `prefix`, without it."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def weights_digest(state: State) -> str:
    """Equal for the same weights in any file format. Its first half is of a sample, and its second of every value."""
    sampled, whole = hashlib.sha256(), xxh3_128()
    for name, tensor in sorted(state.items()):
        if tensor.is_floating_point():
            values = tensor.detach().float().contiguous().flatten().numpy()
            sampled.update(name.encode() + values[:: max(1, len(values) // _DIGESTED_VALUES)].tobytes())
            whole.update(values.data)
    return sampled.hexdigest()[:32] + whole.hexdigest()


def misfit(path: Path, encoder_name: str, reason: object) -> WsipipeError:
    """The error for weights of another network."""
    return WsipipeError(
        f"{path} does not fit the encoder {encoder_name}: {' '.join(str(reason).split())[:300]}. "
        "Check --encoder and --weights."
    )

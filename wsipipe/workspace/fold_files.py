"""One fold's weights as a safetensors file, whose metadata says what they were trained on and how they did."""

from pathlib import Path

import msgspec
import safetensors
import safetensors.torch
import torch

from wsipipe.workspace.files import decode, write_bytes
from wsipipe.workspace.models import FoldResult

State = dict[str, torch.Tensor]


def write_fold(path: Path, state: State, result: FoldResult) -> None:
    """Store a network's state dict with its result."""
    # Copies, since the format refuses weights that layers share.
    tensors = {name: tensor.cpu().clone(memory_format=torch.contiguous_format) for name, tensor in state.items()}
    write_bytes(path, safetensors.torch.save(tensors, {"wsipipe": msgspec.json.encode(result).decode()}))


def read_fold(path: Path, key: str) -> tuple[State, FoldResult] | None:
    """None unless the file is whole and belongs to the model with this key."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            result = decode((file.metadata() or {}).get("wsipipe", "").encode(), FoldResult, path)
            if result is None or result.key != key:
                return None
            return {name: file.get_tensor(name).clone() for name in file.keys()}, result  # noqa: SIM118
    except (OSError, safetensors.SafetensorError):
        return None

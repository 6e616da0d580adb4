"""Reads the tensors of a file of weights or a training checkpoint. Pickled code is never run."""

import pickle
import types
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from wsipipe.errors import WsipipeError

State = dict[str, torch.Tensor]

_BUILDS_TENSORS = {
    ("collections", "OrderedDict"),
    ("torch._utils", "_rebuild_tensor_v2"),
    ("torch._utils", "_rebuild_parameter"),
}
_MAX_DEPTH = 4


class _Inert(dict):
    """Stands in for every other class and function that a pickle names. It keeps items, and does nothing."""

    def __init__(self, *_: object, **__: object) -> None:
        super().__init__()

    def __call__(self, *_: object) -> "_Inert":
        return _Inert()

    def __setstate__(self, _: object) -> None:
        pass

    append = extend = __setstate__
    __hash__ = object.__hash__  # type: ignore[assignment]


class _TensorsOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(module, name) if (module, name) in _BUILDS_TENSORS else _Inert


def _unpickle(path: Path) -> object:
    is_archive = zipfile.is_zipfile(path)
    try:  # mapped, since most of a checkpoint is an optimiser's state that is never read
        return torch.load(path, map_location="cpu", weights_only=True, mmap=is_archive)
    except pickle.UnpicklingError:
        if not is_archive:
            raise
    # Training scripts save their settings as objects of their own, which torch's safe loader can only refuse.
    restricted = types.ModuleType("restricted")
    restricted.Unpickler = _TensorsOnly  # type: ignore[attr-defined]
    return torch.load(path, map_location="cpu", pickle_module=restricted, weights_only=False, mmap=True)


def _named_tensors(content: object, path: tuple[str, ...] = ()) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(content, torch.Tensor) and path:
        yield ".".join(path), content
    elif isinstance(content, Mapping) and len(path) < _MAX_DEPTH:
        for key, value in content.items():
            if isinstance(key, str):
                yield from _named_tensors(value, (*path, key))


def read_tensors(path: Path) -> State:
    """Every named tensor of a safetensors or PyTorch file. The keys of nested dictionaries are joined by dots."""
    try:
        content = safetensors.torch.load_file(path) if path.suffix.lower() == ".safetensors" else _unpickle(path)
    except Exception as error:  # a damaged pickle can raise anything
        raise WsipipeError(
            f"{path} is cut short, damaged or not a file of weights ({type(error).__name__}). Delete it and fetch it "
            "again, or give a .safetensors file or a state dict saved by torch.save."
        ) from error
    if not (tensors := dict(_named_tensors(content))):
        raise WsipipeError(f"{path} is not a state dict. Save the encoder with torch.save(model.state_dict(), ...).")
    return tensors

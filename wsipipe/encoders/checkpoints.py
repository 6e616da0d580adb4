"""Reads the tensors of a file of weights or a training checkpoint. Pickled code is never run."""

import pickle
import types
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from wsipipe.errors import WsipipeError

State = dict[str, torch.Tensor]

_BUILDS_TENSORS = {
    ("collections", "OrderedDict"),
    ("torch._utils", "_rebuild_tensor"),
    ("torch._utils", "_rebuild_tensor_v2"),
    ("torch._utils", "_rebuild_parameter"),
}
_MAX_DEPTH = 4
_ZIP_START = b"PK\x03\x04"
_SAFETENSORS_HEADER_AT = 8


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

    def load(self) -> Any:
        # The old format names each module's class apart, and torch would compare its source and write a patch.
        if storage_of := getattr(self, "persistent_load", None):
            self.persistent_load = lambda key: storage_of(key) if key[0] in ("storage", b"storage") else _Inert  # type: ignore[method-assign, assignment]
        return super().load()


def _unpickle(path: Path, is_archive: bool) -> object:
    # Mapped, since most of a checkpoint is an optimiser's state that is never read. The format before 1.6 cannot be.
    load = partial(torch.load, path, map_location="cpu", mmap=is_archive)
    with suppress(pickle.UnpicklingError), warnings.catch_warnings(action="ignore"):  # of a newer pickle protocol
        return load(weights_only=True)
    # Training scripts save their settings as objects of their own, which torch's safe loader can only refuse.
    restricted: Any = types.ModuleType("restricted")
    restricted.Unpickler = _TensorsOnly
    restricted.load = lambda file, **options: _TensorsOnly(file, **options).load()
    return load(pickle_module=restricted, weights_only=False, encoding="latin1")  # for Python 2's bytes


def _content(path: Path) -> object:
    """The first bytes tell the format, since suffixes vary."""
    with path.open("rb") as file:
        start = file.read(_SAFETENSORS_HEADER_AT + 1)
    is_archive = start.startswith(_ZIP_START)
    if not is_archive and start[_SAFETENSORS_HEADER_AT:] == b"{":
        return safetensors.torch.load_file(path)
    if is_archive and _is_torchscript(path):
        raise WsipipeError(
            f"{path} is a TorchScript program, which wsipipe never runs. "
            "Save its weights with torch.save(torch.jit.load(...).state_dict(), ...)."
        )
    return _unpickle(path, is_archive)


def _is_torchscript(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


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
        content = _content(path)
    except WsipipeError:
        raise
    except (PermissionError, IsADirectoryError) as error:
        raise WsipipeError(f"{path} cannot be read ({error.strerror}). Give a file that you may read.") from error
    except Exception as error:  # a damaged pickle can raise anything
        raise WsipipeError(
            f"{path} is cut short, damaged or not a file of weights ({type(error).__name__}). Delete it and fetch it "
            "again, or give a .safetensors file or a state dict saved by torch.save."
        ) from error
    if not (tensors := dict(_named_tensors(content))):
        raise WsipipeError(f"{path} is not a state dict. Save the encoder with torch.save(model.state_dict(), ...).")
    return tensors

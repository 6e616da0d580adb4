"""Builds a user's module so that it shares nothing with the caller or with another fold.

A layer that two folds share learns the test patients of one from the other.
"""

import copy
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from wsipipe.errors import UsageError


def build_unshared(build: Callable[[], nn.Module], example_shape: tuple[int, int]) -> nn.Module:
    """What `build` gives, or a copy of it. Torch's random numbers move as they would in one call of `build`."""
    built = build()
    if not isinstance(built, nn.Module):
        raise UsageError(f"A torch.nn.Module must be built for each fold, not a {type(built).__name__}.")
    with torch.random.fork_rng([]):
        if _can_be_copied(built, torch.randn(example_shape)):
            return _copy_of(built).module
        another = build()
    if _addresses(built) & _addresses(another):
        raise _shared(built)
    return built


def _shared(module: nn.Module) -> UsageError:
    return UsageError(
        f"{type(module).__name__} uses a layer or tensor from outside itself, which all folds would share. "
        "Keep a copy.deepcopy of it as an attribute in __init__, and use only that attribute in forward."
    )


def _addresses(module: nn.Module) -> set[int]:
    tensors = (*module.parameters(), *module.buffers())
    return {tensor.untyped_storage().data_ptr() for tensor in tensors if tensor.numel()}


class _Copy(NamedTuple):
    module: nn.Module
    # The id of each object that was copied, and its copy
    parts: dict[int, Any]


def _copy_of(module: nn.Module) -> _Copy:
    """Layers and tensors that are attributes of a class become each instance's own."""
    parts: dict[int, Any] = {}
    copied = copy.deepcopy(module, parts)
    for layer in list(copied.modules()):
        for name in dir(type(layer)):
            if name not in vars(layer) and isinstance(shared := getattr(type(layer), name, None), nn.Module | Tensor):
                vars(layer)[name] = copy.deepcopy(shared, parts)
    return _Copy(copied, parts)


def _can_be_copied(module: nn.Module, example: Tensor) -> bool:
    """Not if a copy would still reach the original's tensors, as a lambda or a hook does. It refuses other writes."""
    try:
        trial = _copy_of(module)
    except Exception:  # a module may hold anything
        return False
    own = [example, *(part for part in trial.parts.values() if isinstance(part, Tensor))]
    with torch.no_grad(), _OutsideTensors(own) as outside, suppress(Exception):  # training reports a faulty module
        trial.module.train()(example)
    changed = outside.restore()
    if any(id(tensor) not in trial.parts for tensor in changed):
        raise _shared(module)
    return not any(id(tensor) in trial.parts for tensor, _ in outside.found())


def _tensors_in(values: object) -> Iterator[Tensor]:
    if isinstance(values, Tensor):
        yield values
    elif isinstance(values, list | tuple):
        for value in values:
            yield from _tensors_in(value)


class _OutsideTensors(TorchFunctionMode):
    """Notes the tensors that are used without being given or computed, each with its value when it was first used."""

    def __init__(self, given: list[Tensor]) -> None:
        super().__init__()
        self._known = weakref.WeakValueDictionary({id(tensor): tensor for tensor in given})
        self._found: list[tuple[weakref.ref[Tensor], Tensor]] = []

    def __torch_function__(self, function: Any, _types: object, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        for tensor in _tensors_in([*arguments, *options.values()]):
            if id(tensor) not in self._known:
                self._known[id(tensor)] = tensor
                self._found.append((weakref.ref(tensor), tensor.detach().clone()))
        result = function(*arguments, **options)
        self._known.update({id(tensor): tensor for tensor in _tensors_in(result)})
        return result

    def found(self) -> list[tuple[Tensor, Tensor]]:
        """Those that have outlived the call, with their first values."""
        return [(tensor, value) for reference, value in self._found if (tensor := reference()) is not None]

    @torch.no_grad()
    def restore(self) -> list[Tensor]:
        """Give back their values to those that have changed, and return them."""
        dense = [(tensor, value) for tensor, value in self.found() if tensor.layout == torch.strided]
        return [tensor.copy_(value) for tensor, value in dense if not tensor.nan_to_num().equal(value.nan_to_num())]

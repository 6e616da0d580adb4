"""Stand-in GPUs. Their tensors hold CPU data, call themselves `cuda:N`, and obey CUDA's rules on mixing devices.

They prove where tensors lie, and which calls are made. No CUDA kernel, stream or allocator runs, and nothing is timed.
"""

import collections
import contextlib
import functools
import threading
import weakref

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")
# Their later arguments may lie on the host: indices, a source to copy, or a tensor that only lends its shape.
_MAY_MIX = {
    "__getitem__",
    "__setitem__",
    "copy_",
    "expand_as",
    "view_as",
    "_has_compatible_shallow_copy_type",
    "__set__",
    "__deepcopy__",
}
# On a GPU they add in any order, unless torch is told not to. The gradients of indexing and attention do too.
_UNORDERED = {"index_add", "index_add_", "scatter_add", "scatter_add_", "cumsum", "grad"}
_FACTS = {Tensor.device: lambda at: at, Tensor.is_cuda: lambda at: at != CPU, Tensor.is_cpu: lambda at: at == CPU}


class StandIn:
    """Marks the storage of a tensor, which its views share."""

    def __init__(self, count):
        self.count, self.thread, self.storages = count, threading.local(), weakref.WeakKeyDictionary()
        # Each device that a thread has computed on, with the one that the thread was bound to
        self.uses = set()
        # The threads that have computed on each device, and the shapes of the patches that were sent to any
        self.threads, self.uploads = collections.defaultdict(set), []
        # Copies to the host: those that were waited for by spinning, and those that no event has yet waited for
        self.spinning_copies, self.unfinished_copies = 0, {}
        # The operations whose results would differ from run to run
        self.unrepeatable = set()

    @property
    def current(self):
        return getattr(self.thread, "index", 0)

    def named(self, device):
        device = torch.device(device)
        return torch.device("cuda", self.current) if device == torch.device("cuda") else device

    def place_of(self, tensor):
        return self.storages.get(tensor.untyped_storage(), CPU) if tensor.layout == torch.strided else CPU

    def bytes_on(self, device):
        return sum(storage.nbytes() for storage, place in list(self.storages.items()) if place == device)

    def put(self, result, place):
        for tensor in tree_leaves(result) if place != CPU else ():
            if isinstance(tensor, Tensor):
                self.storages[tensor.untyped_storage()] = place
        return result

    def move(self, tensor, *arguments, **options):
        if arguments and isinstance(arguments[0], Tensor):
            arguments = (self.place_of(arguments[0]), arguments[0].dtype)
        here, wanted = self.place_of(tensor), options.pop("device", None)
        if arguments and not isinstance(arguments[0], torch.dtype):
            wanted, arguments = arguments[0], (None, *arguments[1:])
        there = self.named(wanted or here)
        if there.type == "meta":
            return tensor.to(there)
        moved = tensor.to(*arguments, **options) if arguments or options else tensor
        if there == here:
            return self.put(moved, there)
        copy = moved.clone()
        if there != CPU and tensor.dtype == torch.uint8:
            self.uploads.append(tensor.shape)
        elif there == CPU and options.get("non_blocking"):  # it holds rubbish until it has been waited for
            self.unfinished_copies.setdefault(threading.get_ident(), []).append((copy.zero_(), moved))
        elif there == CPU:
            self.spinning_copies += 1
        return self.put(copy, there)

    def run(self, function, arguments, options):
        name = getattr(function, "__name__", "")
        if name == "__get__" and function.__self__ in _FACTS and not arguments[0].is_meta:
            return _FACTS[function.__self__](self.place_of(arguments[0]))
        if function in (Tensor.to, Tensor.cpu):
            return self.move(*arguments, **options) if function is Tensor.to else self.move(arguments[0], CPU)
        if name == "pin_memory":
            return arguments[0]
        tensors = [leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, Tensor)]
        places = {self.place_of(tensor) for tensor in tensors if tensor.ndim or self.place_of(tensor) != CPU}
        if name in ("numpy", "__array__") and places - {CPU}:
            raise TypeError("can't convert a cuda tensor to numpy")
        if name in ("__getitem__", "__setitem__") and self.place_of(tensors[0]) == CPU:
            places = {CPU, *(self.place_of(part) for part in tree_leaves(arguments[1]) if isinstance(part, Tensor))}
        elif name in _MAY_MIX:
            places = {self.place_of(tensors[0])}
        if len(places) > 1:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {places}")
        place = next(iter(places), CPU)
        if options.get("device") is not None and (place := self.named(options["device"])).type == "cuda":
            options["device"] = CPU
        if place.type != "cuda":
            options.pop("pin_memory", None)
            return function(*arguments, **options)
        if options.get("generator") or (name == "interpolate" and tensors[0].dtype == torch.uint8):
            raise RuntimeError(f"{name} cannot take these arguments on a GPU")
        mode = torch.get_deterministic_debug_mode()
        if name == "histc" and mode == 2:
            raise RuntimeError("_histc_cuda does not have a deterministic implementation, but you set the flag")
        if name in _UNORDERED and mode < (2 if name == "grad" else 1):
            self.unrepeatable.add(name)
        if name == "linear":
            self.uses.add((place.index, self.current))
            self.threads[place].add(threading.current_thread())
        return self.put(function(*arguments, **options), place)


class _Event:
    def __init__(self, stand_in, blocking=False):
        self._stand_in, self._blocking, self._copies = stand_in, blocking, []

    def record(self):
        self._copies = self._stand_in.unfinished_copies.pop(threading.get_ident(), [])

    def synchronize(self):
        self._stand_in.spinning_copies += not self._blocking
        for copy, source in self._copies:
            copy.copy_(source)


class _Mode(TorchFunctionMode):
    def __init__(self, stand_in):
        super().__init__()
        self._stand_in = stand_in

    def __torch_function__(self, function, _types, arguments=(), options=None):
        return self._stand_in.run(function, arguments, dict(options or {}))


@contextlib.contextmanager
def stand_in_gpus(monkeypatch, count=1):
    gpus, run_thread, start_autocast = StandIn(count), threading.Thread.run, torch.autocast.__init__
    answers = {
        "is_available": True, "device_count": count, "get_device_capability": (9, 0), "get_arch_list": ["sm_90"],
        "mem_get_info": (2**33, 2**33), "device": contextlib.nullcontext(), "Stream": object(),
        **dict.fromkeys(("synchronize", "empty_cache", "set_stream", "manual_seed", "get_rng_state", "set_rng_state")),
    }  # fmt: skip
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(torch.cuda, "Event", functools.partial(_Event, gpus))
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: setattr(gpus.thread, "index", device.index))
    monkeypatch.setattr(
        torch.autocast, "__init__", lambda self, _, *rest, **named: start_autocast(self, "cpu", *rest, **named)
    )

    def run_with_mode(thread):  # a mode holds only for the thread that entered it
        with _Mode(gpus):
            run_thread(thread)

    monkeypatch.setattr(threading.Thread, "run", run_with_mode)
    with _Mode(gpus):
        yield gpus

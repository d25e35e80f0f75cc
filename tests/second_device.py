"""A second device, emulated on the CPU. It shows where tensors are, and nothing about a GPU."""

from collections import Counter

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from stablib.engine.network.tracing import operation_name

# Every part of PyTorch accepts this name, and then drops its index. The mode remembers it.
DEVICE = torch.device("cpu", 1)
TRANSFERS = {"item", "tolist", "bool", "int", "float_value", "index", "format", "repr"}
TRANSFERS |= {"nonzero", "unique", "equal", "allclose", "bincount", "masked_select"}
MAY_MIX = {"copy", "set", "has_compatible_shallow_copy_type", "view_as", "expand_as"}


def _storage(tensor):
    return torch.func.debug_unwrap(tensor).untyped_storage()  # vmap wraps it


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        made = super().__new__(cls, "cpu")
        made.is_there = torch.device(device) == DEVICE
        return made


class SecondDevice(TorchFunctionMode):
    """Refuses what CUDA would refuse, and counts each time that the host waits for a value."""

    def __init__(self):
        super().__init__()
        self.storages, self.transfers = WeakIdKeyDictionary(), Counter()

    def is_there(self, tensor):
        return _storage(tensor) in self.storages

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = operation_name(func), kwargs or {}
        name = "float_value" if func.__name__ == "__float__" else name
        tensors = [t for t in tree_leaves([args, kwargs]) if isinstance(t, torch.Tensor)]
        is_there = any(map(self.is_there, tensors))
        if name in ("device", "is_cuda", "is_cpu") and is_there:
            return {"device": DEVICE, "is_cuda": True, "is_cpu": False}[name]
        if name in ("numpy", "array") and is_there:
            raise TypeError("cannot convert a tensor on the second device to NumPy")
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._moved(name, func, args, kwargs)
        if is_there and name not in MAY_MIX:
            self._refuse_a_mix(name, args, tensors)
        if kwargs.get("device") is not None:
            is_there = torch.device(kwargs["device"]) == DEVICE
        elif name in MAY_MIX and tensors:
            is_there = self.is_there(tensors[0])
        if getattr(kwargs.get("generator"), "is_there", is_there) != is_there:
            raise RuntimeError(f"`{name}` was given a generator of another device")
        is_masked = name in ("getitem", "setitem") and any(
            t.dtype == torch.bool for t in tensors[1:]
        )
        if is_there and (name in TRANSFERS or is_masked):
            self.transfers[name] += 1
        return self._placed(func(*args, **kwargs), is_there)

    def _refuse_a_mix(self, name, args, tensors):
        if name in ("getitem", "setitem") and self.is_there(args[0]):
            # The host may supply the indices, and the values for a plain slice.
            is_indexed = any(isinstance(i, torch.Tensor) for i in tree_leaves(args[1]))
            tensors = [t for t in args[2:] if isinstance(t, torch.Tensor) and is_indexed]
        if any(t.ndim and not self.is_there(t) for t in tensors):
            raise RuntimeError(f"`{name}` was given tensors on two devices")

    def _moved(self, name, func, args, kwargs):
        goal = was_there = self.is_there(args[0])
        for given in [*args[1:], kwargs.get("device"), {"cpu": "cpu", "cuda": DEVICE}.get(name)]:
            if isinstance(given, torch.Tensor):
                goal = self.is_there(given)
            elif isinstance(given, str | torch.device):
                goal = torch.device(given) == DEVICE
        result = args[0] if name == "cuda" else func(*args, **kwargs)
        if was_there and not goal:
            self.transfers["to the host"] += 1
        return self._placed(result.clone() if goal != was_there else result, goal)

    def _placed(self, result, is_there):
        for tensor in tree_leaves(result) if is_there else ():
            if isinstance(tensor, torch.Tensor):
                self.storages[_storage(tensor)] = True
        return result

"""A GPU for machines that have none. Its tensors say that they are on `cuda:0`, and keep CUDA's rules.

They hold real values in RAM, so a whole command runs on them, with its backward passes, environments and checkpoints.
torch's own FakeTensorMode has no values, and in a CPU build of torch it cannot copy or index a CUDA tensor.
"""

from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from voltrl.graphs import snapshot

GPU = torch.device("cuda", 0)
WAITS = {
    "item",
    "tolist",
    "nonzero",
    "unique",
    "equal",
    "masked_select",
    "__bool__",
    "__float__",
    "__int__",
    "__index__",
}
"""These make the host wait until the GPU has done all its work. So does a blocking copy in either direction."""
_MAY_MIX = {
    "copy_",
    "_foreach_copy_",
    "backward",
    "_has_compatible_shallow_copy_type",
    "view_as",
    "expand_as",
    "__set__",
}


def _storage(tensor):
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor.untyped_storage()


def _is_on_gpu(tensor):
    return getattr(_storage(tensor), "is_on_gpu", False)


def _starts_on_gpu(args):
    return isinstance(args[0], Tensor) and _is_on_gpu(args[0])


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree, is_leaf=lambda x: hasattr(x, "batch_size")) if isinstance(leaf, Tensor)]


def _put_on_gpu(result):
    for tensor in _tensors(result):
        _storage(tensor).is_on_gpu = True
    return result


def _is_device(value):
    return isinstance(value, torch.device) or (isinstance(value, str) and value.startswith(("cpu", "cuda")))


class FakeCuda(TorchFunctionMode):
    """`waits` lists the calls that would have waited for the GPU."""

    def __init__(self):
        super().__init__()
        self.waits = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if func is torch.device or name == "_parse_to":
            return func(*args, **kwargs)
        if container := next((kind for kind in types if not issubclass(kind, Tensor)), None):  # such as a TensorDict
            with self:
                return container.__torch_function__(func, types, args, kwargs)
        if name == "__get__":
            return self._attribute(func, args[0])
        if name == "pin_memory":
            if _is_on_gpu(args[0]) or torch._debug_has_internal_overlap(args[0]) == 1:
                raise RuntimeError("only a CPU tensor whose elements do not overlap can be pinned")
            return args[0].clone()
        inputs = _tensors((args, kwargs))
        from_gpu = any(map(_is_on_gpu, inputs))
        if from_gpu and name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        devices = [torch.device(value).type for value in (*args, *kwargs.values()) if _is_device(value)]
        if name in ("cpu", "cuda"):
            func, devices, args, kwargs = Tensor.to, [name], (args[0], name), {}
        elif name in ("to", "type_as") and len(args) > 1 and isinstance(args[1], Tensor):
            devices = ["cuda" if _is_on_gpu(args[1]) else "cpu"]
        if devices:
            is_copy = name in ("to", "cpu", "cuda", "type_as", "tensor", "as_tensor")
            if is_copy and not kwargs.get("non_blocking") and (devices[0] == "cuda") != _starts_on_gpu(args):
                self.waits.append(f"copy to {devices[0]}")
            args, kwargs = tree_map(lambda value: "cpu" if _is_device(value) else value, (args, kwargs))
            return self._moved(func(*args, **kwargs), args, devices[0] == "cuda")
        if from_gpu:
            self._check(name, args, inputs)
        result = func(*args, **kwargs)
        return _put_on_gpu(result) if from_gpu and name not in _MAY_MIX else result

    def _attribute(self, getter, tensor):
        name, value = getter.__self__.__name__, getter(tensor)
        if name not in ("device", "is_cuda", "is_cpu", "grad") or not _is_on_gpu(tensor):
            return value
        return {"device": GPU, "is_cuda": True, "is_cpu": False}[name] if name != "grad" else _put_on_gpu(value)

    def _moved(self, result, args, to_gpu):
        """A tensor that changes its device is a copy, even where it was made from a NumPy array."""
        if not isinstance(result, Tensor):
            return result
        if _is_on_gpu(result) != to_gpu and not (result.requires_grad and result.is_leaf and not _tensors(args)):
            result = result.clone()
        return _put_on_gpu(result) if to_gpu else result

    def _check(self, name, args, inputs):
        is_indexing = name in ("__getitem__", "__setitem__")
        if name in WAITS or (is_indexing and any(t.dtype == torch.bool and _is_on_gpu(t) for t in _tensors(args[1]))):
            self.waits.append(name)
        if is_indexing:  # indices may be on the host, and assigning to a slice copies
            is_slice = name == "__setitem__" and not _tensors(args[1]) and not hasattr(args[1], "__array__")
            inputs = [] if is_slice else _tensors([args[0], *args[2:]]) + [t for t in inputs if _is_on_gpu(t)]
        on_host = [tensor for tensor in inputs if tensor.ndim and not _is_on_gpu(tensor)]
        writes_to_host = name.endswith("_") and not name.endswith("__") and not _is_on_gpu(inputs[0] if inputs else GPU)
        if (on_host or writes_to_host) and name not in _MAY_MIX:
            raise RuntimeError(f"{name} expected all tensors to be on the same device, but found cuda:0 and cpu")


@contextmanager
def fake_gpu():
    """Within the block, the machine has one GPU."""
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_name": "a fake GPU",
        "get_device_capability": (8, 0),
        "mem_get_info": (2**34, 2**34),
        "is_current_stream_capturing": False,
        "get_rng_state_all": [],
        "device": nullcontext(),
        **dict.fromkeys(["_lazy_init", "set_device", "synchronize", "empty_cache"]),
        **dict.fromkeys(["set_rng_state_all", "get_rng_state", "set_rng_state"]),
    }
    group = torch._C._group_tensors_by_device_and_dtype

    def grouped(*arguments):
        return {(lists[0][0].device, dtype): (lists, rest) for (_, dtype), (lists, rest) in group(*arguments).items()}

    with pytest.MonkeyPatch.context() as patch, FakeCuda() as mode:
        for name, answer in answers.items():
            patch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
        patch.setattr(torch.accelerator, "current_accelerator", lambda *_, **__: None)  # as in a CPU build of torch
        patch.setattr(torch._C, "_group_tensors_by_device_and_dtype", grouped)  # for clipping and fused optimisers
        patch.setattr(snapshot, "_MACHINERY", (*snapshot._MACHINERY, "fake_cuda."))  # it stands in for a driver
        yield mode

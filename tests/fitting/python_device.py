"""A device that computes on the CPU but has an autograd thread of its own, as a GPU does.

It cannot be removed again, so `install` is for a process that ends afterwards.
"""

import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map

from jupyter_gpu.fitting.utils import host

AVAILABLE = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")
DEVICE = "pydev:0"
_libraries = []


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            values.shape,
            strides=values.stride(),
            storage_offset=values.storage_offset(),
            dtype=values.dtype,
            device=DEVICE,
        )
        tensor.values_ = values
        return tensor

    def __repr__(self):
        return f"OnDevice({self.values_})"

    def tolist(self):
        return self.values_.tolist()

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator is torch.ops.aten.copy_.default:
            _unwrapped(args[0]).copy_(_unwrapped(args[1]))
            return args[0]
        result = _run(operator, *args, **kwargs)
        return return_and_correct_aliasing(operator, args, kwargs, result)


def _unwrapped(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return value.values_ if isinstance(value, OnDevice) else value


def _run(operator, *args, **kwargs):
    result = operator(*tree_map(_unwrapped, args), **tree_map(_unwrapped, kwargs))
    if kwargs.get("device") == torch.device("cpu"):
        return result
    return tree_map(lambda x: OnDevice(x) if isinstance(x, torch.Tensor) else x, result)


def install():
    backend_registration._setup_privateuseone_for_python_backend("pydev")
    library, aten = torch.library.Library("aten", "IMPL"), torch.ops.aten
    for factory in (aten.empty.memory_format, aten.empty_strided.default):
        library.impl(factory, lambda *a, _op=factory, **k: _run(_op, *a, **k), "PrivateUse1")
    library.impl("_copy_from", lambda source, to, _=False: to.copy_(source), "PrivateUse1")
    _libraries.append(library)
    is_dense = host.is_dense  # a GPU's tensors are plain ones, and these are to count as such
    host.is_dense = lambda tensor: is_dense(_unwrapped(tensor))

"""Importing this adds the device `sim:0` to torch: real values, kept on the host, that won't mix with CPU tensors.

It becomes the process's accelerator for good, so import it in a subprocess only. `traffic` counts what crosses over.
"""

import weakref
from collections import Counter

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("sim")
DEVICE = torch.device("sim", 0)
_HOST = torch.device("cpu")
_aten = torch.ops.aten

#: "reads" of the device's values by the host, and "blocking" and "non_blocking" copies to the device.
traffic = Counter()
#: The tensors that are alive on the device, by id.
allocated = weakref.WeakValueDictionary()


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        self = torch.Tensor._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=DEVICE
        )
        self.host = host
        allocated[id(self)] = self
        return self

    def __repr__(self):
        return f"OnDevice({self.host})"

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator is _aten.copy_.default:
            return _copy(args[1], args[0], *args[2:], **kwargs)
        for value in tree_leaves((args, kwargs)):
            if isinstance(value, torch.Tensor) and not isinstance(value, cls) and value.dim():
                raise RuntimeError(f"{operator} was given tensors on {DEVICE} and on {value.device}")
        host_args, host_kwargs = tree_map_only(cls, _on_host, (args, kwargs))
        result = operator(*host_args, **tree_map_only(torch.device, lambda _: _HOST, host_kwargs))
        if kwargs.get("device") == _HOST or operator is _aten._local_scalar_dense.default:
            traffic["reads"] += 1
            return result
        return return_and_correct_aliasing(operator, args, kwargs, tree_map_only(torch.Tensor, cls, result))


def _on_host(tensor):
    return tensor.host if isinstance(tensor, OnDevice) else tensor


def _copy(source, target, non_blocking=False):
    if not isinstance(target, OnDevice):
        traffic["reads"] += 1
    elif not isinstance(source, OnDevice):
        traffic["non_blocking" if non_blocking else "blocking"] += 1
    _on_host(target).copy_(_on_host(source))
    return target


def _allocator(make):
    return lambda *layout, dtype=None, **_: OnDevice(make(*layout, dtype=dtype, device=_HOST))


_kernels = torch.library.Library("aten", "IMPL")
_kernels.impl("empty.memory_format", _allocator(torch.empty), "PrivateUse1")
_kernels.impl("empty_strided", _allocator(torch.empty_strided), "PrivateUse1")
_kernels.impl("_copy_from", _copy, "PrivateUse1")

"""Steers libraries round the kernels that the simulated card cannot run."""

from __future__ import annotations

import importlib.util
import sys
import types

import torch
from torch.nn.parallel import comm


def adapt() -> None:
    _hide_triton()
    # Without its CUDA kernels, bitsandbytes takes those that it has written in plain torch.
    name = "bitsandbytes.backends.cuda.ops"
    sys.modules[name] = types.ModuleType(name)
    # DataParallel then copies between the cards itself, without NCCL.
    torch.cuda.nccl.is_available = lambda tensors: False
    comm.broadcast_coalesced = _broadcast


def _broadcast(tensors, devices, buffer_size=None):
    return [[tensor.to(device) for tensor in tensors] for device in devices]


def _hide_triton() -> None:
    find = importlib.util.find_spec

    def find_spec(name, package=None):
        return None if name == "triton" else find(name, package)

    importlib.util.find_spec = find_spec

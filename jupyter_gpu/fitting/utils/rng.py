"""Saves and restores the state of random generators."""

from __future__ import annotations

import ctypes
import functools
import random
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from jupyter_gpu.fitting.utils.pytree import same

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_DRAWING_WORDS = "rand normal bernoulli multinomial poisson dropout gumbel rrelu attention lstm gru"
_DRAWING_MODULES = (
    nn.RReLU, nn.MultiheadAttention, nn.RNNBase, nn.FractionalMaxPool2d, nn.FractionalMaxPool3d,
)  # fmt: skip
_TWISTER_BYTES = 4 * 625  # its key and its position
_last_numpy_state: tuple[bytes, Any] = b"", None


class _DeviceGenerator(NamedTuple):
    device: torch.device


def generators(devices: Iterable[torch.device], host: bool = True) -> list[Any]:
    """The default generators of torch, and with `host` those of Python and NumPy."""
    found: list[Any] = [torch.default_generator]
    for device in devices:
        if device.type == "cuda":
            torch.cuda.init()
            found.append(torch.cuda.default_generators[device.index])
        elif hasattr(getattr(torch, device.type, None), "get_rng_state"):
            found.append(_DeviceGenerator(device))
    return [*found, random, np.random] if host else found


def _state(source: Any) -> Any:
    if isinstance(source, torch.Generator):
        return source.get_state().numpy().tobytes()
    if source is random or isinstance(source, random.Random):
        return source.getstate()
    if isinstance(source, _DeviceGenerator):
        return getattr(torch, source.device.type).get_rng_state(source.device).numpy().tobytes()
    if isinstance(source, np.random.Generator):
        return source.bit_generator.state
    return source.get_state(legacy=False) if source is not np.random else _numpy_state()


def _numpy_state() -> Any:
    """Reading it takes longer than a small model's forward, so it is read only when it moved."""
    global _last_numpy_state
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(bits) is not np.random.MT19937:
        return np.random.get_state(legacy=False)
    raw = ctypes.string_at(bits.ctypes.state_address, _TWISTER_BYTES)
    if raw != _last_numpy_state[0]:
        _last_numpy_state = raw, np.random.get_state(legacy=False)
    return _last_numpy_state[1]


def _set_state(source: Any, state: Any) -> None:
    if isinstance(state, bytes):
        state = torch.frombuffer(bytearray(state), dtype=torch.uint8)
    if source is random or isinstance(source, random.Random):
        source.setstate(state)
    elif isinstance(source, _DeviceGenerator):
        getattr(torch, source.device.type).set_rng_state(state, source.device)
    elif isinstance(source, np.random.Generator):
        source.bit_generator.state = state
    else:
        source.set_state(state)


class RngState:
    """The state of some random generators."""

    __slots__ = ("_states", "sources")

    def __init__(self, sources: Sequence[Any]) -> None:
        self.sources, self._states = sources, list(map(_state, sources))

    def restore(self, only: object = None) -> None:
        for source, state in zip(self.sources, self._states, strict=True):
            if only is None or source is only:
                _set_state(source, state)

    def moved(self, host_only: bool = False) -> bool:
        """Whether anything was drawn since. With `host_only`, from Python or NumPy."""
        return any(
            now != then if isinstance(now, bytes | tuple) else not same(now, then)
            for now, then in zip(map(_state, self.sources), self._states, strict=True)
            if not (host_only and isinstance(now, bytes))
        )


@functools.cache
def may_draw(name: str) -> bool:
    """Whether a torch function of this name may use a generator."""
    return any(word in name for word in _DRAWING_WORDS.split())


def drops_out(model: nn.Module) -> bool:
    """Whether it has a dropout layer that is at work."""
    layers = (layer for layer in model.modules() if "Dropout" in type(layer).__name__)
    return any(layer.training and getattr(layer, "p", 1) for layer in layers)


def module_may_draw(module: nn.Module) -> bool:
    """For torch.nn's own layers."""
    return isinstance(module, _DRAWING_MODULES) or "Dropout" in type(module).__name__

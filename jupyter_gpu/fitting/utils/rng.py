"""Saves and restores the state of random generators."""

from __future__ import annotations

import pickle
import random
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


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
    return source.get_state(legacy=False)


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

    def restore(self) -> None:
        for source, state in zip(self.sources, self._states, strict=True):
            _set_state(source, state)

    def any_has_drawn(self) -> bool:
        pairs = zip(self.sources, self._states, strict=True)
        return any(pickle.dumps(_state(source)) != pickle.dumps(state) for source, state in pairs)

    def torch_has_drawn(self) -> bool:
        """To set a generator that has not would give cuDNN's RNNs a new seed."""
        pairs = zip(self.sources, self._states, strict=True)
        return any(isinstance(state, bytes) and _state(source) != state for source, state in pairs)

"""What a computation depends on besides its operands: random generators and thread settings."""

from __future__ import annotations

import ctypes
import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch

from jupyter_gpu.fitting import internals, modes
from jupyter_gpu.fitting.tree import same
from jupyter_gpu.fitting.undo import Undo

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_AUTOCAST_DEVICES = tuple(
    name for name in ("cpu", "cuda", "xpu", "mps") if torch.amp.is_autocast_available(name)
)
_TWISTER_BYTES = 4 * 625  # its key and its position
_last_numpy_state: tuple[bytes, Any] = b"", None


class _DeviceGenerator(NamedTuple):
    device: torch.device


def generators(devices: Iterable[torch.device], host: bool = True) -> list[Any]:
    """The default generators of torch, and with `host` those of Python and NumPy."""
    found: list[Any] = [torch.default_generator]
    for device in devices:
        if device.type == "cuda":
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


class Draws:
    """The state of some random generators."""

    __slots__ = ("_states", "sources")

    def __init__(self, sources: Sequence[Any]) -> None:
        self.sources, self._states = sources, list(map(_state, sources))

    def restore(self) -> None:
        for source, state in zip(self.sources, self._states, strict=True):
            _set_state(source, state)

    def moved(self, host_only: bool = False) -> bool:
        """Whether anything was drawn since. With `host_only`, from Python or NumPy."""
        return any(
            now != then if isinstance(now, bytes | tuple) else not same(now, then)
            for now, then in zip(map(_state, self.sources), self._states, strict=True)
            if not (host_only and isinstance(now, bytes))
        )


class Settings(NamedTuple):
    """Grad mode, autocast and the default device."""

    grad: bool
    autocast: tuple[tuple[str, torch.dtype], ...] = ()
    device: torch.device | None = None

    @staticmethod
    def now() -> Settings:
        casts, placed = internals.any_autocast(), internals.default_device_is_set()
        if not (casts or placed or _MPS):
            return _USUAL[torch.is_grad_enabled()]
        return Settings(
            torch.is_grad_enabled(), _autocast(), torch.get_default_device() if placed else None
        )

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Autocast's cache is off: a cast kept from one run would tie the next one to its graph."""
        before = torch.is_grad_enabled(), _autocast(), torch.is_autocast_cache_enabled()
        placed: AbstractContextManager[Any] = self.device or nullcontext()
        recording = modes.inference(False) if self.grad else nullcontext()
        with Undo(lambda: _set(*before)), placed, recording:
            _set(self.grad, self.autocast, False)
            yield


def _autocast() -> tuple[tuple[str, torch.dtype], ...]:
    names = filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES)
    return tuple([(name, torch.get_autocast_dtype(name)) for name in names])


def _set(grad: bool, autocast: tuple[tuple[str, torch.dtype], ...], cache: bool) -> None:
    torch.set_grad_enabled(grad)
    torch.set_autocast_cache_enabled(cache)
    dtypes = dict(autocast)
    for name in _AUTOCAST_DEVICES:
        torch.set_autocast_enabled(name, name in dtypes)
        if name in dtypes:
            torch.set_autocast_dtype(name, dtypes[name])


_USUAL = Settings(False), Settings(True)
_MPS = torch.backends.mps.is_available()  # the quick test for autocast overlooks this device

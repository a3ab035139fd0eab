"""Waits for the first model of a cell or a script, at next to no cost and without importing torch.

While the cell runs, the ways to make, move or call a model, and into a backward, are patched. The
first call through one takes the patches back, wakes the engine, and goes in again by whatever the
engine has put there. A library that the cell itself imports is patched as soon as it has loaded.
"""

from __future__ import annotations

import functools
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from threading import get_ident
from types import ModuleType
from typing import Any, NamedTuple

from jupyter_gpu.patching import Patch


class _Door(NamedTuple):
    owner: str | None  # a class, or else the module itself
    name: str
    wakes: Callable[..., bool] = lambda *args, **kwargs: True
    behind: str | None = None  # the method through which the call came, and goes in again
    outlasts: bool = False  # Python may have looked it up before the engine woke


_DOORS = {
    "torch.nn.modules.module": [
        # To replace `__call__` itself, Python would have to visit every subclass.
        _Door("Module", "_call_impl", behind="__call__"),
        _Door("Module", "to"),
        _Door("Module", "cuda"),
    ],
    "torch.nn.parameter": [_Door("Parameter", "__new__")],
    "torch.autograd": [_Door(None, "backward")],
    # A run that resumes puts the optimizer's state on the card before it calls the model.
    "torch.optim.optimizer": [_Door("Optimizer", "load_state_dict")],
    "transformers.generation.utils": [_Door("GenerationMixin", "generate")],
    # Ahead of compiled code, within which the patches must not change.
    "torch._dynamo.eval_frame": [_Door(None, "_callback_from_stance", bool)],
    # A `with` block that began before the engine woke must still end through the engine's patch.
    "torch.autograd.grad_mode": [
        _Door("inference_mode", "__exit__", lambda *args: False, outlasts=True)
    ],
}
_held = 0


@contextmanager
def held() -> Iterator[None]:
    """Model calls within it wake nothing."""
    global _held
    _held += 1
    try:
        yield
    finally:
        _held -= 1


class Standby:
    """From `start` to `stop`, calls `wake` once, before the first model call on this thread."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._home = os.getpid(), get_ident()
        self._patches: list[Patch] = []
        self._unloaded: set[str] = set()
        self._is_waiting = self.has_woken = False

    def start(self) -> None:
        self._is_waiting = True
        for name in _DOORS:
            if name in sys.modules:
                self._patch(sys.modules[name])
            else:
                self._unloaded.add(name)
        if self._unloaded:
            sys.meta_path.insert(0, self)

    def stop(self) -> None:
        self._is_waiting = False
        if self in sys.meta_path:
            sys.meta_path.remove(self)
        while self._patches:
            self._patches.pop().take_back()

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in self._unloaded:
            return None
        self._unloaded.remove(name)
        spec = importlib.util.find_spec(name)
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_patch(module: ModuleType) -> None:
                once.take_back()
                load(module)
                if self._is_waiting:
                    self._patch(module)

            once = Patch(spec.loader, "exec_module", load_and_patch)
            once.apply()
        return spec

    def _patch(self, module: ModuleType) -> None:
        for door in _DOORS[module.__name__]:
            self._patch_door(module, door)

    def _patch_door(self, module: ModuleType, door: _Door) -> None:
        owner = getattr(module, door.owner, None) if door.owner else module
        if (original := getattr(owner, door.name, None)) is None:
            return

        @functools.wraps(original)
        def enter(*args: Any, **kwargs: Any) -> Any:
            compiler = vars(sys.modules["torch"]).get("compiler")  # none while torch is loading
            if compiler is None or compiler.is_compiling():
                return original(*args, **kwargs)
            if door.wakes(*args, **kwargs) and self._may_wake():
                self.stop()
                self.has_woken = True
                self._wake()
            elif not (door.outlasts and self.has_woken):
                return original(*args, **kwargs)
            return getattr(owner, door.behind or door.name)(*args, **kwargs)

        self._patches.append(Patch(owner, door.name, enter))
        self._patches[-1].apply()

    def _may_wake(self) -> bool:
        """Not in a DataLoader's worker, nor where the cell has started an engine of its own.

        Nor within a backward, which ends by putting back the modes that it began with. Nor while
        a library that the engine uses is half imported.
        """
        if _held or not self._is_waiting or self._home != (os.getpid(), get_ident()):
            return False
        if _is_importing():
            return False
        engine = sys.modules.get("jupyter_gpu.fitting")
        in_backward = sys.modules["torch"]._C._current_graph_task_id() != -1
        return not (in_backward or (engine and engine.is_running()))


def _is_importing() -> bool:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    modules = (f.f_globals.get("__name__", "") for f in frames if f.f_code.co_name == "<module>")
    return any(name.partition(".")[0] in ("torch", "jupyter_gpu") for name in modules)

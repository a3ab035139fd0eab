"""What a model is made of, kept in a form that is quick to look through on every call."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from io import IOBase
from itertools import chain, compress
from operator import attrgetter, is_, methodcaller
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from jupyter_gpu.fitting import adapters
from jupyter_gpu.fitting.capture import contents
from jupyter_gpu.fitting.capture.variables import Variables
from jupyter_gpu.fitting.utils import internals, modes, rng
from jupyter_gpu.fitting.utils.rng import GENERATORS

_values, _grad_fn = methodcaller("values"), attrgetter("grad_fn")
_LIBRARY_HOOKS = ("torch.nn.utils", "transformers.", "accelerate.", "peft.")
_SHARDED = {"FullyShardedDataParallel": "FSDP", "FSDPModule": "FSDP"} | dict.fromkeys(
    ("DeepSpeedEngine", "PipelineEngine"), "DeepSpeed"
)


def values_of(dictionaries: Iterable[Any]) -> list[Any]:
    return list(chain.from_iterable(map(_values, dictionaries)))


def _is_builtin(module: nn.Module) -> bool:
    """torch.nn's own layers keep no Python state and draw from torch's generators only."""
    return type(module).__module__.startswith("torch.nn.modules.") and "forward" not in vars(module)


def _is_users(hook: Any) -> bool:
    hook = getattr(hook, "func", hook)
    return not (getattr(hook, "__module__", None) or "").startswith(_LIBRARY_HOOKS)


class Anatomy:
    """Holds the model's submodules but not the model, so that it can be cached under a weak key."""

    def __init__(self, root: nn.Module) -> None:
        modules = adapters.modules_of(root)
        kinds = {base.__name__ for kind in set(map(type, modules)) for base in kind.__mro__}
        self.descendants = modules[1:]
        self.norms = [m for m in self.descendants if internals.keeps_running_statistics(m)]
        self.rnns = [module for module in self.descendants if isinstance(module, nn.RNNBase)]
        self._children = [d for d in map(internals.children_of, modules) if len(d)]
        self._known_children = values_of(self._children)
        homes = internals.children_of, internals.parameters_of, internals.buffers_of
        self._registries = [home(module) for module in modules for home in homes]
        self._form = self._form_now()
        self.weight_homes = [d for d in map(internals.parameters_of, modules) if len(d)]
        self._own_hooks = (*internals.hooks_of(root), *internals.global_hooks())
        self._inner_hooks = [d for m in self.descendants for d in internals.hooks_of(m)]
        if self.descendants:
            self._inner_hooks += internals.global_hooks()
        self.hook_homes = [*internals.hooks_of(root), *self._inner_hooks]
        self.inner_attributes = [vars(module) for module in self.descendants]
        self.root_is_custom = not _is_builtin(root)
        self.inner_custom = [vars(m) for m in self.descendants if not _is_builtin(m)]
        self._inner_builtin = [vars(m) for m in self.descendants if _is_builtin(m)]
        self.is_custom = self.root_is_custom or bool(self.inner_custom)
        self.may_draw = self.is_custom or any(map(rng.module_may_draw, modules))
        # (position among the modules, its buffers, whether they rest in eval mode)
        self.buffers = [
            (index, internals.buffers_of(module), _is_builtin(module))
            for index, module in enumerate(modules)
            if len(internals.buffers_of(module))
        ]
        state = adapters.state_of(root)
        self.is_adapted, self._state = state is not None, set(map(id, state or ()))
        if state:
            self.buffers.append((0, {f"state {i}": x for i, x in enumerate(state)}, False))
        custom = [
            (index, key, value)
            for index, attributes in enumerate(self.custom_attributes(root))
            for key, value in attributes.items()
            if key not in internals.MODULE_KEYS
        ]
        functions = [value for *_, value in custom if isinstance(value, FunctionType | MethodType)]
        self.has_users_code = any(map(contents.is_users_class, set(map(type, modules)))) or any(
            contents.is_users_module(function.__module__ or "") for function in functions
        )
        self.generators = [value for *_, value in custom if isinstance(value, GENERATORS)]
        # An iterator cannot be wound back, so a model that holds one is not run twice.
        self._has_iterator = any(
            isinstance(value, Iterator) and not isinstance(value, IOBase) for *_, value in custom
        )
        self.containers: list[tuple[int, str]] = []
        self._kinds: list[type] = []  # of the custom attributes
        self._find_containers(root)
        self.switches = contents.Switches()
        self.variables = Variables([*dict.fromkeys(map(type, modules)), *functions])
        self.generators += self.variables.generators
        self.is_model = bool(self.weight_homes) and not any(
            base.__module__.startswith("torchmetrics") for base in type(root).__mro__
        )
        self.sharded = next((_SHARDED[kind] for kind in kinds if kind in _SHARDED), None)
        if any(type(w).__name__ == "DTensor" or hasattr(w, "ds_id") for w in self.weights()):
            self.sharded = self.sharded or "FSDP or DeepSpeed"
        self.is_wrapper = "DistributedDataParallel" in kinds
        # Learnt from earlier calls:
        self._seen: set[bool] = set()  # the values of `training` that it was called with
        self.sites: dict[Any, Any] = {}
        self.groups: dict[tuple[int, ...], nn.Module] = {}
        self.moving: set[int] = set()  # large buffers that a forward changes, by position
        self.arrangement: Any = None  # of the buffers, for copying them
        self.bulky: set[tuple[int, str]] = set()  # attributes that get a large tensor each call
        self.changes_inputs = self.changes_state = False
        self.shares: dict[torch.device, float] = {}  # of the activations, over several cards
        self.negligible = 0  # calls with one input of up to this many elements are not watched

    def is_new(self, root: nn.Module) -> bool:
        """True the first time that it is asked in training mode, and in eval mode."""
        if root.training in self._seen:
            return False
        self._seen.add(root.training)
        return True

    def _form_now(self) -> list[Any]:
        return [*map(len, self._registries), *map(type, self.descendants)]

    def is_current(self) -> bool:
        children = values_of(self._children)
        return self._form == self._form_now() and all(map(is_, children, self._known_children))

    def look_again(self, root: nn.Module) -> None:
        """Before a call, for attributes and variables that hold another kind of value by now."""
        self.variables.look_again()
        self._find_containers(root)

    def _find_containers(self, root: nn.Module) -> None:
        homes = self.custom_attributes(root)
        kinds = list(map(type, values_of(homes)))
        if kinds != self._kinds:
            found = [
                (index, key)
                for index, home in enumerate(homes)
                for key, value in home.items()
                if key not in internals.MODULE_KEYS and contents.is_container(value)
            ]
            self._kinds, self.containers = kinds, list(dict.fromkeys(self.containers + found))

    def builtin_values(self, root: nn.Module) -> list[Any]:
        """Of the attributes of torch.nn's own layers."""
        return values_of(self._inner_builtin + [vars(root)] * (not self.root_is_custom))

    def custom_attributes(self, root: nn.Module) -> list[dict[str, Any]]:
        return [vars(root), *self.inner_custom] if self.root_is_custom else self.inner_custom

    def weights(self) -> list[Tensor]:
        found = [weight for weight in values_of(self.weight_homes) if weight is not None]
        if self.is_adapted:  # whose layers each list the weights of those within them
            return [
                weight
                for key, weight in {id(w): w for w in found}.items()
                if key not in self._state
            ]
        return found

    def has_own_hooks(self) -> bool:
        return any(self._own_hooks) and any(map(_is_users, values_of(self._own_hooks)))

    def has_inner_hooks(self) -> bool:
        return any(self._inner_hooks) and any(map(_is_users, values_of(self._inner_hooks)))

    def runs_once(self) -> bool:
        """Whether something inside it would notice a second run."""
        return self._has_iterator or self.has_inner_hooks()

    def computed_weights(self, root: nn.Module) -> list[tuple[dict[str, Any], str, Tensor]]:
        """Tensors on the modules that have a graph, as under DataParallel or functional_call."""
        homes = [vars(root), *self.inner_attributes, *self.weight_homes]
        values = values_of(homes)
        kinds = {kind for kind in set(map(type, values)) if issubclass(kind, Tensor)}
        tensors = compress(values, map(kinds.__contains__, map(type, values)))
        if not any(map(_grad_fn, tensors)):
            return []
        return [
            (home, key, value)
            for home in homes
            if isinstance(home, dict)
            for key, value in home.items()
            if isinstance(value, Tensor) and value.grad_fn is not None
        ]


_cache: dict[int, tuple[weakref.ref[nn.Module], Anatomy]] = {}


def anatomy_of(module: nn.Module) -> Anatomy:
    key = id(module)
    known = _cache.get(key)
    if known and known[0]() is module and known[1].is_current():
        return known[1]
    with modes.grad(False):
        anatomy = Anatomy(module)
    _cache[key] = weakref.ref(module, lambda _: _cache.pop(key, None)), anatomy
    return anatomy


def forget_anatomies() -> None:
    _cache.clear()

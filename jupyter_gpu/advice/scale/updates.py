"""Keeps an expression that is a whole training step from updating anything.

`train_step(model, x)` reaches its optimizer, scheduler and GradScaler by names that the expression
does not show. So the methods of all that exist are switched off, for the measuring thread only.
What a step does by hand, such as setting a learning rate, is put back afterwards.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook

from jupyter_gpu.advice.scale.expression import ScaleError
from jupyter_gpu.advice.scale.finding import instances, within_reach
from jupyter_gpu.advice.scale.sandbox import restore_entries
from jupyter_gpu.patching import Replaced, Undo


def _nothing(*_: Any, **__: Any) -> None:
    return None


def _only_the_closure(closure: Any = None, *_: Any, **__: Any) -> Any:
    """The forward and the backward may be in it, as for L-BFGS."""
    return closure() if callable(closure) else None


def _unscaled(outputs: Any) -> Any:
    return outputs


def _without_a_scaler(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
    return optimizer.step(*args, **kwargs)


_STAND_INS: dict[type, dict[str, Callable[..., Any]]] = {
    Optimizer: {"step": _only_the_closure, "zero_grad": _nothing},
    LRScheduler: {"step": _nothing},
    torch.GradScaler: {
        "scale": _unscaled,
        "unscale_": _nothing,
        "step": _without_a_scaler,
        "update": _nothing,
    },
}


class Updates:
    """Holds updates back, and notes which optimizers the expression has tried to use."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._reached = within_reach(namespace)
        self._thread = threading.get_ident()
        self._called: dict[int, Any] = {}
        self._is_training_step = False

    def note_training_step(self) -> None:
        """The expression is more than a forward, so what it assigns to will be put back."""
        self._is_training_step = True

    def candidates(self) -> list[Any]:
        """The objects among which the model's optimizers are."""
        return [*self._reached, *self._called.values()]

    @contextlib.contextmanager
    def held_back(self) -> Iterator[None]:
        owners = _all_instances(tuple(_STAND_INS), self._reached)
        # On the instances, since a scheduler puts a `step` there that passes by the class's.
        changes: list[Any] = [
            (vars(owner), name, self._switched(owner, name, stand_in))
            for kind, stand_ins in _STAND_INS.items()
            for owner in instances(kind, owners)
            for name, stand_in in stand_ins.items()
        ]
        by_hand = _ByHand(self._namespace, self._reached, instances(Optimizer, owners))

        def put_back() -> None:
            # After a mere forward, whatever has changed is another thread's work.
            if self._is_training_step:
                by_hand.restore()

        with Undo(put_back), Replaced(changes), register_optimizer_step_pre_hook(self._refuse):
            yield

    def _switched(self, owner: Any, name: str, stand_in: Callable[..., Any]) -> Callable[..., Any]:
        original = getattr(owner, name)

        @functools.wraps(original)  # a scheduler looks for its mark on the optimizer's `step`
        def method(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != self._thread:
                return original(*args, **kwargs)
            self._called[id(owner)] = owner
            self.note_training_step()
            return stand_in(*args, **kwargs)

        return method

    def _refuse(self, optimizer: Optimizer, *_: Any) -> None:
        """Stops a real step before it begins: one through a method that was looked up earlier."""
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        # The step that measures an optimizer's state is on tensors without data.
        if threading.get_ident() == self._thread and not all(w.is_meta for w in weights):
            self.note_training_step()
            raise ScaleError(
                f"it would take a real step of {type(optimizer).__name__}: give only the forward "
                "and the loss, as in loss_fn(model(xb), yb)"
            )


def _all_instances(kinds: tuple[type, ...], reached: list[Any]) -> list[Any]:
    # The collector does not list what `gc.freeze` has set aside, but a variable may lead there.
    found = instances(kinds, gc.get_objects()) + instances(kinds, reached)
    return list({id(item): item for item in found}.values())


class _ByHand:
    """What a training step may assign to. Writes into a tensor are the `WriteGuard`'s to undo."""

    def __init__(
        self, namespace: dict[str, Any], reached: list[Any], optimizers: list[Optimizer]
    ) -> None:
        groups = [group for each in optimizers for group in vars(each).get("param_groups", ())]
        # A step counter among the variables is the state of a schedule that is written by hand.
        tables = [namespace, *groups, *_attributes_of_owners(reached)]
        self._tables = [(table, dict(table)) for table in tables]
        weights = [weight for group in groups for weight in group["params"]]
        for module in instances(nn.Module, reached):
            # Not `parameters()`, which a module whose constructor failed cannot answer.
            with contextlib.suppress(AttributeError):
                weights += module.parameters()
        unique = {id(weight): weight for weight in weights if _is_plain(weight)}
        self._weights = [(weight, weight.data, weight.grad) for weight in unique.values()]

    def restore(self) -> None:
        for table, saved in self._tables:
            restore_entries(table, saved)
        for weight, data, gradient in self._weights:
            if weight.untyped_storage() is not data.untyped_storage():
                weight.data = data
            if weight.grad is not gradient:
                weight.grad = gradient


def _is_plain(weight: Tensor) -> bool:
    """A lazy, quantized or sharded weight has a class of its own, and `data` may mean more."""
    return type(weight) in (nn.Parameter, Tensor) and weight.layout == torch.strided


def _attributes_of_owners(reached: list[Any]) -> Iterator[dict[str, Any]]:
    """Of each module, such as a metric, and of each object that holds an optimizer.

    That may be a scheduler that is not PyTorch's, or an Accelerator that counts accumulation steps.
    """
    for item in reached:
        try:
            attributes = object.__getattribute__(item, "__dict__")  # past the user's `__getattr__`
        except AttributeError:
            continue
        if type(attributes) is not dict:
            continue
        held = list(attributes.values())
        held += [value[0] for value in held if type(value) in (list, tuple) and value]
        if issubclass(type(item), nn.Module) or instances(Optimizer, held):
            yield attributes

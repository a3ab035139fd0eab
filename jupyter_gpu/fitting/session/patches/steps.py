"""Tells the session of each model call, backward and optimizer step."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from jupyter_gpu.fitting.session.patches import libraries
from jupyter_gpu.fitting.session.patches.running import (
    hidden,
    is_compiling,
    listening,
    patch,
    sessions,
)
from jupyter_gpu.fitting.session.session import Session
from jupyter_gpu.fitting.utils import internals


def apply() -> None:
    patch(nn.Module, "__call__", _call)
    patch(torch.autograd, "backward", _backward)
    patch(*internals.autograd_entry(), _run_autograd)


def _call(real: Any) -> Any:
    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not sessions or sessions[-1].is_in_a_call:
            return real(module, *args, **kwargs)
        if (session := listening()) is None or not _is_a_model(session, module):
            return real(module, *args, **kwargs)
        try:
            with _before_call(session, module, args, kwargs):
                result = real(module, *args, **kwargs)
        finally:
            session.is_in_a_call = False
        _after_call(session, module, result)
        return result

    return call


@hidden
def _is_a_model(session: Session, module: nn.Module) -> bool:
    """And not a loss or a transform."""
    return module in session.models or next(module.parameters(), None) is not None


@hidden
def _before_call(session: Session, module: nn.Module, args: Any, kwargs: Any) -> Any:
    if module not in session.models:
        libraries.apply()
    around = session.before_call(module, args, kwargs)
    session.is_in_a_call = True
    return around


_after_call = hidden(Session.after_call)
_before_backward = hidden(Session.before_backward)
_after_backward = hidden(Session.after_backward)
_before_graph_of_gradients = hidden(Session.before_graph_of_gradients)


def _backward(real: Any) -> Any:
    def backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or (session := listening()) is None:
            return real(tensors, *args, **kwargs)
        _before_backward(session, tensors)
        real(tensors, *args, **kwargs)
        return _after_backward(session)

    return backward


def _run_autograd(real: Any) -> Any:
    def run(roots: Any, seeds: Any, retain: bool, create_graph: bool, *rest: Any, **kw: Any) -> Any:
        if create_graph and not is_compiling() and (session := listening()):
            _before_graph_of_gradients(session)
        return real(roots, seeds, retain, create_graph, *rest, **kw)

    return run


@hidden
def before_optimizer(optimizer: Optimizer, *_: object) -> None:
    if not is_compiling() and (session := listening()):
        session.before_optimizer(optimizer)


@hidden
def after_optimizer(optimizer: Optimizer, *_: object) -> None:
    if not is_compiling() and (session := listening()):
        session.after_optimizer(optimizer)

"""The patches through which a session sees model calls and backwards, wherever the loop lives."""

from __future__ import annotations

import functools
import inspect
import os
import re
import types
from collections.abc import Callable
from contextlib import nullcontext
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from jupyter_gpu.fitting import adapters, capture
from jupyter_gpu.fitting.session import Session
from jupyter_gpu.fitting.utils import graph, interception, internals, placeholder, pytree
from jupyter_gpu.patching import Patch

# Methods through which people enter their own models. Others may log or step, and are not rerun.
_ENTRIES = re.compile(r"(forward|encode|decode|embed)(_\w+)?|(extract_|get_)?features")
_is_compiling = torch.compiler.is_compiling

_sessions: list[Session] = []
_patches: list[Patch] = []
_hooks: list[Any] = []


def start(session: Session) -> None:
    if _sessions:
        if _sessions[-1].thread != session.thread:
            raise RuntimeError("fitbatch() is already running on another thread")
        _sessions[-1].close(finished=True)
        _sessions[-1].guard.close()
    _sessions.append(session)
    if not _patches:
        _install()
    session.open()


def stop(session: Session) -> None:
    """Safe to repeat."""
    if session in _sessions:
        _sessions.remove(session)
    interception.listener = _sessions[-1].thread if _sessions else 0
    while _hooks and not _sessions:
        _hooks[-1].remove()
        _hooks.pop()
    while _patches and not _sessions:
        _patches[-1].take_back()
        _patches.pop()


def is_running() -> bool:
    return bool(_sessions)


def _disarm() -> None:
    """A forked DataLoader worker inherits the patches, and must only load data."""
    for session in list(_sessions):
        session.close(finished=False)
        session.guard.abandon()
        stop(session)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disarm)


def _patch(owner: Any, name: str, new: Any) -> None:
    patch = Patch(owner, name, new)
    _patches.append(patch)
    patch.apply()


def _install() -> None:
    _patch(nn.Module, "__call__", _entry("__call__", nn.Module.__call__))
    _patch(nn.Sequential, "forward", _entry("forward", nn.Sequential.forward))
    _patch_backward()
    _patch_apply()
    _patch_modes()
    _patch_generate()
    _hooks.append(register_optimizer_step_pre_hook(functools.partial(_on_step, True)))
    _hooks.append(register_optimizer_step_post_hook(functools.partial(_on_step, False)))

    def on_subclass(kind: Any, /, **kwargs: Any) -> None:
        super(nn.Module, kind).__init_subclass__(**kwargs)
        if _sessions:
            _patch_methods(kind)
            _patch_generate()  # the cell may be importing the library just now

    _patch(nn.Module, "__init_subclass__", classmethod(on_subclass))
    waiting: list[Any] = [nn.Module]
    seen: set[type] = set()
    while waiting:
        subclasses: list[type] = type.__subclasses__(waiting.pop())
        for kind in subclasses:
            if kind not in seen:
                seen.add(kind)
                waiting.append(kind)
                _patch_methods(kind)


def _patch_methods(kind: type) -> None:
    """Libraries' models are made of large submodules, so only the user's classes need this."""
    if not capture.is_users_class(kind):
        return
    for name, method in list(vars(kind).items()):
        if isinstance(method, types.FunctionType) and _ENTRIES.fullmatch(name):
            _patch(kind, name, _entry(name, method))


class _Gate:
    """All that an entry knows of the engine.

    cloudpickle and dill save a notebook's class with its methods' closures. This is saved as None,
    so what they load calls the user's method and needs nothing of this package.
    """

    def __init__(self) -> None:
        self.interception, self.sessions = interception, _sessions

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()


def _entry(name: str, original: Any) -> Any:
    gate: _Gate | None = _Gate()
    is_traced, is_compiling, ident = torch.compiler.is_dynamo_compiling, _is_compiling, get_ident

    def entry(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if gate is None or is_traced() or gate.interception.listener != ident() or is_compiling():
            return original(self, *args, **kwargs)
        return gate.sessions[-1].call(self, name, original.__get__(self), args, kwargs)

    if name != "__call__":  # TorchScript looks the source's names up in the function's globals
        entry = types.FunctionType(entry.__code__, original.__globals__, closure=entry.__closure__)
    functools.update_wrapper(entry, original)
    vars(entry)["__signature__"] = inspect.signature(original)  # getfullargspec does not unwrap
    return entry


def _listening() -> bool:
    return interception.listener == get_ident() and not internals.in_transform()


def _patch_backward() -> None:
    real_method: Any = Tensor.backward
    real, real_grad = torch.autograd.backward, torch.autograd.grad

    @functools.wraps(real)
    def backward(
        tensors: Any,
        grad_tensors: Any = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        grad_variables: Any = None,
        inputs: Any = None,
        **options: Any,  # that newer releases have added
    ) -> None:
        run: Any = functools.partial(real, **options) if options else real
        if _is_compiling() or grad_variables is not None or not _listening():
            if not _is_compiling() and _sessions:
                _sessions[-1].backward_inside_a_model()
            run(tensors, grad_tensors, retain_graph, create_graph, grad_variables, inputs)
            return
        if not (
            inputs is None or isinstance(inputs, Tensor | dict | torch.autograd.graph.GradientEdge)
        ):
            inputs = tuple(inputs)
        _sessions[-1].backward(
            lambda b: b.accumulate(run, tensors, grad_tensors, retain_graph, create_graph, inputs)
        )

    @functools.wraps(real_method)
    def method(
        self: Tensor,
        gradient: Any = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: Any = None,
        **options: Any,
    ) -> None:
        if _is_compiling() or not _listening():
            real_method(self, gradient, retain_graph, create_graph, inputs, **options)
        else:  # not through the mode, which could not take itself off from there
            torch.autograd.backward(
                self, gradient, retain_graph, create_graph, inputs=inputs, **options
            )

    def claiming(outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        results = real_grad(outputs, inputs, *args, **kwargs)
        found = results if type(results) is tuple else pytree.tensors_in(results)
        built = [tensor for tensor in found if tensor is not None and tensor.grad_fn]
        if built and not internals.in_transform():
            graph.claim_derivative(built, pytree.tensors_in((outputs, args, kwargs)))
        return results

    @functools.wraps(real_grad)
    def grad(outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_compiling():
            return real_grad(outputs, inputs, *args, **kwargs)
        if not _listening():
            return claiming(outputs, inputs, *args, **kwargs)
        if isinstance(inputs, types.GeneratorType):
            inputs = tuple(inputs)
        return _sessions[-1].backward(
            lambda b: b.gradients(claiming, outputs, inputs, *args, **kwargs)
        )

    _patch(torch.autograd, "backward", backward)
    _patch(Tensor, "backward", method)
    _patch(torch.autograd, "grad", grad)


def _patch_apply() -> None:
    base, bind = internals.function_entry()

    def apply(kind: type, /, *args: Any, **kwargs: Any) -> Any:
        real: Callable[..., Any] = bind(None, kind)
        if _is_compiling() or not _sessions:
            return real(*args, **kwargs)
        session = _sessions[-1]

        def pinned(*args: Any, **kwargs: Any) -> Any:
            with session.around_function(kind, (args, kwargs)):
                return real(*args, **kwargs)

        if _listening():
            return session.apply(pinned, args, kwargs)
        return pinned(*placeholder.materialize(args), **kwargs)

    _patch(base, "apply", classmethod(apply))


def _patch_modes() -> None:
    """The pager comes and goes, and has to keep out of the way of these."""
    leave, compile_ = torch.inference_mode.__exit__, torch.compile

    @functools.wraps(leave)
    def leave_inference_mode(*args: Any) -> None:
        leave(*args)
        if not _is_compiling():
            internals.refresh_dispatch_keys()

    @functools.wraps(compile_)
    def compile(*args: Any, **kwargs: Any) -> Any:
        compiled = compile_(*args, **kwargs)
        if _sessions and not _is_compiling():
            _sessions[-1].guard.watch_compiler()
        return compiled

    _patch(torch.inference_mode, "__exit__", leave_inference_mode)
    _patch(torch, "compile", compile)
    real_check = getattr(*internals.trace_check())

    def check_trace(*args: Any, **kwargs: Any) -> Any:
        with _sessions[-1].unwatched() if _listening() else nullcontext():
            return real_check(*args, **kwargs)

    _patch(*internals.trace_check(), check_trace)


def _patch_generate() -> None:
    adapter = adapters.loaded("transformers")
    if adapter is None or hasattr(real := getattr(*adapter.GENERATE), "_fitbatch"):
        return

    @functools.wraps(real)
    def generate(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        tokens = None
        if not _is_compiling() and _listening() and isinstance(model, nn.Module):
            prompts = adapter.Prompts(model, args, kwargs)
            tokens = _sessions[-1].generate(model, prompts, functools.partial(real, model))
        return real(model, *args, **kwargs) if tokens is None else tokens

    vars(generate)["_fitbatch"] = True
    owner, name = adapter.GENERATE
    _patch(owner, name, generate)


def _on_step(begins: bool, optimizer: torch.optim.Optimizer, *_: object) -> None:
    if not _is_compiling() and _listening():
        _sessions[-1].optimizer_step(optimizer, begins)

"""The patches through which a session sees model calls, backwards and optimizer steps.

They tell the session where a step is, and change nothing of how often any Python runs. Each wrapper
is made once, and finds the session when it is called. So code that was compiled with it in one cell
is still valid in the next, and one that a library has kept does nothing after the cell.
"""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from threading import get_ident
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from jupyter_gpu.fitting import adapters, layers
from jupyter_gpu.fitting.session import compiled, declared, functions, generation, moving
from jupyter_gpu.fitting.session.session import Session
from jupyter_gpu.fitting.utils import internals, stand_ins
from jupyter_gpu.patching import Patch

_is_compiling = torch.compiler.is_compiling
_hidden = internals.hidden_from_the_compiler

_sessions: list[Session] = []  # of nested blocks. Only the last is open
_patched: dict[tuple[Any, str], Patch] = {}
_hooks = ExitStack()


def is_running() -> bool:
    return any(not session.only_pages for session in _sessions)


def start(session: Session) -> None:
    if _sessions and _sessions[-1].thread != session.thread:
        raise RuntimeError("fitbatch() is already running on another thread")
    if _sessions:
        _sessions[-1].close()
    else:
        _hooks.enter_context(register_optimizer_step_pre_hook(_before_optimizer))
        _hooks.enter_context(register_optimizer_step_post_hook(_after_optimizer))
        _hooks.enter_context(register_module_parameter_registration_hook(_new_parameter))
    _sessions.append(session)
    session.before_recording = _patch_layers
    _patch(nn.Module, "__call__", _call)
    _patch(nn.Module, "to", _move)
    _patch(nn.Module, "cuda", _move)
    _patch(*internals.MODULE_CONVERSION, _convert)
    _patch(torch.autograd, "backward", _backward)
    _patch(*internals.autograd_entry(), _run_autograd)
    _patch(torch.inference_mode, "__exit__", _leave_inference_mode)
    _patch(torch, "compile", _compile)
    _patch(*internals.trace_check(), _check_trace)
    _patch(*internals.checkpoint_check(), _check_checkpoint)
    _patch(internals.FUNCTION_CONTEXT, "__init__", _make_context)
    _patch(torch, "ctc_loss", _ctc_loss)
    _patch_libraries()
    for name in layers.RNNS:
        _patch(internals.RNN_FUNCTIONS, name, _recurrent)
    session.open()


def stop(session: Session) -> None:
    """For a session that has been closed. Safe to repeat."""
    if session in _sessions:
        _sessions.remove(session)
        if _sessions:
            _sessions[-1].open()
    if not _sessions:
        _hooks.close()
        _forwards.unwrap_all()
        for patch in _patched.values():
            patch.take_back()
        _patched.clear()


def _abandon() -> None:
    """In a forked process, such as a DataLoader's worker, which must not touch the card."""
    sessions, _sessions[:] = list(_sessions), []
    for session in sessions:
        session.pager.abandon()
        stop(session)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon)


def _patch(owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
    if (owner, name) not in _patched:
        _patched[owner, name] = Patch(owner, name, _wrapper(wrap, getattr(owner, name)))
        _patched[owner, name].apply()


@functools.lru_cache(maxsize=64)
def _wrapper(wrap: Callable[[Any], Any], real: Any) -> Any:
    return functools.wraps(real)(_hidden(wrap(real), with_callees=False))


def _patch_layers() -> None:
    """Not before a step is recorded, since Dynamo knows these by identity."""
    _patch(F, "scaled_dot_product_attention", _attention)
    _patch(torch, "batch_norm", _batch_norm)
    for kind, positions in [*declared.BY_THE_USER.items(), *_sessions[-1].row_wise.items()]:
        _patch_row_wise(kind, positions)


def _patch_libraries() -> None:
    """Those that have been imported by now."""
    if entry := internals.compiler_entry():
        _patch(*entry, _choose_to_compile)
    if entry := internals.inductor_entry():
        _patch(*entry, _run_inductors_graph)
    if adapter := adapters.loaded("transformers"):
        _patch(adapter.GENERATOR, "generate", _generate)


@_hidden
def _listening() -> Session | None:
    """Not within a backward: a checkpoint calls modules there, and may start another."""
    session = _sessions[-1] if _sessions else None
    if session is None or session.thread != get_ident():
        return None
    return None if internals.in_backward() or internals.is_symbolic() else session


# Steps


def _call(real: Any) -> Any:
    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if _is_compiling() or not _sessions or _sessions[-1].is_in_a_call:
            return real(module, *args, **kwargs)
        if (session := _listening()) is None or not _is_a_model(session, module):
            return real(module, *args, **kwargs)
        try:
            with _before_call(session, module, args, kwargs):
                result = real(module, *args, **kwargs)
        finally:
            session.is_in_a_call = False
        _after_call(session, module, result)
        return result

    return call


@_hidden
def _is_a_model(session: Session, module: nn.Module) -> bool:
    """And not a loss or a transform."""
    return module in session.models or next(module.parameters(), None) is not None


@_hidden
def _before_call(session: Session, module: nn.Module, args: Any, kwargs: Any) -> Any:
    if module not in session.models:
        _patch_libraries()
    around = session.before_call(module, args, kwargs)
    session.is_in_a_call = True
    return around


_after_call = _hidden(Session.after_call)
_before_backward = _hidden(Session.before_backward)
_after_backward = _hidden(Session.after_backward)
_before_graph_of_gradients = _hidden(Session.before_graph_of_gradients)


def _backward(real: Any) -> Any:
    def backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_compiling() or (session := _listening()) is None:
            return real(tensors, *args, **kwargs)
        _before_backward(session, tensors)
        real(tensors, *args, **kwargs)
        return _after_backward(session)

    return backward


def _run_autograd(real: Any) -> Any:
    def run(roots: Any, seeds: Any, retain: bool, create_graph: bool, *rest: Any, **kw: Any) -> Any:
        if create_graph and not _is_compiling() and (session := _listening()):
            _before_graph_of_gradients(session)
        return real(roots, seeds, retain, create_graph, *rest, **kw)

    return run


@_hidden
def _before_optimizer(optimizer: Optimizer, *_: object) -> None:
    if not _is_compiling() and (session := _listening()):
        session.before_optimizer(optimizer)


@_hidden
def _after_optimizer(optimizer: Optimizer, *_: object) -> None:
    if not _is_compiling() and (session := _listening()):
        session.after_optimizer(optimizer)


def _generate(real: Any) -> Any:
    def generate(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        tokens = None
        if not _is_compiling() and (session := _listening()) and isinstance(model, nn.Module):
            tokens = generation.in_chunks(session, real, model, args, kwargs)
        return real(model, *args, **kwargs) if tokens is None else tokens

    return generate


# Weights


@_hidden
def _new_parameter(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
    if not _is_compiling() and (session := _listening()):
        session.before_loading()
        session.pager.note_weights(module, parameter)


def _convert(real: Any) -> Any:
    """What `to`, `half` and their like call, for each submodule in its turn."""

    def convert(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if _is_compiling() or (session := _listening()) is None:
            return real(module, *args, **kwargs)
        session.before_loading()
        result = real(module, *args, **kwargs)
        session.pager.note_weights(module)
        return result

    return convert


def _move(real: Any) -> Any:
    def move(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(real, module, *args, **kwargs)
        if _is_compiling() or (session := _listening()) is None or session.keeps_out:
            return call()
        if real.__name__ == "cuda":
            card, dtype = kwargs.get("device", args[0] if args else None), None
            card = torch.device("cuda" if card is None else card)
        else:
            card, dtype = internals.target_of_to(*args, **kwargs)
        is_to_a_card = card is not None and card.type == "cuda"
        return (
            moving.to_the_card(session.pager, module, dtype, card, call) if is_to_a_card else call()
        )

    return move


# Layers


def _recording() -> Session | None:
    """On any thread, since a checkpoint calls layers again in the backward.

    It has to find the same layers there, so none is replaced in a step that began for real.
    """
    session = _sessions[-1] if not _is_compiling() and _sessions else None
    step = session.step if session and session.is_recording else None
    return session if step and not step.began_for_real else None


def _attention(real: Any) -> Any:
    def attention(*args: Any, **kwargs: Any) -> Any:
        if _is_compiling() or not _sessions:
            return real(*args, **kwargs)
        session = _sessions[-1]
        if session.is_recording and session.step and args:
            session.step.has_samples(args[0].size(0))
        call = layers.Attention.with_dropout(*args, **kwargs)
        # To set the generator's offset gives cuDNN's RNNs a new seed for their own dropout.
        if call is None or (session.options.exact and session.has_rnns_with_dropout()):
            return real(*args, **kwargs)
        with session.pager.around_kernel(()):
            is_exact = call.has_the_plain_masks()
        is_allowed = is_exact or not session.options.exact
        if not (is_allowed and session.draws.is_by_sample(if_new=session.is_recording)):
            return real(*args, **kwargs)
        if not is_exact:
            session.journal.differs("random draws")
        return call.run()

    return attention


def _batch_norm(real: Any) -> Any:
    def batch_norm(*args: Any, **kwargs: Any) -> Any:
        if not ((session := _recording()) and session.step) or session.options.exact or kwargs:
            return real(*args, **kwargs)
        batch, size = session.step.batch, session.options.micro_batch
        result = layers.batch_norm_in_groups(batch, size, *args) if batch and size else None
        if result is None:
            return real(*args)
        session.journal.differs("BatchNorm")
        return result

    return batch_norm


def _ctc_loss(real: Any) -> Any:
    def ctc_loss(*args: Any, **kwargs: Any) -> Any:
        if _is_compiling() or not _sessions or _sessions[-1].is_off:
            return real(*args, **kwargs)
        result = layers.ctc_loss(*args, **kwargs) if _recording() else None
        return real(*layers.with_lengths_in_lists(args), **kwargs) if result is None else result

    return ctc_loss


def _patch_row_wise(kind: Any, positions: tuple[int, ...]) -> None:
    """A Function's `apply`, or a module's `forward`. A subclass may do anything, and is left."""
    name = "forward" if issubclass(kind, nn.Module) else "apply"
    if (kind, name) in _patched:
        return
    inherited = inspect.getattr_static(kind, name)

    def real(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        receiver = (owner,) if name == "forward" else (None, owner)
        return inherited.__get__(*receiver)(*args, **kwargs)

    def call(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        session, result = _recording(), None
        if session and kind is (stand_ins.class_of(owner) if name == "forward" else owner):
            result = session.declared.call(real, owner, positions, args, kwargs)
        return real(owner, *args, **kwargs) if result is None else result

    _patched[kind, name] = Patch(kind, name, call if name == "forward" else classmethod(call))
    _patched[kind, name].apply()


def _recurrent(real: Any) -> Any:
    def by_sample(session: Session, *args: Any) -> Any:
        call = layers.Recurrent(real.__name__, *args)
        if session.step:
            session.step.has_samples(call.samples)
        result = None if call.dropout and session.options.exact else call.run()
        if result and call.dropout:
            session.journal.differs("random draws")
        return result

    def recurrent(*args: Any) -> Any:
        if (session := _recording()) and (result := by_sample(session, *args)):
            return result
        try:
            return real(*args)
        except torch.OutOfMemoryError:  # at which the rest of the step may have come to be recorded
            session = _sessions[-1] if _sessions else None
            if session and session.is_recording and (result := by_sample(session, *args)):
                return result
            raise

    return recurrent


def _check_checkpoint(real: Any) -> Any:
    """What a kernel saves in private may have another shape once it is recorded."""

    def check(*args: Any) -> None:
        step = _sessions[-1].step if _sessions else None
        if not (step and step.is_recorded and step.began_for_real):
            real(*args)

    return check


# What the mode does not see, or must keep out of


def _make_context(real: Any) -> Any:
    def make(ctx: Any) -> None:
        real(ctx)
        if _sessions and not _sessions[-1].is_off:
            _forwards.meet(ctx)

    return _hidden(make)


@_hidden
def _around_function(kind: type, args: Any) -> Any:
    return _sessions[-1].pager.around_function(kind, args) if _sessions else nullcontext()


_forwards = functions.Forwards(_around_function)


def _leave_inference_mode(real: Any) -> Any:
    def leave(*args: Any) -> None:
        real(*args)
        if not _is_compiling():
            internals.refresh_dispatch_keys()

    return leave


def _check_trace(real: Any) -> Any:
    """`torch.jit.trace` compares two traces, which have to be made alike."""

    def check(*args: Any, **kwargs: Any) -> Any:
        with session.aside() if (session := _listening()) else nullcontext():
            return real(*args, **kwargs)

    return check


def _compile(real: Any) -> Any:
    def compile(*args: Any, **kwargs: Any) -> Any:
        result = real(*args, **kwargs)
        if not _is_compiling() and _sessions:
            internals.import_inductors_entry()
            _patch_libraries()
        return result

    return compile


def _choose_to_compile(real: Any) -> Any:
    """Each call of compiled code asks this for Dynamo's callback."""

    def choose(callback: Any) -> Any:
        callback = real(callback)
        if callback is None or not _sessions:
            return callback
        if (session := _listening()) and not session.is_in_a_call:
            session.before_call(None)
        may_compile = _sessions[-1].may_compile or internals.is_compiling_a_branch()
        return callback if may_compile else internals.run_eagerly()

    return _hidden(choose)


def _run_inductors_graph(real: Any) -> Any:
    def run(graph: Any, inputs: Any) -> Any:
        if not _sessions or _sessions[-1].is_off:
            return real(graph, inputs)
        return compiled.run_graph(_sessions[-1].pager, real, graph, inputs)

    return run

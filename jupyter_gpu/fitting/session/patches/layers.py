"""Turns calls that cannot be split operator by operator into one operator of ours.

Those save other tensors for the backward, so a checkpoint's check of them is patched here too.
"""

from __future__ import annotations

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from jupyter_gpu.fitting import layers
from jupyter_gpu.fitting.session import declared
from jupyter_gpu.fitting.session.patches.running import (
    is_compiling,
    patch,
    patched,
    sessions,
)
from jupyter_gpu.fitting.session.session import Session
from jupyter_gpu.fitting.utils import internals, stand_ins
from jupyter_gpu.patching import Patch


def apply() -> None:
    patch(torch, "ctc_loss", _ctc_loss)
    patch(*internals.checkpoint_check(), _check_checkpoint)
    for name in layers.RNNS:
        patch(internals.RNN_FUNCTIONS, name, _recurrent)


def apply_for_recording() -> None:
    """Not before a step is recorded, since Dynamo knows these by identity."""
    patch(F, "scaled_dot_product_attention", _attention)
    patch(torch, "batch_norm", _batch_norm)
    for kind, positions in [*declared.BY_THE_USER.items(), *sessions[-1].row_wise.items()]:
        _patch_row_wise(kind, positions)


def _recording() -> Session | None:
    """On any thread, since a checkpoint calls layers again in the backward.

    It has to find the same layers there, so none is replaced in a step that began for real.
    """
    session = sessions[-1] if not is_compiling() and sessions else None
    step = session.step if session and session.is_recording else None
    return session if step and not step.began_for_real else None


def _attention(real: Any) -> Any:
    def attention(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not sessions:
            return real(*args, **kwargs)
        session = sessions[-1]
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
        if is_compiling() or not sessions or sessions[-1].is_off:
            return real(*args, **kwargs)
        result = layers.ctc_loss(*args, **kwargs) if _recording() else None
        return real(*layers.with_lengths_in_lists(args), **kwargs) if result is None else result

    return ctc_loss


def _patch_row_wise(kind: Any, positions: tuple[int, ...]) -> None:
    """A Function's `apply`, or a module's `forward`. A subclass may do anything, and is left."""
    name = "forward" if issubclass(kind, nn.Module) else "apply"
    if (kind, name) in patched:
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

    patched[kind, name] = Patch(kind, name, call if name == "forward" else classmethod(call))
    patched[kind, name].apply()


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
            session = sessions[-1] if sessions else None
            if session and session.is_recording and (result := by_sample(session, *args)):
                return result
            raise

    return recurrent


def _check_checkpoint(real: Any) -> Any:
    """What a kernel saves in private may have another shape once it is recorded."""

    def check(*args: Any) -> None:
        step = sessions[-1].step if sessions else None
        if not (step and step.is_recorded and step.began_for_real):
            real(*args)

    return check

"""The patches through which a session sees model calls, backwards and optimizer steps.

They tell the session where a step is, and change nothing of how often any Python runs. Each wrapper
is made once, and finds the session when it is called. So code that was compiled with it in one cell
is still valid in the next, and one that a library has kept does nothing after the cell.

    running.py     the sessions, and how a patch is put on
    steps.py       model calls, backwards and optimizer steps
    weights.py     models that are made, cast or moved
    layers.py      attention, RNNs, CTC, BatchNorm and declared code
    unseen.py      custom Functions, inference mode and tracing
    libraries.py   the compiler and transformers
"""

from __future__ import annotations

import os
from contextlib import ExitStack

from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from jupyter_gpu.fitting.session.patches import layers, libraries, steps, unseen, weights
from jupyter_gpu.fitting.session.patches.running import patched, sessions
from jupyter_gpu.fitting.session.session import Session

_hooks = ExitStack()


def is_running() -> bool:
    return any(not session.only_pages for session in sessions)


def start(session: Session) -> None:
    if sessions and sessions[-1].thread != session.thread:
        raise RuntimeError("fitbatch() is already running on another thread")
    if sessions:
        sessions[-1].close()
    else:
        _hooks.enter_context(register_optimizer_step_pre_hook(steps.before_optimizer))
        _hooks.enter_context(register_optimizer_step_post_hook(steps.after_optimizer))
        _hooks.enter_context(register_module_parameter_registration_hook(weights.new_parameter))
    sessions.append(session)
    session.before_recording = layers.apply_for_recording
    steps.apply()
    weights.apply()
    layers.apply()
    unseen.apply()
    libraries.apply()
    session.open()


def stop(session: Session) -> None:
    """For a session that has been closed. Safe to repeat."""
    if session in sessions:
        sessions.remove(session)
        if sessions:
            sessions[-1].open()
    if not sessions:
        _hooks.close()
        unseen.forwards.unwrap_all()
        for patch in patched.values():
            patch.take_back()
        patched.clear()


def _abandon() -> None:
    """In a forked process, such as a DataLoader's worker, which must not touch the card."""
    inherited = list(sessions)
    sessions.clear()
    for session in inherited:
        session.pager.abandon()
        stop(session)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon)

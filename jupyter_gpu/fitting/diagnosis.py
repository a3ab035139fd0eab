"""Finds the cause of an OOM that the cell did not survive, and the next thing to try.

The operator that failed is seldom to blame. So whatever takes memory at any batch size is named
first: idle variables, something that grows each step, the weights, another process. Advice about
the batch comes only where the batch is what did not fit.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from types import FrameType
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn
from torch.optim import Optimizer

from jupyter_gpu.fitting import adapters, planning, weights
from jupyter_gpu.fitting.recording import ModelCall
from jupyter_gpu.fitting.session import Session
from jupyter_gpu.fitting.utils import pytree
from jupyter_gpu.fitting.utils.errors import HALF_A_STEP, Figures, has_tag, operator_in, reason_of
from jupyter_gpu.fitting.utils.logs import log_fault
from jupyter_gpu.fitting.utils.report import Where
from jupyter_gpu.oom import classify
from jupyter_gpu.units import format_bytes

_KEPT_GRAPHS = 3
_WORTH_NAMING = 0.1  # of the device's memory
_MOST_NAMED = 4
_CODE = "function", "method"  # what these hold, the cell is likely to be running on


class Holder(Protocol):
    """A variable's memory on one device, as `%gpu vars` lists it."""

    @property
    def name(self) -> str: ...
    @property
    def kind(self) -> str: ...
    @property
    def device(self) -> str: ...
    @property
    def size(self) -> int: ...
    @property
    def shared_with(self) -> tuple[str, ...]: ...


# The user's variables, largest first, without what they hold through the given objects.
Variables = Callable[[Sequence[object]], Sequence[Holder]]


def explain(
    error: BaseException, session: Session, variables: Variables | None
) -> tuple[Where, str]:
    """Where it struck, and the sentences that follow "cannot go on"."""
    frames = _frames(error)
    stepping = _in_an_update(frames)
    figures = Figures.of(error)
    where: Where = "optimizer" if stepping else "cell"
    text = _explanation(error, session, variables, stepping)
    if stepping:
        text += f" {HALF_A_STEP}"
    if figures.requested and figures.free is not None:
        asked, free = format_bytes(figures.requested), format_bytes(figures.free)
        under = f" under a limit of {format_bytes(figures.limit)}" if figures.limit else ""
        text += f" (It asked for {asked}, with {free} free{under}.)"
    return where, text


def _in_an_update(frames: list[FrameType]) -> bool:
    """Within `optimizer.step()`, but not in a closure's forward or backward.

    Except for L-BFGS, which calls its closure again after it has moved the weights.
    """
    optimizer = _running(frames, "step", Optimizer)
    if optimizer is None or isinstance(optimizer, torch.optim.LBFGS):
        return optimizer is not None
    ours = Session.call.__code__, Session.backward.__code__
    return not any(frame.f_code in ours for frame in frames)


def _explanation(
    error: BaseException, session: Session, variables: Variables | None, stepping: bool
) -> str:
    action = classify(error)
    if action == "host":
        return (
            "the machine's own memory (RAM) ran out, which micro-batches do not help with. "
            "Load less data at a time."
        )
    if action == "loader":
        return (
            "memory ran out in the DataLoader, before the model got the batch. "
            "Lower its batch_size, num_workers or prefetch_factor, or set pin_memory=False."
        )
    if action == "never":
        return reason_of(error) or str(error)
    if _in_a_compiled_function(_frames(error)) and not reason_of(error):
        return (
            "memory ran out inside a function under torch.compile, which cannot be run again. "
            "Compile the model instead, as in `model = torch.compile(model)`."
        )
    return causes(error, session, variables, _direct_cause(error, session, stepping))


def _direct_cause(error: BaseException, session: Session, stepping: bool) -> str:
    if session.sharded:
        return (
            f"{session.sharded} communicates inside the forward and the backward, so a step "
            "cannot be run again. Lower the batch size and accumulate gradients instead."
        )
    if reason := reason_of(error):
        could_split = session.has_batchnorm() and not session.planner.micro_batch
        if could_split and reason.endswith("Lower the batch size."):
            return f"{reason} {planning.SPLIT_BATCHNORM}"
        return reason
    if (operator_in(error) or "").startswith("_to_copy") and not has_tag(error, "host"):
        return (
            "there was no room while moving data to the device. Keep the data set on the host "
            "and move one batch at a time, or use a smaller batch."
        )
    obstacle = planning.obstacle(error) or "there was no room"
    if stepping:
        return f"{obstacle}. Freeze layers, or use an optimizer with less state."
    if not session.models:
        return (
            f"{obstacle}, and no PyTorch model (nn.Module) was called, so there is nothing to "
            "split. Use --batch-size N, with `micro_batch_size` and `accumulation_steps`."
        )
    return f"{obstacle}. Lower the batch size."


def causes(error: BaseException, session: Session, variables: Variables | None, direct: str) -> str:
    """What takes memory at any micro-batch size, and the direct cause unless that is all."""
    figures, frames = Figures.of(error), _frames(error)
    moving = _running(frames, "_apply", nn.Module)
    models = session.live_models() + [moving] * (moving is not None)
    growing = _kept_logits(frames, has_tag(error, "host")) or _kept_graphs(session)
    idle = None if growing else _idle_variables(variables, models, figures)
    others = _others(figures)
    is_explained = bool(growing or (idle and idle.is_most))
    if moving is not None:
        direct = weights.too_large_to_move(moving, figures, is_alone=not is_explained)
    elif is_explained:
        direct = ""
    else:
        batch = None if session.sharded else session.batch_bytes()
        direct = weights.as_a_cause(models, error, batch) or direct
    return " Also, ".join(filter(None, [growing, others, idle and idle.text, direct]))


def growth_now(session: Session) -> str | None:
    """What takes more memory with each step of the running cell, which paging only puts off."""
    frames = [frame for frame, _ in traceback.walk_stack(None)]
    return _kept_logits(frames, host_is_full=False) or _kept_graphs(session)


def finder_now(session: Session) -> str | None:
    """A library that is waiting for the OOM. That may have struck on the backward's thread."""
    return adapters.finder_above(sys._current_frames().get(session.thread))


def _frames(error: BaseException) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)]


def _in_a_compiled_function(frames: list[FrameType]) -> bool:
    """Unlike a compiled model, which is entered by a model call."""
    for frame in frames:
        if frame.f_code is Session.call.__code__ or frame.f_code is Session.backward.__code__:
            return False
        if frame.f_code.co_name == "compile_wrapper":
            return True
    return False


def _running(frames: list[FrameType], method: str, kind: type) -> Any:
    """The outermost object of that kind whose method the error passed through."""
    selves = (f.f_locals.get("self") for f in frames if f.f_code.co_name == method)
    return next((found for found in selves if isinstance(found, kind)), None)


def _kept_logits(frames: Iterable[FrameType], host_is_full: bool) -> str | None:
    for frame in frames:
        if frame.f_code.co_name == "evaluation_loop" and frame.f_locals.get("step", 0) > 1:
            kept = getattr(frame.f_locals.get("all_preds"), "tensors", None)
            if size := sum(tensor.nbytes for tensor in pytree.tensors_in(kept)):
                other = "" if host_is_full else ", or set eval_accumulation_steps=1"
                return (
                    f"Trainer keeps the logits of all evaluation batches, {format_bytes(size)} so "
                    f"far. Give it a preprocess_logits_for_metrics that takes their argmax{other}."
                )
    return None


def _kept_graphs(session: Session) -> str | None:
    calls = [entry for entry in session.tape.alive() if isinstance(entry, ModelCall)]
    evaluating = [call for call in calls if call.in_eval and not call.released]
    if len(evaluating) >= _KEPT_GRAPHS:
        return (
            f"evaluation runs without no_grad, and keeps the graphs of {len(evaluating)} "
            "forwards. Put it under `with torch.no_grad():`."
        )
    if len({call.step for call in calls}) >= _KEPT_GRAPHS:
        return (
            f"memory grows each step because a graph is kept: those of {len(calls)} forwards are "
            "still alive. Write `total += loss.item()`, not `total += loss`, and detach what you "
            "store."
        )
    return None


class _Idle(NamedTuple):
    text: str
    is_most: bool  # of the device's memory


def _idle_variables(
    variables: Variables | None, models: list[nn.Module], figures: Figures
) -> _Idle | None:
    """Those that hold memory apart from the models that the cell has called."""
    if variables is None or not figures.capacity:
        return None
    tensors = [tensor for m in models for tensor in (*m.parameters(), *m.buffers())]
    try:
        holders = variables([*models, *tensors, *weights.optimizers_of(tensors)])
    except Exception as fault:  # the user's objects may do anything
        log_fault("The variables could not be listed", fault)
        return None
    on_cards = torch.cuda.is_initialized()
    holders = [h for h in holders if (h.device != "cpu") == on_cards and h.kind not in _CODE]
    large = [each for each in holders if each.size > _WORTH_NAMING * figures.capacity][:_MOST_NAMED]
    names = [holder.name for holder in large]
    names += [h.name for h in holders if h not in large and set(h.shared_with).intersection(names)]
    if not (names := list(filter(str.isidentifier, names))):
        return None
    held = " and ".join(f"`{holder.name}` holds {format_bytes(holder.size)}" for holder in large)
    text = (
        f"{held} of the device's {format_bytes(figures.capacity)}. If the cell can do without "
        f"that, run `del {', '.join(names)}`. Otherwise keep it on the CPU until it is needed."
    )
    return _Idle(text, 2 * sum(holder.size for holder in large) > figures.capacity)


def _others(figures: Figures) -> str | None:
    if figures.total is None or figures.free_on_card is None or figures.ours is None:
        return None
    others = figures.total - figures.free_on_card - figures.ours
    if others < max(0.15 * figures.total, 2**30):  # less may be this process's own CUDA context
        return None
    return (
        f"another process holds {format_bytes(others)} of the GPU's {format_bytes(figures.total)}. "
        "`%gpu ps` shows which."
    )

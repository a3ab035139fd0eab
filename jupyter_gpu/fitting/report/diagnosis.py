"""Finds the cause of an OOM that the cell did not survive, and the next thing to try.

The operator that failed is seldom to blame. So whatever takes memory at any batch size is named
first: idle variables, something that grows each step, the weights, another process. Advice about
the batch comes only where the batch is what did not fit.
"""

from __future__ import annotations

import sys
import traceback
import weakref
from collections.abc import Callable, Iterable, Sequence
from types import FrameType
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn
from torch.optim import Optimizer

from jupyter_gpu.fitting import adapters
from jupyter_gpu.fitting.options import Options
from jupyter_gpu.fitting.report import weights
from jupyter_gpu.fitting.report.journal import Journal
from jupyter_gpu.fitting.steps import Graphs, Step, models
from jupyter_gpu.fitting.utils import host, pytree
from jupyter_gpu.fitting.utils.errors import HALF_A_STEP, Figures, has_tag, operator_in, reason_of
from jupyter_gpu.fitting.utils.logs import log_fault
from jupyter_gpu.oom import classify
from jupyter_gpu.units import format_bytes

_KEPT_GRAPHS = 3
_WORTH_NAMING = 0.1  # of the device's memory
_MOST_NAMED = 4
_CODE = "function", "method"  # what these hold, the cell is likely to be running on
_ONE_GPU = (
    "DataParallel, which Trainer uses where it sees several GPUs, needs all weights and their "
    "gradients on each at once, and they do not fit. Restart, and choose one GPU first with "
    "`%gpu use 0` or CUDA_VISIBLE_DEVICES. The weights can then be streamed."
)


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


class Session(Protocol):
    """As much of the session as a diagnosis reads."""

    thread: int
    journal: Journal
    options: Options
    graphs: Graphs
    models: weakref.WeakSet[nn.Module]
    step: Step | None
    sharded: str | None
    stays_on: bool

    @property
    def is_off(self) -> bool: ...
    @property
    def keeps_out(self) -> bool: ...


# The user's variables, largest first, without what they hold through the given objects.
Variables = Callable[[Sequence[object]], Sequence[Holder]]


class Diagnosis:
    """Is made while the error has its frames, and explains it once the failed step is gone."""

    def __init__(self, error: BaseException, session: Session) -> None:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        self._error = error
        self._figures = Figures.of(error)
        self._session = session
        self._step = session.step
        self._moving = _running(frames, "_apply", nn.Module)
        self._is_replicating = _running(frames, "replicate", nn.DataParallel) is not None
        self._growing = _kept_logits(frames, has_tag(error, "host")) or _kept_graphs(session)
        self._is_compiled = any(frame.f_code.co_name == "compile_wrapper" for frame in frames)
        # A closure's forward and backward come before any update, except in L-BFGS.
        optimizer = _running(frames, "step", Optimizer)
        is_in_a_closure = session.step is not None and not isinstance(optimizer, torch.optim.LBFGS)
        self.is_in_an_update = optimizer is not None and not is_in_a_closure
        # Whether the pager never got to see it, and would in a run that stays on.
        is_unseen = session.is_off or (self._is_compiled and not operator_in(error))
        self.was_a_surprise = is_unseen and not (session.keeps_out or session.stays_on)

    def explain(self, variables: Variables | None) -> str:
        """The sentences that follow "cannot go on"."""
        text, figures = self._explanation(variables), self._figures
        reason = reason_of(self._error) or ""
        if has_tag(self._error, "half") and reason not in text:  # whatever else is the cause
            text += f" Also, {reason}"
        if self.is_in_an_update:
            text += f" {HALF_A_STEP}"
        if figures.requested and figures.free is not None:
            asked, free = format_bytes(figures.requested), format_bytes(figures.free)
            under = f" under a limit of {format_bytes(figures.limit)}" if figures.limit else ""
            text += f" (It asked for {asked}, with {free} free{under}.)"
        return text

    def _explanation(self, variables: Variables | None) -> str:
        action = classify(self._error)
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
        if action == "never" or (has_tag(self._error, "foreseen") and reason_of(self._error)):
            return reason_of(self._error) or str(self._error)
        if self._is_replicating:
            return _ONE_GPU
        if self.was_a_surprise:
            surprise = (
                "memory ran out where it was not expected, in code that ran unwatched at full "
                "speed. Run the cell again, and all of it is watched."
            )
            return " Also, ".join(filter(None, [surprise, _others(self._figures)]))
        return self.causes(variables, self._direct_cause())

    def _direct_cause(self) -> str:
        error, session = self._error, self._session
        if session.sharded:
            return (
                f"{session.sharded} moves the weights itself, so a step cannot be paged or put "
                "off. Lower the batch size and accumulate gradients instead."
            )
        if reason := reason_of(error):
            return reason
        if (operator_in(error) or "").startswith("_to_copy") and not has_tag(error, "host"):
            return (
                "there was no room while moving data to the device. Keep the data set on the host "
                "and move one batch at a time, or use a smaller batch."
            )
        obstacle = weights.obstacle(error) or "there was no room"
        if self.is_in_an_update:
            return f"{obstacle}. Freeze layers, or use an optimizer with less state."
        if not session.models:
            use = "Free some RAM, keep fewer copies, or use" if has_tag(error, "host") else "Use"
            return (
                f"{obstacle}, and no PyTorch model (nn.Module) was called, so there is nothing to "
                f"split. {use} --batch-size N, with `micro_batch_size` and `accumulation_steps`."
            )
        if self._step is None:
            return f"{obstacle}. Lower the batch size."
        cure = self._cure(self._step.batch)
        return f"a step of {self._step.model} fits in no way: {obstacle}. {cure}"

    def _cure(self, batch: int | None) -> str:
        session = self._session
        if batch != 1 and models.use_batch_statistics(session.models):
            if session.options.micro_batch and not session.options.exact:
                return "Pass a smaller --micro-batch, or use smaller inputs."
            return (
                "Lower the batch size. Or pass --micro-batch N, without --exact, to let BatchNorm "
                "see micro-batches, which changes the result."
            )
        all_weights = [weight for model in session.models for weight in model.parameters()]
        is_wide = host.are_mostly_wide(all_weights) and not (self._step and self._step.autocast)
        cure = f"smaller inputs{', mixed precision' * is_wide} or a smaller model."
        return f"Use {cure}" if batch == 1 else f"Lower the batch size, or use {cure}"

    def causes(self, variables: Variables | None, direct: str) -> str:
        """What takes memory at any micro-batch size, and the direct cause unless that is all."""
        figures, session, moving = self._figures, self._session, self._moving
        called = list(session.models) + [moving] * (moving is not None)
        idle = None if self._growing else _idle_variables(variables, called, figures)
        is_explained = bool(self._growing or (idle and idle.is_most))
        if moving is not None:
            direct = weights.too_large_to_move(moving, figures, is_alone=not is_explained)
        elif is_explained:
            direct = ""
        else:
            batch = session.journal.memory.activations if called and not session.sharded else None
            of_weights = weights.as_a_cause(called, self._error, batch)
            if of_weights and any(map(_is_replicated, called)):
                of_weights = _ONE_GPU
            direct = of_weights or direct
        parts = self._growing, _others(figures), idle and idle.text, direct
        return " Also, ".join(filter(None, parts))


def growth_now(session: Session) -> str | None:
    """What takes more memory with each step of the running cell, which paging only puts off."""
    frames = [frame for frame, _ in traceback.walk_stack(None)]
    return _kept_logits(frames, host_is_full=False) or _kept_graphs(session)


def finder_now(session: Session) -> str | None:
    """A library that is waiting for the OOM. That may have struck on the backward's thread."""
    return adapters.finder_above(sys._current_frames().get(session.thread))


def _is_replicated(model: nn.Module) -> bool:
    return isinstance(model, nn.DataParallel) and len(model.device_ids) > 1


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
    calls = list(session.graphs.alive)
    evaluating = [call for call in calls if not call.is_training]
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
    variables: Variables | None, called: list[nn.Module], figures: Figures
) -> _Idle | None:
    """Those that hold memory apart from the models that the cell has called."""
    if variables is None or not figures.capacity:
        return None
    tensors = [tensor for m in called for tensor in (*m.parameters(), *m.buffers())]
    try:
        holders = variables([*called, *tensors, *weights.optimizers_of(tensors)])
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

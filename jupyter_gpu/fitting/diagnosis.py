"""Finds the cause of an OOM that the cell did not survive, and the next thing to try."""

from __future__ import annotations

import gc
import linecache
import os
import re
import traceback
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from jupyter_gpu.fitting.recording import ModelCall
from jupyter_gpu.fitting.session import Session
from jupyter_gpu.fitting.utils import host, pytree
from jupyter_gpu.fitting.utils.errors import Figures, reason_of
from jupyter_gpu.fitting.utils.journal import Where
from jupyter_gpu.oom import classify
from jupyter_gpu.units import format_bytes

_MOVING = re.compile(r"\.(to|cuda|xpu|pin_memory)\(")
_KEPT_GRAPHS = 3


def explain(error: BaseException, session: Session) -> tuple[Where, str]:
    """Where it struck, and the sentences that follow "cannot go on"."""
    frames = list(traceback.walk_tb(error.__traceback__))
    ours = os.path.dirname(__file__)
    files = [frame.f_code.co_filename for frame, _ in frames]
    stepping = any(
        frame.f_code.co_name == "step"
        and isinstance(frame.f_locals.get("self"), torch.optim.Optimizer)
        for frame, _ in frames
    ) and not reason_of(error)
    lines = [linecache.getline(f.f_code.co_filename, n) for f, n in frames]
    last = next(
        (line for line, file in zip(lines[::-1], files[::-1], strict=True) if ours not in file), ""
    )
    action, figures = classify(error), Figures.of(error)
    asked = f" for {format_bytes(figures.requested)}" if figures.requested else ""
    where: Where = "optimizer" if stepping else "cell"
    if action == "host":
        return where, (
            "the machine's own memory (RAM) ran out, which micro-batches do not help with. "
            "Load less data at a time."
        )
    if action == "loader":
        return where, (
            "memory ran out in the DataLoader, before the model got the batch. "
            "Lower its batch_size, num_workers or prefetch_factor, or set pin_memory=False."
        )
    if action == "never":
        return where, reason_of(error) or str(error)
    causes = [reason_of(error)]
    if session.sharded:
        causes = [
            f"{session.sharded} communicates inside the forward and the backward, so a step "
            "cannot be run again. Lower the batch size and accumulate gradients instead."
        ]
    elif stepping:
        causes = [
            f"there was no room{asked} in optimizer.step(), which may have applied a part of the "
            "update and cannot be repeated. Pass fused=True or foreach=False to the optimizer, or "
            "use one with less state, and reload the weights."
        ]
    elif _MOVING.search(last) and not causes[0]:
        causes = [
            f"there was no room{asked} while moving data to the device. Keep the data set on the "
            "host and move one batch at a time, or use a smaller batch or model."
        ]
    elif not session.models:
        causes = [
            "no PyTorch model (nn.Module) was called, so there is nothing to split. Use "
            "--batch-size N, and `micro_batch_size` and `accumulation_steps` in the cell."
        ]
    found = [cause for cause in (deeper_causes(error, session), *causes) if cause] or [
        f"there was no room{asked} outside the model, where nothing can be split. "
        "Lower the batch size, or use --batch-size N."
    ]
    if (reason_of(error) or figures.limit) and figures.requested and figures.free is not None:
        under = f" under a limit of {format_bytes(figures.limit)}" if figures.limit else ""
        found[-1] += f" (It asked{asked}, with {format_bytes(figures.free)} free{under}.)"
    return where, " Also, ".join(found)


def deeper_causes(error: BaseException, session: Session) -> str:
    """What takes memory whatever the size of a micro-batch."""
    figures = Figures.of(error)
    found = [_kept_graphs(session), _weights(session, figures), _others(figures)]
    return " Also, ".join(cause for cause in found if cause)


def _kept_graphs(session: Session) -> str | None:
    calls = [entry for entry in session.tape.alive() if isinstance(entry, ModelCall)]
    evaluating = [call for call in calls if call.in_eval and not call.released]
    if len(evaluating) >= _KEPT_GRAPHS or (evaluating and not session.journal.steps):
        return (
            f"evaluation runs without no_grad, and keeps the graphs of {len(evaluating)} "
            "forwards. Put it under `with torch.no_grad():`."
        )
    if len({call.step for call in calls}) >= _KEPT_GRAPHS or len(calls) > 8 * _KEPT_GRAPHS:
        return (
            f"memory grows each step because a graph is kept: those of {len(calls)} forwards are "
            "still alive. Write `total += loss.item()`, not `total += loss`, and detach what you "
            "store."
        )
    return None


def _bytes(tensors: Iterable[Tensor], device: torch.device) -> int:
    distinct = {id(tensor): tensor for tensor in tensors}.values()
    return sum(t.nbytes for t in distinct if host.is_dense(t) and t.device == device)


def _weights(session: Session, figures: Figures) -> str | None:
    models: list[nn.Module] = [
        model for ref in session.models.values() if (model := ref()) is not None
    ]
    weights = [weight for model in models for weight in model.parameters()]
    if not weights or not figures.capacity:
        return None
    device, trained = weights[0].device, [weight for weight in weights if weight.requires_grad]
    state, ids = 0, set(map(id, trained))
    for optimizer in gc.get_objects():
        if issubclass(type(optimizer), torch.optim.Optimizer) and "state" in vars(optimizer):
            own = [p for g in optimizer.param_groups for p in g["params"] if id(p) in ids]
            held = _bytes(pytree.tensors_in([optimizer.state.get(p) for p in own]), device)
            expected = 2 * _bytes(own, device) if "Adam" in type(optimizer).__name__ else 0
            state = max(state, held, expected)
    sizes = (
        _bytes(weights, device),
        _bytes(trained, device) * bool(state or session.tape.alive()),
        state,
    )
    if sum(sizes) < 0.85 * figures.capacity:
        return None
    named = (format_bytes(size) for size in (*sizes, figures.capacity))
    return (
        "weights and optimizer state alone do not fit: weights take {}, gradients {} and the "
        "optimizer's state {}, of {}. Freeze layers, use LoRA or bfloat16 weights, or an optimizer "
        "with less state."
    ).format(*named)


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

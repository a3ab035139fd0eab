"""A note under the traceback of a plain cell that ran out of GPU memory."""

from __future__ import annotations

import gc
import logging
import traceback
from collections import Counter
from functools import partial
from typing import Any

from jupyter_gpu.advice.choosing import idle_cards
from jupyter_gpu.magics.extension import Extension
from jupyter_gpu.magics.wrapping import inside_a_cell
from jupyter_gpu.monitor import torch_counters
from jupyter_gpu.oom import classify
from jupyter_gpu.units import format_bytes
from jupyter_gpu.views.answer import Answer, Note
from jupyter_gpu.views.notes import show

_log = logging.getLogger(__name__)
_MOST_NAMED = 3
_WORTH_NAMING = 0.02  # of what the tensors take
_CONTEXT = 1 << 30  # up to this much of what torch does not count may be this process's own
_FOR_A_STEP = (
    "Put `%%fitbatch` on the cell's first line and run it again, to go on through the error. "
    "Or run `%gpu free` to get memory back. "
)
_FOR_WEIGHTS = (
    "Put `%%fitbatch` on the cell's first line and run it again, to stream the weights that find "
    "no room. It is quicker to load a smaller or quantized model, or to run `%gpu free`. "
)


def install(extension: Extension) -> None:
    extension.on("post_run_cell", partial(_after_cell, extension))


def _after_cell(extension: Extension, result: Any) -> None:
    error = result and result.error_in_exec
    if not (isinstance(error, RuntimeError) and extension.settings.oom_hint):
        return
    try:
        if torch_counters.started() and not inside_a_cell() and _is_unexplained_oom(error):
            text = _FOR_WEIGHTS if _was_placing_weights(error) else _FOR_A_STEP
            show(
                extension.shell,
                Answer(Note("jupyter_gpu", text + _who_holds(extension) + _idle(extension))),
            )
    except Exception:
        _log.debug("The hint failed", exc_info=True)


def _is_unexplained_oom(error: BaseException) -> bool:
    """On the GPU, and not one that `%%fitbatch` has given its own reason for."""
    from jupyter_gpu.fitting.utils import errors

    on_gpu = classify(error) in ("retry", "probe") and "CPUAllocator" not in str(error)
    return on_gpu and not errors.has_tag(error, "counted")


def _was_placing_weights(error: BaseException) -> bool:
    """Whether a model was being built, loaded or moved, and none was running."""
    from torch import nn

    methods = set()
    for frame, _ in traceback.walk_tb(error.__traceback__):
        name = frame.f_code.co_name
        if name == "from_pretrained" or isinstance(frame.f_locals.get("self"), nn.Module):
            methods.add(name)
    return "forward" not in methods and bool(methods & {"__init__", "_apply", "from_pretrained"})


def _idle(extension: Extension) -> str:
    sample = extension.sampler.sample(timeout=2)  # so a driver that hangs is not asked again
    cards = torch_counters.read_all()
    found = idle_cards() if sample and not sample.is_silent and len(sample.gpus) > 1 else None
    names = [f"cuda:{i}" for i in found or () if not (i in cards and cards[i].tensors)]
    if not names:
        return ""
    return f" Nobody uses {' or '.join(names)}, where `%%fitbatch` would keep what does not fit."


def _who_holds(extension: Extension) -> str:
    from jupyter_gpu.advice.freeing import holders
    from jupyter_gpu.advice.leftovers import TRACEBACK

    gc.collect()  # an earlier failure's frames
    cards = torch_counters.read_all()
    index = max(cards, key=lambda index: cards[index].tensors)
    device, total = f"cuda:{index}", cards[index].tensors
    found = holders(extension.shell, complete=True)
    sizes = Counter({h.name: h.size for h in found if h.device == device})
    words = {name: f"`{name}`" if name.isidentifier() else name.strip("()") for name in sizes}
    words[TRACEBACK] = "the failed step"
    parts = [
        f"{format_bytes(size)} in {words[name]}"
        for name, size in sizes.most_common(_MOST_NAMED)
        if size > _WORTH_NAMING * total
    ]
    text = f"Tensors hold {format_bytes(total)} on {device}"
    text += f" ({', '.join(parts)})" if parts else ""
    sample = extension.sampler.sample(timeout=2)
    used = (
        [gpu.usable.memory_used for gpu in sample.gpus if gpu.cuda_index == index] if sample else []
    )
    if used and (others := (used[0] or 0) - total - cards[index].cache) > _CONTEXT:
        text += f", and other programs about {format_bytes(others)} (see %gpu ps)"
    return text + "."

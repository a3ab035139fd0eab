"""Runs `generate()` on a few prompts at a time, once all of them have not fitted.

It reads a token at each step, so its operators cannot be put off. Instead it is called again, which
is safe only because all the code that then runs is the library's:

    size = all prompts, or what fitted in the last call
    for each chunk of that size:  generate; on an OOM, halve the size and start that chunk again
    pad the chunks' tokens to the longest, as the whole batch would have been

The pager keeps out of it, since it would copy the cache for every token. It has the last word only
where one prompt does not fit, or where the adapter does not know the prompts to be treated apart.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from jupyter_gpu.fitting import adapters
from jupyter_gpu.fitting.report import notices
from jupyter_gpu.fitting.session.session import Session
from jupyter_gpu.fitting.steps import models
from jupyter_gpu.fitting.utils import errors, rng
from jupyter_gpu.fitting.utils.rng import RngState
from jupyter_gpu.oom import clear_frames

_FIRST_LOOK = 8  # calls until a larger size is tried again, and then twice as many each time
_LIBRARIES = "torch", "transformers", "peft", "accelerate", "bitsandbytes"


@dataclass
class _Size:
    """For one model in one cell."""

    session: weakref.ref[Session]
    tokens: float = math.inf  # the most to try at a time
    calls: int = 0

    def for_a_call(self, count: int, each: int) -> int:
        self.calls += self.tokens < math.inf
        if self.calls >= _FIRST_LOOK and self.calls.bit_count() == 1:
            self.tokens *= 2
        return max(1, int(min(self.tokens / each, count)))


_sizes: weakref.WeakKeyDictionary[nn.Module, _Size] = weakref.WeakKeyDictionary()


def in_chunks(
    session: Session, generate: Callable[..., Any], model: nn.Module, args: Any, kwargs: Any
) -> Any:
    """The tokens, or None if the call is to be made as any other code is."""
    adapter: Any = adapters.loaded("transformers")
    prompts = adapter.Prompts(model, args, kwargs)
    if session.keeps_out or session.only_pages or session.is_in_a_call or not prompts.are_apart():
        return None
    draws = prompts.draws or models.drops_out(model)
    if (draws and session.options.exact) or not _can_be_called_again(model):
        return None
    session.meet(model)
    if model not in _sizes or _sizes[model].session() is not session:
        _sizes[model] = _Size(weakref.ref(session))

    known, count, name = _sizes[model], prompts.count, type(model).__name__
    size = min(known.for_a_call(count, prompts.tokens), session.options.micro_batch or count)
    first = RngState(rng.generators({x.device for x in model.parameters() if x.is_cuda}))
    start, parts, largest = 0, list[Tensor](), 0
    while start < count:
        left = count - start
        stop = start + math.ceil(left / math.ceil(left / max(size, 1)))  # as even as can be
        rng_state = RngState(first.sources)
        try:
            with session.aside() if size else nullcontext():
                parts.append(generate(model, **prompts.taken(start, stop)))
        except RuntimeError as error:
            if not (size and errors.is_oom(error)):
                raise
            session.journal.oom(error, "forward", name)
            clear_frames(error)
            if not session.leftovers.free():
                size = (stop - start + 1) // 2 if stop - start > 1 else 0
                known.tokens = size * prompts.tokens
            rng_state.restore()
            continue
        except (ValueError, IndexError):  # as where a prompt has two of the images
            if stop - start == count:
                raise
            first.restore()
            return None
        start, largest = stop, max(largest, stop - start)
    session.tell_of_streaming(f"token of {name}", training=False, is_one_step=False)
    session.journal.flush()
    if len(parts) == 1:
        return parts[0]
    if (tokens := prompts.joined(parts)) is None:
        first.restore()
        return None
    _tell(session, name, count, len(parts), largest, draws)
    return tokens


def _can_be_called_again(model: nn.Module) -> bool:
    is_odd = models.sharded_by(model) or models.use_batch_statistics([model])
    return not is_odd and models.has_only_code_of(model, _LIBRARIES)


def _tell(session: Session, name: str, count: int, chunks: int, size: int, draws: bool) -> None:
    journal = session.journal
    journal.ran(name, False, "split", count, chunks, size)
    how = f"run as {notices.micro_batches(count, chunks, size)}"
    if size == session.options.micro_batch:
        text = f"{count} prompts {how}, as asked."
    else:
        text = f"{count} prompts do not fit in {notices.memory()}, so they {how}."
    journal.tell((name, "generate"), text, chunks, "You get the same tokens.")
    if draws:
        journal.differs("random draws")
    journal.flush()

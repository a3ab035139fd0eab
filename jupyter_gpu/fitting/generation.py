"""Runs `generate()` on a few prompts at a time, once all of them have not fitted.

A model call with a key-value cache cannot be run again, but the whole of `generate` can:

    size = all prompts, or what fitted in the last call
    for each chunk of that size:  generate; on an OOM, halve the size and start that chunk again
    pad the chunks' tokens to the longest, as the whole batch would have been

The pager keeps out of it, since it would copy the cache for every token. It has the last word only
where one prompt does not fit, or where the adapter does not know the prompts to be treated apart.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from jupyter_gpu.fitting import planning
from jupyter_gpu.fitting.batching import even_chunks
from jupyter_gpu.fitting.capture import anatomy_of
from jupyter_gpu.fitting.microbatch import Context
from jupyter_gpu.fitting.planning import memory_of, micro_batches
from jupyter_gpu.fitting.utils import cards, errors, graph, internals, rng
from jupyter_gpu.fitting.utils.rng import RngState

_FIRST_LOOK = 8  # calls until a larger size is tried again, and then twice as many each time


@dataclass
class _Size:
    """For one model."""

    tokens: float = math.inf  # the most to try at a time
    calls: int = 0

    def for_a_call(self, count: int, each: int) -> int:
        self.calls += self.tokens < math.inf
        if self.calls >= _FIRST_LOOK and self.calls.bit_count() == 1:
            self.tokens *= 2
        return max(1, int(min(self.tokens / each, count)))


class Generation:
    """`unwatched` turns off the session's patches and the pager for a while."""

    def __init__(
        self, context: Context, unwatched: Callable[[], AbstractContextManager[Any]]
    ) -> None:
        self._planner, self._journal, self._unwatched = context.planner, context.journal, unwatched

    def run(self, model: nn.Module, prompts: Any, generate: Callable[..., Any]) -> Tensor | None:
        """None if the call is to be made as any other code is."""
        anatomy, planner = anatomy_of(model), self._planner
        is_odd = anatomy.has_users_code or anatomy.runs_once() or anatomy.has_own_hooks()
        draws = prompts.draws or rng.drops_out(model)
        if (
            is_odd
            or anatomy.sharded
            or not prompts.are_apart()
            or any(map(internals.uses_batch_statistics, model.modules()))
            or (planner.exact and draws)
        ):
            return None
        known: _Size = anatomy.sites.setdefault(self, _Size())
        count, name = prompts.count, type(model).__name__
        size = min(known.for_a_call(count, prompts.tokens), planner.micro_batch or count)
        devices = {weight.device for weight in anatomy.weights() if not weight.is_cpu}
        first = RngState(rng.generators(devices))
        start, parts, largest = 0, [], 0
        while start < count:
            stop = start + even_chunks(count - start, max(size, 1))[0].size
            rng_state = RngState(first.sources)
            try:
                with self._unwatched() if size else nullcontext():
                    parts.append(generate(**prompts.taken(start, stop)))
            except RuntimeError as error:
                if not (size and errors.is_oom(error)):
                    raise
                self._journal.oom(error, "forward", name)
                planning.release(error, None, graph.Freed())
                if not planner.leftovers_were_in_the_way(error):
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
        if len(parts) == 1:
            return parts[0]  # type: ignore[no-any-return]
        if (tokens := prompts.joined(parts)) is None:
            first.restore()
            return None
        self._tell(name, count, len(parts), largest, draws)
        return tokens  # type: ignore[no-any-return]

    def _tell(self, name: str, count: int, chunks: int, size: int, draws: bool) -> None:
        journal = self._journal
        journal.ran(name, False, "split", count, chunks, size)
        how = f"run as {micro_batches(count, chunks, size)}"
        if size == self._planner.micro_batch:
            text = f"{count} prompts {how}, as asked."
        else:
            text = f"{count} prompts do not fit in {memory_of([cards.current()])}, so they {how}."
        journal.tell((name, "generate"), text, chunks, "You get the same tokens.")
        if draws:
            journal.differs("random draws")
        journal.flush()

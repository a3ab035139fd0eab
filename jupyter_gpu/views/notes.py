"""The notices of `%%fitbatch`: calm notes in a notebook, and lines on stderr elsewhere."""

from __future__ import annotations

import re
import sys
import uuid
from typing import Any

from jupyter_gpu.views.answer import marked_up
from jupyter_gpu.views.keeping import Content, Keeper, request

# CUDA's allocator writes this below Python, which a notebook shows in red. A note says it better.
_ALLOCATOR_WARNING = re.compile(r"\[W\S* \S+ CUDACachingAllocator\.cpp:\d+\] .* with OOM on .*\n")
_STYLE = (
    "margin:.3em 0;padding:.4em .8em;max-width:60em;border-left:3px solid #3b82c4;"
    "background:rgba(59,130,196,.08)"
)


class Notes:
    """Each is an output of its own. In a cell that clears its output, they share one that stays."""

    def __init__(self, shell: Any, keeper: Keeper) -> None:
        self._shell, self._keeper = shell, keeper
        self._id = ""
        self._said: list[str] = []

    def expect(self) -> None:
        """Before the running cell may get any."""
        if not self._keeper.keeps(self._id):
            said: list[str] = []
            self._id, self._said = uuid.uuid4().hex, said
            self._keeper.keep(self._id, lambda: _content(said), shown=False)
            self._keeper.muted = _ALLOCATOR_WARNING

    def say(self, text: str) -> None:
        if not request(self._shell):
            print(f"%%fitbatch: {text}", file=sys.stderr, flush=True)
            return
        self.expect()
        publish = self._shell.display_pub.publish
        if self._keeper.is_shown(self._id):
            self._said.append(text)
            publish(*_content(self._said), transient={"display_id": self._id}, update=True)
        else:
            publish(*_content([text]))
            self._said.append(text)


def _content(texts: list[str]) -> Content:
    boxes = "".join(
        f'<div style="{_STYLE}"><b>%%fitbatch:</b> {marked_up(text)}</div>' for text in texts
    )
    data = {
        "text/plain": "\n".join(f"%%fitbatch: {text}" for text in texts),
        "text/html": f'<div class="tex2jax_ignore mathjax_ignore">{boxes}</div>',
    }
    return Content(data, {})

"""The notices of `%%fitbatch`: calm notes in a notebook, and lines on stderr elsewhere."""

from __future__ import annotations

import re
import sys
import uuid
from collections.abc import Callable
from typing import Any

from jupyter_gpu.views.answer import Answer, Note
from jupyter_gpu.views.keeping import Content, Keeper, request

# CUDA's allocator writes this below Python, which a notebook shows in red. A note says it better.
_ALLOCATOR_WARNING = re.compile(r"\[W\S* \S+ CUDACachingAllocator\.cpp:\d+\] .* with OOM on .*\n")


class Notes:
    """Each is an output of its own. In a cell that clears its output, they share one that stays."""

    def __init__(self, shell: Any, keeper: Keeper) -> None:
        self._shell, self._keeper = shell, keeper
        self.listeners: list[Callable[[str], object]] = []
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
        for listener in self.listeners:
            listener(text)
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


def show(shell: Any, answer: Answer) -> None:
    """Displays it in a notebook. Elsewhere it goes to stderr, and so stays out of a pipe."""
    if request(shell):
        shell.display_pub.publish(answer.bundle())
    else:
        print(answer, file=sys.stderr, flush=True)


def _content(texts: list[str]) -> Content:
    return Content(Answer(*(Note("%%fitbatch", text) for text in texts)).bundle(), {})

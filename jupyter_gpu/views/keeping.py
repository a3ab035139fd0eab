"""Keeps our displays on show in a cell that clears its output.

`clear_output(wait=True)` erases the cell's output when the next output arrives. To show a display
again right after that call would make it the next output: the user's plot would vanish early, and
for good if the loop ends there. So the display goes out just before the user's own next output.

All of a kernel's messages pass through `Session.send`, those of Colab's `output.clear()` too, and
that is where the keeper listens. It ignores what an Output widget captures.
"""

from __future__ import annotations

import logging
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from jupyter_gpu.patching import Patch

_log = logging.getLogger(__name__)

_OUTPUTS = "stream", "display_data", "execute_result", "error"


class Content(NamedTuple):
    data: dict[str, Any]
    metadata: dict[str, Any]


def request(shell: Any) -> dict[str, Any]:
    """The header of the message that asked for the running cell. Empty without a kernel."""
    parent = getattr(shell.display_pub, "parent_header", None) or {}
    return dict(parent.get("header", parent))


class Keeper:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._lock = threading.RLock()  # streams are sent from a thread of their own
        self._patch: Patch | None = None
        self._request: dict[str, Any] = {}
        self._kept: dict[str, Callable[[], Content]] = {}
        self._absent: set[str] = set()
        self._capturing: set[str] = set()
        self._is_due = False  # a clear waits for the next output
        self.has_cleared = False
        self.muted: re.Pattern[str] | None = None  # what to leave out of the cell's stderr

    def keep(self, display_id: str, content: Callable[[], Content], *, shown: bool = True) -> None:
        """Until the cell ends. One that is not `shown` appears once the cell clears its output."""
        if not (header := request(self._shell)):
            return
        if header["msg_id"] != self._request.get("msg_id"):
            self.release()
            self._listen(header)
        with self._lock:
            self._kept[display_id] = content
            if not shown:
                self._absent.add(display_id)

    def keeps(self, display_id: str) -> bool:
        """Whether it is kept for the running cell."""
        is_ours = request(self._shell).get("msg_id") == self._request.get("msg_id")
        return is_ours and display_id in self._kept

    def is_shown(self, display_id: str) -> bool:
        return self.keeps(display_id) and display_id not in self._absent

    def cell_ended(self) -> None:
        if self._patch and request(self._shell).get("msg_id") == self._request["msg_id"]:
            sys.stdout.flush()
            sys.stderr.flush()
            self.release()

    def release(self) -> None:
        with self._lock:
            if self._patch:
                self._patch.take_back()
            self._patch, self._request, self._kept = None, {}, {}
            self._absent, self._capturing = set(), set()
            self._is_due = self.has_cleared = False
            self.muted = None

    def _listen(self, header: dict[str, Any]) -> None:
        publisher, process = self._shell.display_pub, os.getpid()
        real = publisher.session.send

        def show(display_ids: set[str]) -> None:
            for display_id in filter(display_ids.__contains__, self._kept):
                with _harmlessly():
                    content = self._kept[display_id]()._asdict()
                    content["transient"] = {"display_id": display_id}
                    real(publisher.pub_socket, "display_data", content, header, publisher.topic)
            self._absent.clear()

        def send(
            stream: Any,
            message: Any,
            content: Any = None,
            parent: Any = None,
            *args: Any,
            **kwargs: Any,
        ) -> Any:
            def pass_on() -> Any:
                return real(stream, message, content, parent, *args, **kwargs)

            if os.getpid() != process:
                return pass_on()
            with self._lock:
                clears_now = False
                with _harmlessly():
                    if self._request is header:
                        parts = _parts(message, content, parent)
                        if self._mutes(*parts[:2]):
                            return None
                        clears_now = self._before(*parts, show)
                sent = pass_on()
                if clears_now:
                    show(set(self._kept))
                return sent

        self._request, self._patch = header, Patch(publisher.session, "send", send)
        self._patch.apply()

    def _mutes(self, kind: str, content: Any) -> bool:
        """Returns whether nothing is left of the message."""
        if not (self.muted and kind == "stream" and content["name"] == "stderr"):
            return False
        content["text"] = self.muted.sub("", content["text"])
        return not content["text"]

    def _before(
        self, kind: str, content: Any, parent_id: str | None, show: Callable[[set[str]], None]
    ) -> bool:
        """Returns whether the message clears the cell at once."""
        if kind == "comm_msg" and "msg_id" in (state := content["data"].get("state", ())):
            (self._capturing.add if state["msg_id"] else self._capturing.discard)(
                content["comm_id"]
            )
        if parent_id != self._request["msg_id"] or self._capturing:
            return False
        if kind == "clear_output" and not content.get("output_tags"):
            self.has_cleared = True
            if content["wait"] and not self._is_due:
                show(self._absent)  # the last chance to add one without erasing anything
            self._is_due = content["wait"]
            return not content["wait"]
        if kind in _OUTPUTS and self._is_due:
            self._is_due = False
            show(set(self._kept))
        return False


@contextmanager
def _harmlessly() -> Iterator[None]:
    try:
        yield
    except Exception:
        _log.debug("A display could not be kept", exc_info=True)


def _parts(message: Any, content: Any, parent: Any) -> tuple[str, Any, str | None]:
    """`send` takes a whole message, or its type and its parts."""
    if not isinstance(message, str):
        message, content, parent = (
            message[key] for key in ("msg_type", "content", "parent_header")
        )
    parent = parent or {}
    return message, content, parent.get("header", parent).get("msg_id")

"""Keeps widgets and outdated pictures of our views out of saved notebooks.

A widget cannot be opened without its kernel. A page that was reloaded gets no more updates for the
outputs that it had, so a view goes on in another cell and leaves an old picture behind.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from jupyter_gpu.bulletin import OUTPUT_KEY, WIDGET_TYPE
from jupyter_gpu.monitor import clock
from jupyter_gpu.views.answer import Answer, page_link
from jupyter_gpu.views.words import moment

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Shown:
    """One output of one of our views."""

    output: dict[str, Any]
    view: str
    moves: int  # how often the view had moved to another cell by then
    is_original: bool  # it is in the cell that the kernel sent it to, and not in a pasted one


def before_save(page: str, model: dict[str, Any], **_: object) -> None:
    """Never raises, since Jupyter would answer that by not saving the notebook."""
    try:
        if model.get("type") == "notebook":
            _clean(page, list(_views(model.get("content"))))
    except Exception:
        _log.warning("A notebook's GPU views are saved as they are", exc_info=True)


def _clean(page: str, views: list[_Shown]) -> None:
    for shown in views:
        has_moved = any(other.view == shown.view and other.moves > shown.moves for other in views)
        if has_moved and shown.is_original:
            _replace(shown.output, Answer("This view ended when the page was reloaded."))
        elif WIDGET_TYPE in shown.output["data"]:
            text = (
                f"This view was saved while a cell was running, on {moment(clock.now())}. "
                "`%gpu runs` lists how recent cells ended."
            )
            _replace(shown.output, Answer(text, page_link(page)))


def _views(notebook: object) -> Iterator[_Shown]:
    """The notebook has not been validated yet, so any part of it may have any shape."""
    for cell in _objects(notebook, "cells"):
        for output in _objects(cell, "outputs"):
            match output:
                case {"data": dict(), "metadata": dict(metadata)}:
                    mark = metadata.get(OUTPUT_KEY)
                case _:
                    continue
            match mark:
                case {"view": str(view), "moves": int(moves), "cell": home}:
                    is_original = home is not None and home == cell.get("id")
                    yield _Shown(output, view, moves, is_original)


def _objects(parent: object, key: str) -> list[dict[str, Any]]:
    items = parent.get(key) if isinstance(parent, dict) else None
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def _replace(output: dict[str, Any], answer: Answer) -> None:
    output["data"] = answer.bundle()
    del output["metadata"][OUTPUT_KEY]

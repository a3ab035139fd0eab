"""Keeps widgets and outdated pictures of our views out of saved notebooks.

A widget cannot be opened without its kernel. A page that was reloaded gets no more updates for the
outputs that it had, so a view goes on in another cell and leaves an old picture behind.
"""

from __future__ import annotations

from typing import Any

from jupyter_gpu.bulletin import OUTPUT_KEY, WIDGET_TYPE
from jupyter_gpu.views.answer import Answer, page_link


def before_save(page: str, model: dict[str, Any], **_: object) -> None:
    if model.get("type") != "notebook":
        return
    views = [
        (output, output["metadata"][OUTPUT_KEY])
        for cell in (model.get("content") or {}).get("cells", ())
        for output in cell.get("outputs", ())
        if OUTPUT_KEY in output.get("metadata", ())
    ]
    for output, view in views:
        if any(v["view"] == view["view"] and v["seconds"] > view["seconds"] for _, v in views):
            _replace(output, Answer("This view went on in another cell, after a reload."))
        elif WIDGET_TYPE in output["data"]:
            text = "This view was saved while a cell was running. `%gpu cells` has its figures."
            _replace(output, Answer(text, page_link(page)))


def _replace(output: dict[str, Any], answer: Answer) -> None:
    output["data"] = {"text/plain": repr(answer), "text/html": answer._repr_html_()}
    del output["metadata"][OUTPUT_KEY]

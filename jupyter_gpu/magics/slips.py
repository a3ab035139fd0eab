"""Help for a cell magic that was typed with one `%`."""

from __future__ import annotations

from jupyter_gpu.magics.extension import Extension
from jupyter_gpu.views.answer import Answer, Note
from jupyter_gpu.views.notes import show


def note_single_percent(extension: Extension, name: str, does: str, wanted: str) -> None:
    """Says so if the bare line magic heads a cell of code. That is legal, so the cell goes on."""
    lines = (line.partition("#")[0].strip() for line in extension.cell_text.splitlines())
    first, *rest = [line for line in lines if line] or [""]
    if first == f"%{name}" and any(not line.startswith(("%", "!")) for line in rest):
        text = (
            f"With one %, `%{name}` only {does}, and the code below runs as usual. "
            f"To {wanted}, write `%%{name}`."
        )
        show(extension.shell, Answer(Note("jupyter_gpu", text)))

"""What the Jupyter server knows and a kernel does not.

The server extension keeps it in a file, and names that file in its kernels' environment.
"""

from __future__ import annotations

import functools
import json
import os
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

VARIABLE = "JUPYTER_GPU_BULLETIN"
OUTPUT_KEY = "jupyter_gpu"  # in a view's metadata, by which the server knows it in a notebook
WIDGET_TYPE = "application/vnd.jupyter.widget-view+json"  # a live chart's, among its data


@dataclass(frozen=True)
class Bulletin:
    page: str  # the path of the live page
    connections: dict[str, int]  # for each kernel, by the name of its connection file
    notebooks: dict[str, str]  # their paths, by kernel PID

    def write(self, path: Path) -> None:
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps(asdict(self)))
        draft.replace(path)

    @property
    def is_watched(self) -> bool:
        """Whether a browser is connected to this kernel."""
        return self.connections[_this_kernel()] > 0


def read() -> Bulletin | None:
    """None unless this process is a kernel of a server that has the extension."""
    try:
        found = json.loads(Path(os.environ[VARIABLE]).read_text())
        bulletin = Bulletin(found["page"], found["connections"], found["notebooks"])
        return bulletin if _this_kernel() in bulletin.connections else None
    except (KeyError, OSError, ValueError, RuntimeError):
        return None


def page() -> str | None:
    return bulletin.page if (bulletin := read()) else None


@functools.cache
def _this_kernel() -> str:
    return Path(sys.modules["ipykernel"].get_connection_file()).name

"""What the Jupyter server knows and a kernel does not.

The server extension keeps it in a file, and names that file in its kernels' environment.
"""

from __future__ import annotations

import functools
import json
import os
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path

VARIABLE = "JUPYTER_GPU_BULLETIN"
OUTPUT_KEY = "jupyter_gpu"  # in a view's metadata, by which the server knows it in a notebook
WIDGET_TYPE = "application/vnd.jupyter.widget-view+json"  # a live chart's, among its data


@dataclass(frozen=True)
class Bulletin:
    page: str  # the path of the live page
    connections: dict[str, int]  # for each kernel, by the name of its connection file
    notebooks: dict[str, str]  # their paths, by kernel PID
    root: str = ""  # the folder that those paths start from
    departures: dict[str, int] = field(default_factory=dict)  # how often a browser has left each

    def write(self, path: Path) -> None:
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps(asdict(self)))
        draft.replace(path)

    @property
    def is_watched(self) -> bool:
        """Whether a browser is connected to this kernel."""
        return self.connections[_this_kernel()] > 0

    @property
    def times_left(self) -> int:
        """How often a browser has left this kernel, as one does to reload its page."""
        return self.departures.get(_this_kernel(), 0)


def read() -> Bulletin | None:
    """None unless this process is a kernel of a server that has the extension."""
    try:
        found = json.loads(Path(os.environ[VARIABLE]).read_text())
        # The server may have another release of this package, with other fields.
        known = found.keys() & Bulletin.__dataclass_fields__.keys()
        bulletin = Bulletin(**{name: found[name] for name in known})
        return bulletin if _this_kernel() in bulletin.connections else None
    except (KeyError, OSError, TypeError, ValueError):
        return None


def page() -> str | None:
    return bulletin.page if (bulletin := read()) else None


def notebook() -> str | None:
    """The full path of this kernel's notebook. Only the bulletin's follows a rename."""
    bulletin = read()
    if bulletin and (path := bulletin.notebooks.get(str(os.getpid()))):
        return os.path.normpath(os.path.join(bulletin.root, path))
    started_as = os.environ.get("JPY_SESSION_NAME")
    return os.path.normpath(started_as) if started_as else None


@functools.cache
def connection_file() -> str | None:
    """It names a kernel, and stays the same when the kernel is restarted."""
    try:
        return str(sys.modules["ipykernel"].get_connection_file())
    except (KeyError, OSError, RuntimeError):  # this is no kernel
        return None


def _this_kernel() -> str:
    return os.path.basename(connection_file() or "")

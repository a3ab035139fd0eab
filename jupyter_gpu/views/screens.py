"""The three ways to put a scene before the user, and the choice between them."""

from __future__ import annotations

import os
import sys
import uuid
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from typing import TYPE_CHECKING, Any, Protocol

from IPython.core.displaypub import CapturingDisplayPublisher
from IPython.core.interactiveshell import InteractiveShell

from jupyter_gpu.monitor.snapshot import on_colab, on_kaggle
from jupyter_gpu.views import picture
from jupyter_gpu.views.scene import Scene

if TYPE_CHECKING:
    from jupyter_gpu.views.chart import Chart


class Screen(Protocol):
    def open(self, scene: Scene) -> None:
        """On the cell's thread."""

    def update(self, scene: Scene) -> int:
        """On the sampler's thread. Returns the number of messages sent."""

    def rest(self, live: Scene, final: Scene, lines: Sequence[str]) -> None:
        """Shows what a saved notebook should hold. An `update` may still follow."""

    def close(self) -> None:
        """Gives up the widgets."""


def choose(shell: InteractiveShell, view: str, *, follows_cells: bool) -> Screen:
    if view == "auto":
        view = automatic(shell)
    if view == "text" or getattr(shell, "kernel", None) is None:
        return TextScreen(follows_cells)
    if view == "chart" and not isinstance(shell.display_pub, CapturingDisplayPublisher):
        return ChartScreen(shell, follows_cells)
    return PictureScreen(shell, follows_cells)


def automatic(shell: InteractiveShell) -> str:
    """A kernel is not told what its front end is. The picture works in any that shows HTML."""
    kernel = getattr(shell, "kernel", None)
    if kernel is None or _started_by_a_console():
        return "text"
    # jupyter_server sets the variable. nbclient may inherit it, but it takes no input.
    served = "JPY_SESSION_NAME" in os.environ and getattr(kernel, "_allow_stdin", True)
    return "chart" if served and not (on_colab() or on_kaggle() or _old_widgets()) else "picture"


def _old_widgets() -> bool:
    """JupyterLab 4 draws nothing of ipywidgets 7, not even the figures."""
    try:
        return metadata.version("ipywidgets").startswith("7.")
    except metadata.PackageNotFoundError:
        return True


def _started_by_a_console() -> bool:
    import psutil

    with suppress(psutil.Error, OSError):
        words = psutil.Process(os.getppid()).cmdline()[:3]
        names = {os.path.splitext(os.path.basename(word))[0].replace("-", "_") for word in words}
        return bool(names & {"jupyter_console", "jupyter_qtconsole", "qtconsole"})
    return False


def as_text(scene: Scene) -> str:
    status = " · ".join(filter(None, [scene.status, scene.alert]))
    rows = []
    for lane in scene.lanes:
        pairs = zip(lane.labels, lane.figures, strict=True)
        figures = [f"{label[0].lower()}{label[1:]} {figure}" for label, figure in pairs]
        rows.append(f"{lane.tag}: {' · '.join(filter(None, [*figures, lane.details]))}")
    return "\n".join(f"[{status}] {row}" for row in rows)


class TextScreen:
    """Lines on stderr, with no cursor movement, so that they read well in a log."""

    def __init__(self, follows_cells: bool) -> None:
        self._stream = sys.stderr
        self._follows_cells = follows_cells
        self._spoke = False

    def open(self, scene: Scene) -> None:
        if self._follows_cells:
            self._write(as_text(scene))

    def update(self, scene: Scene) -> int:
        self._write(as_text(scene))
        self._spoke = True
        return 2  # a line takes more of the user's room than an update in place

    def rest(self, live: Scene, final: Scene, lines: Sequence[str]) -> None:
        if self._spoke or not self._follows_cells:  # not after every short command
            self._write("\n".join(lines))
        self._spoke = False

    def close(self) -> None:
        pass

    def _write(self, text: str) -> None:
        # A terminal's prompt swaps the stream, so one that outlives a cell is looked up afresh.
        stream = sys.stderr if self._follows_cells else self._stream
        stream.write(f"{text}\n")
        stream.flush()


class PictureScreen:
    """An image that is replaced through its display id, which needs no widget front end."""

    def __init__(self, shell: InteractiveShell, follows_cells: bool) -> None:
        self._publisher: Any = shell.display_pub  # held, since %%capture swaps it
        self._captured = isinstance(self._publisher, CapturingDisplayPublisher)
        self._id = uuid.uuid4().hex
        self._cleared = False
        self._hooked = not follows_cells and hasattr(self._publisher, "register_hook")

    def open(self, scene: Scene) -> None:
        if not self._captured:
            self._publish(self._live(scene), update=False)
        if self._hooked:
            self._publisher.register_hook(self._notice_clearing)

    def update(self, scene: Scene) -> int:
        if not self._captured:
            self._publish(self._live(scene))
        return 1

    def rest(self, live: Scene, final: Scene, lines: Sequence[str]) -> None:
        if self._hooked:
            self._publisher.unregister_hook(self._notice_clearing)
        if self._cleared:  # what was cleared may have been an Output widget, and not our cell
            self._publish({"text/plain": ""})
            self._id, self._cleared = uuid.uuid4().hex, False
            self._publish(picture.bundle(final, lines, "\n".join(lines)), update=False)
        else:
            self._publish(picture.bundle(final, lines, "\n".join(lines)), update=not self._captured)

    def close(self) -> None:
        pass

    def _live(self, scene: Scene) -> dict[str, Any]:
        return picture.bundle(scene, (), as_text(scene))

    def _publish(self, bundle: dict[str, Any], *, update: bool = True) -> None:
        self._publisher.publish(bundle, transient={"display_id": self._id}, update=update)

    def _notice_clearing(self, message: dict[str, Any]) -> dict[str, Any]:
        """Training loops often call `clear_output`, which takes the view with it."""
        self._cleared |= message["header"]["msg_type"] == "clear_output"
        return message


class ChartScreen(PictureScreen):
    """Widgets while the cell runs, and the picture when it rests: a saved widget is an error."""

    _chart: Chart | None = None
    _showing = False

    def open(self, scene: Scene) -> None:
        try:
            if on_colab():
                from google.colab import output

                output.enable_custom_widget_manager()
            from jupyter_gpu.views.chart import Chart

            self._chart = Chart(scene)
        except Exception as error:
            print(f"%gpu: showing a picture, since the chart failed: {error!r}", file=sys.stderr)
        super().open(scene)

    def update(self, scene: Scene) -> int:
        if self._chart is None:
            return super().update(scene)
        return self._chart.update(scene) + (0 if self._showing else super().update(scene))

    def rest(self, live: Scene, final: Scene, lines: Sequence[str]) -> None:
        if self._chart and self._showing:
            # A page that was reloaded in mid-cell gets no picture, and keeps the widget.
            self._chart.update(live, lines)
        self._showing = False
        super().rest(live, final, lines)

    def close(self) -> None:
        if self._chart:
            self._chart.close()
            self._chart = None

    def _live(self, scene: Scene) -> dict[str, Any]:
        if self._chart is None:
            return super()._live(scene)
        self._showing = True
        hint = "This front end shows no widgets. For a live view, use --view picture."
        return picture.bundle(scene, [hint], f"{as_text(scene)}\n{hint}") | self._chart.bundle()

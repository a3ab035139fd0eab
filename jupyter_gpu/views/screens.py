"""The three ways to put a scene before the user, and the choice between them."""

from __future__ import annotations

import os
import sys
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import metadata
from typing import TYPE_CHECKING, Any, Protocol

from IPython.core.displaypub import CapturingDisplayPublisher
from IPython.core.interactiveshell import InteractiveShell

from jupyter_gpu import bulletin
from jupyter_gpu.monitor.snapshot import on_colab, on_kaggle
from jupyter_gpu.views import picture
from jupyter_gpu.views.answer import Alert, Answer, age, page_link
from jupyter_gpu.views.keeping import Content, Keeper, request
from jupyter_gpu.views.scene import Scene

if TYPE_CHECKING:
    from jupyter_gpu.views.chart import Chart


class Screen(Protocol):
    def open(self, scene: Scene) -> None:
        """On the cell's thread."""

    def update(self, scene: Scene, whole: bool = False) -> int:
        """On the sampler's thread. Returns the messages sent. `whole` sends unchanged parts."""

    def rest(self, final: Scene, lines: Sequence[str]) -> None:
        """Shows what a saved notebook should hold. An `update` may still follow."""

    def is_out_of_reach(self) -> bool:
        """Whether the running cell comes from another page, or has erased it by running again."""
        return False

    def move_here(self) -> None:
        """At rest: goes on in the running cell's output, and empties the one that it had."""

    def close(self) -> None:
        """Gives up the widgets."""


def choose(
    shell: InteractiveShell, view: str, *, follows_cells: bool, keeper: Keeper | None = None
) -> Screen:
    if view == "auto":
        view = automatic(shell)
    if view == "text" or getattr(shell, "kernel", None) is None:
        return TextScreen(follows_cells)
    if view == "chart" and not isinstance(shell.display_pub, CapturingDisplayPublisher):
        return ChartScreen(shell, keeper)
    return PictureScreen(shell, keeper)


def automatic(shell: InteractiveShell) -> str:
    """A kernel is not told what its front end is. The picture works in any that shows HTML."""
    kernel = getattr(shell, "kernel", None)
    if kernel is None or _started_by_a_console():
        return "text"
    # Only our server extension can keep a widget out of a notebook that is saved in mid-cell.
    served = bulletin.read() and getattr(kernel, "_allow_stdin", True)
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
    host = ["host RAM {} · host CPU {}".format(*scene.host.figures)] if scene.host else []
    status = " · ".join(filter(None, [scene.status, *host, *scene.alerts]))
    rows = []
    for lane in scene.lanes:
        pairs = zip(lane.labels, lane.figures, strict=True)
        figures = [f"{label[0].lower()}{label[1:]} {figure}" for label, figure in pairs]
        rows.append(f"{lane.tag}: {' · '.join(filter(None, [*figures, lane.details]))}")
    return "\n".join(f"[{status}] {row}" for row in rows)


class TextScreen(Screen):
    """Lines on stderr, with no cursor movement, so that they read well in a log."""

    def __init__(self, follows_cells: bool) -> None:
        self._stream = sys.stderr
        self._follows_cells = follows_cells
        self._spoke = False

    def open(self, scene: Scene) -> None:
        if self._follows_cells:
            self._write(as_text(scene))

    def update(self, scene: Scene, whole: bool = False) -> int:
        self._write(as_text(scene))
        self._spoke = True
        return 2  # a line takes more of the user's room than an update in place

    def rest(self, final: Scene, lines: Sequence[str]) -> None:
        if self._spoke or not self._follows_cells:  # not after every short command
            self._write("\n".join(lines))
        self._spoke = False

    def move_here(self) -> None:
        pass

    def close(self) -> None:
        pass

    def _write(self, text: str) -> None:
        # A terminal's prompt swaps the stream, so one that outlives a cell is looked up afresh.
        stream = sys.stderr if self._follows_cells else self._stream
        stream.write(f"{text}\n")
        stream.flush()


class PictureScreen(Screen):
    """An image that is replaced through its display id, which needs no widget front end."""

    def __init__(self, shell: InteractiveShell, keeper: Keeper | None) -> None:
        self._shell, self._keeper = shell, keeper
        self._publisher: Any = shell.display_pub  # held, since %%capture swaps it
        self._captured = isinstance(self._publisher, CapturingDisplayPublisher)
        self._name = self._id = uuid.uuid4().hex[:16]
        self._link = page_link(bulletin.page())
        self._home: dict[str, Any] = {}  # the request of the cell that shows it
        self._home_cell: str | None = None
        self._moves = 0
        self._scene: Scene
        self._lines: Sequence[str] = ()  # none while it is live
        self._drawn: tuple[Scene, Content] | None = None

    def open(self, scene: Scene) -> None:
        self._scene = scene
        if not self._captured:
            self._appear(self._live)

    def update(self, scene: Scene, whole: bool = False) -> int:
        self._scene, self._lines = scene, ()
        if not self._captured:
            self._publish(self._live())
        return 1

    def rest(self, final: Scene, lines: Sequence[str]) -> None:
        self._lines, self._scene = lines, final
        self._publish(self._picture(), update=not self._captured)

    def is_out_of_reach(self) -> bool:
        if self._home and self._home["session"] != request(self._shell).get("session"):
            return True
        cell = _cell_id(self._shell)
        return cell is not None and cell == self._home_cell

    def move_here(self) -> None:
        if self._home and self._home != request(self._shell):
            self._publish(Content({"text/plain": "", "text/html": "<div></div>"}, {}))
            self._id = uuid.uuid4().hex[:16]
            self._moves += 1
            self._appear(self._picture)

    def close(self) -> None:
        pass

    def _appear(self, content: Callable[[], Content]) -> None:
        self._home, self._home_cell = request(self._shell), _cell_id(self._shell)
        self._drawn = None  # its mark names the cell
        self._publish(content(), update=False)
        if self._keeper:
            self._keeper.keep(self._id, self._picture)

    def _live(self) -> Content:
        return self._picture()

    def _picture(self) -> Content:
        """On any thread."""
        scene, lines, drawn = self._scene, self._lines, self._drawn
        if drawn is None or drawn[0] is not scene:
            if lines:
                bundle = picture.bundle(scene, Answer(*lines), "\n".join(lines))
            else:
                stamp = age(scene.read_at)
                below = Answer(*map(Alert, scene.alerts), stamp, self._link)
                bundle = picture.bundle(scene, below, f"{as_text(scene)}\n{stamp.words}")
            mark = {"view": self._name, "moves": self._moves, "cell": self._home_cell}
            drawn = self._drawn = scene, Content(bundle, {bulletin.OUTPUT_KEY: mark})
        return drawn[1]

    def _footer(self, scene: Scene) -> Answer:
        return Answer(*map(Alert, scene.alerts), self._link)

    def _publish(self, content: Content, *, update: bool = True) -> None:
        self._publisher.publish(*content, transient={"display_id": self._id}, update=update)


def _cell_id(shell: Any) -> str | None:
    found: str | None = getattr(shell, "parent_header", {}).get("metadata", {}).get("cellId")
    return found


class ChartScreen(PictureScreen):
    """Widgets while the cell runs, and the picture when it rests: a saved widget is an error.

    A cell that clears its output gets the picture too, since a widget flickers when shown again.
    """

    _chart: Chart | None = None
    _showing = False

    def open(self, scene: Scene) -> None:
        try:
            if on_colab():
                from google.colab import output

                output.enable_custom_widget_manager()
            from jupyter_gpu.views.chart import Chart

            self._chart = Chart(scene, self._footer(scene))
        except Exception as error:
            print(f"%gpu: showing a picture, since the chart failed: {error!r}", file=sys.stderr)
        super().open(scene)

    def update(self, scene: Scene, whole: bool = False) -> int:
        if (chart := self._usable_chart()) is None:
            return super().update(scene)
        self._scene, self._lines = scene, ()
        sent = chart.update(scene, self._footer(scene), whole)
        return sent + (0 if self._showing else super().update(scene))

    def rest(self, final: Scene, lines: Sequence[str]) -> None:
        self._showing = False
        super().rest(final, lines)
        if self._chart:
            self._chart.rest()

    def close(self) -> None:
        if self._chart:
            self._chart.close()
            self._chart = None

    def _usable_chart(self) -> Chart | None:
        return None if self._keeper and self._keeper.has_cleared else self._chart

    def _live(self) -> Content:
        if (chart := self._usable_chart()) is None:
            return super()._live()
        self._showing = True
        scene = self._scene
        hint = (
            f"As read on {scene.read_at}. This front end shows no widgets: for a live view, use "
            "--view picture."
        )
        bundle = picture.bundle(scene, Answer(hint), f"{as_text(scene)}\n{hint}")
        return Content(bundle | chart.bundle(), self._picture().metadata)

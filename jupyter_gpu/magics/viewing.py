"""Opens live views, and closes their widgets when it is safe to."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING

from IPython.core.interactiveshell import InteractiveShell

from jupyter_gpu.magics.settings import JupyterGPU
from jupyter_gpu.monitor.readings import Sample
from jupyter_gpu.monitor.sampler import Sampler
from jupyter_gpu.views.keeping import Keeper

if TYPE_CHECKING:
    from jupyter_gpu.views.live import LiveView


class Views:
    def __init__(
        self, shell: InteractiveShell, sampler: Sampler, settings: JupyterGPU, keeper: Keeper
    ) -> None:
        self._keeper = keeper
        self._shell = shell
        self._sampler = sampler
        self._settings = settings
        self._finished: list[LiveView] = []
        self.last_finished: LiveView | None = None

    def open(self, first: Sample, options: Namespace, *, follows_cells: bool = False) -> LiveView:
        from jupyter_gpu.views import live, screens

        self.close_finished()
        kind = options.view or self._settings.view or "auto"
        screen = screens.choose(self._shell, kind, follows_cells=follows_cells, keeper=self._keeper)
        interval = options.interval or self._settings.interval
        view = live.LiveView(self._sampler, first, screen, interval)
        try:
            view.open()
        except KeyboardInterrupt:
            self.finish(view)
            raise
        return view

    def finish(self, view: LiveView, closing_lines: Sequence[str] = ()) -> None:
        """Its widgets stay until the next view opens: the page may still be drawing them."""
        self._finished.append(view)
        self.last_finished = view
        view.rest(closing_lines)

    def close_finished(self) -> None:
        while self._finished:
            self._finished.pop().close()

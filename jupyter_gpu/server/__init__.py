"""The Jupyter server extension: a live page, news for the kernels, and clean saved notebooks."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jupyter_server.serverapp import ServerApp


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": __name__}]


def _load_jupyter_server_extension(server: ServerApp) -> None:
    from jupyter_server.utils import url_path_join

    from jupyter_gpu.server import handlers, saving
    from jupyter_gpu.server.day import Day
    from jupyter_gpu.server.kernels import Kernels

    page = url_path_join(server.base_url, "jupyter-gpu")
    kernels = Kernels(server, page)
    day = Day(kernels, is_recorded=_is_recorded(server))
    routes = handlers.routes(page, kernels, day, server.root_dir)
    server.web_app.add_handlers(".*$", routes)  # type: ignore[no-untyped-call]
    contents: Any = server.contents_manager
    contents.register_pre_save_hook(partial(saving.before_save, page))
    if not server.gateway_config.gateway_enabled:  # its kernels are on other machines
        kernels.start()
        day.start()


def _is_recorded(server: ServerApp) -> bool:
    """The kernels' setting, read from the server's own configuration."""
    from traitlets import Bool
    from traitlets.config import Configurable

    class JupyterGPU(Configurable):
        record_runs = Bool(True).tag(config=True)

    return bool(JupyterGPU(parent=server).record_runs)

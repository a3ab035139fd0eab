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

    from jupyter_gpu.server import handlers, kernels, saving

    page = url_path_join(server.base_url, "jupyter-gpu")
    server.web_app.add_handlers(".*$", handlers.routes(page))  # type: ignore[no-untyped-call]
    contents: Any = server.contents_manager
    contents.register_pre_save_hook(partial(saving.before_save, page))
    if not server.gateway_config.gateway_enabled:  # its kernels are on other machines
        kernels.keep_informed(server, page)

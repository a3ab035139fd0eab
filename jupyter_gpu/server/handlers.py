"""The routes. Each needs a login, and the right to `read` the resource `jupyter_gpu`."""

from __future__ import annotations

import asyncio
import html
import json
import re
import secrets
from collections.abc import Callable
from functools import cached_property, partial
from importlib.resources import files
from string import Template
from typing import Any

from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import APIHandler, JupyterHandler
from tornado import web

from jupyter_gpu.server import kernels, reader

_RESOURCE = "jupyter_gpu"


def routes(path: str) -> list[tuple[Any, ...]]:
    root = re.escape(path)
    page, style, script = (
        files("jupyter_gpu.server").joinpath(f"page.{kind}").read_text("utf-8")
        for kind in ("html", "css", "js")
    )
    return [
        (f"{root}/?", PageHandler, {"page": Template(page), "style": style, "script": script}),
        (f"{root}/api/gpus", GpusHandler, {"shared": reader.SharedRead()}),
        (f"{root}/api/overview", OverviewHandler, {"shared": reader.SharedRead()}),
    ]


class PageHandler(JupyterHandler):
    """One self-contained document, which may run no script but its own."""

    auth_resource = _RESOURCE

    def initialize(self, page: Template, **parts: str) -> None:
        self._page, self._parts = page, parts

    @cached_property
    def _nonce(self) -> str:
        return secrets.token_urlsafe()

    @property
    def content_security_policy(self) -> str:
        own = f"'nonce-{self._nonce}'"
        rules = f"default-src 'none'; script-src {own}; style-src {own}; connect-src 'self'"
        return f"{rules}; img-src data:; {super().content_security_policy}"

    @web.authenticated
    @authorized
    def get(self) -> None:
        # JupyterHub wants the XSRF token on every API request, reads included.
        xsrf = html.escape(self.xsrf_token.decode())
        self.set_header("Cache-Control", "no-store")
        self.finish(self._page.substitute(self._parts, nonce=self._nonce, xsrf=xsrf))


class _ReadHandler(APIHandler):
    auth_resource = _RESOURCE
    _track_activity = False  # an open page must not keep an idle server from being culled

    def initialize(self, shared: reader.SharedRead[object]) -> None:
        self._shared = shared

    async def _answer(self, read: Callable[[], object]) -> None:
        try:
            value = await self._shared.get(read)
        except asyncio.TimeoutError:
            raise web.HTTPError(503, "The NVIDIA driver is not answering") from None
        self.set_header("Cache-Control", "no-store")
        await self.finish(json.dumps(value))


class GpusHandler(_ReadHandler):
    @web.authenticated
    @authorized
    async def get(self) -> None:
        await self._answer(reader.gpus)


class OverviewHandler(_ReadHandler):
    @web.authenticated
    @authorized
    async def get(self) -> None:
        notebooks = await kernels.notebooks(self.kernel_manager, self.session_manager)
        await self._answer(partial(reader.overview, notebooks))

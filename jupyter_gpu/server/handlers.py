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

from jupyter_gpu.monitor.host import HostMeter
from jupyter_gpu.server import reader, states
from jupyter_gpu.server.day import Day
from jupyter_gpu.server.kernels import Kernels

_RESOURCE = "jupyter_gpu"

# Called on the server's loop, whose state it may read. It gives what a thread then runs.
_Prepare = Callable[[], Callable[[], object]]


def routes(path: str, kernels: Kernels, day: Day, folder: str) -> list[tuple[Any, ...]]:
    root = re.escape(path)
    page, style, script = (
        files("jupyter_gpu.server").joinpath(f"page.{kind}").read_text("utf-8")
        for kind in ("html", "css", "js")
    )

    def overview() -> Callable[[], object]:
        day.sample_if_due()
        return partial(reader.overview, kernels.notebooks(), host)

    def notebooks() -> Callable[[], object]:
        return partial(states.read, list(kernels.by_id.values()), folder)

    def api(name: str, handler: type, prepare: _Prepare, source: str) -> tuple[Any, ...]:
        settings = {"prepare": prepare, "shared": reader.SharedRead(), "source": source}
        return f"{root}/api/{name}", handler, settings

    host = HostMeter()
    return [
        (f"{root}/?", PageHandler, {"page": Template(page), "style": style, "script": script}),
        api("gpus", ReadHandler, lambda: reader.gpus, "The NVIDIA driver"),
        api("overview", ReadHandler, overview, "The NVIDIA driver"),
        api("day", ReadHandler, lambda: day.read, "The record"),
        api("notebooks", ContentsReadHandler, notebooks, "The record"),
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


class ReadHandler(APIHandler):
    """Answers with JSON."""

    auth_resource = _RESOURCE
    _track_activity = False  # an open page must not keep an idle server from being culled

    def initialize(self, prepare: _Prepare, shared: reader.SharedRead[object], source: str) -> None:
        self._prepare = prepare
        self._shared = shared
        self._source = source

    @web.authenticated
    @authorized
    async def get(self) -> None:
        await self._answer()

    async def _answer(self) -> None:
        try:
            value = await self._shared.get(self._prepare())
        except asyncio.TimeoutError:
            raise web.HTTPError(503, f"{self._source} is not answering") from None
        self.set_header("Cache-Control", "no-store")
        await self.finish(json.dumps(value))


class ContentsReadHandler(ReadHandler):
    """For an answer with lines of code and errors, which is only for who may read the notebooks."""

    @web.authenticated
    @authorized
    @authorized(action="read", resource="contents")  # type: ignore[untyped-decorator]
    async def get(self) -> None:
        await self._answer()

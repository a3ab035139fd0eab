"""The extension in a real server, under a base URL, enabled by the file that the wheel installs."""

from __future__ import annotations

import json
import re
import subprocess
import sys
import urllib.error
import urllib.request
import zipfile
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from jupyter_server.serverapp import ServerApp
from playwright.sync_api import expect
from traitlets.config import Config

from jupyter_gpu.server import _is_recorded
from tests.support.browser import NotebookPage, Server
from tests.support.fake_nvml import GPU_IS_LOST, FakeNvml
from tests.support.kernel import ROOT, wait_until

ROUTES = [
    "jupyter-gpu",
    *(f"jupyter-gpu/api/{n}" for n in ("gpus", "overview", "day", "notebooks")),
]
MARKUP = "<img src=x onerror=window.hit=1>"
PATIENT = {"timeout": 60_000}

AUTHORIZER = """
from pathlib import Path
from jupyter_server.auth import Authorizer

class ByFile(Authorizer):
    def is_authorized(self, handler, user, action, resource):
        return not Path(__file__).with_name(f"deny-{action}-{resource}").exists()
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("server")


@pytest.fixture(scope="module")
def cards(nvml_library, folder):
    return FakeNvml(nvml_library, folder)


@pytest.fixture(scope="module")
def server(cards, folder):
    (folder / "by_file.py").write_text(AUTHORIZER)
    cards.record()
    env = {"JUPYTER_CONFIG_PATH": str(ROOT / "jupyter-config"), "PYTHONPATH": str(folder)}
    options = "--ServerApp.base_url=/user/a.b/", "--ServerApp.authorizer_class=by_file.ByFile"
    started = Server(folder, cards.env | env, *options)
    try:
        # What the driver was asked until someone wanted a reading.
        assert request(started, "jupyter-gpu")[0] == 200
        request(started, "jupyter-gpu/api/gpus", token=False)
        started.early_calls = cards.calls()
        yield started
    finally:
        started.close()


@pytest.fixture(autouse=True)
def two_cards(cards):
    cards.load("dual-a5000-busy")


class _Stay(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_):
        return None


def request(server, route, method="GET", token=True, body=None):
    headers = {"Authorization": f"token {server.token}"} if token else {}
    data = body and json.dumps(body).encode()
    opener = urllib.request.build_opener(_Stay, urllib.request.ProxyHandler({}))
    try:
        asked = urllib.request.Request(server.url + route, data, headers, method=method)
        response = opener.open(asked, timeout=60)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.read().decode()


def open_page(tab, server):
    tab.goto(f"{server.url}jupyter-gpu?token={server.token}")
    return tab.locator("section:visible")


def test_the_driver_is_left_alone_until_someone_asks(server, cards):
    assert server.early_calls == []
    cards.record()
    wait_until(lambda: request(server, "jupyter-gpu/api/gpus") and cards.calls())


def test_the_api_gives_the_json_of_the_magic(server, cards, start_kernel):
    expected = json.loads(start_kernel(cards.env).run("%gpu --json").stdout)
    assert expected[1]["memory_used"] == 17253 * 2**20
    wait_until(lambda: json.loads(request(server, "jupyter-gpu/api/gpus")[1]) == expected)


@pytest.mark.parametrize("route", ROUTES)
def test_routes_are_read_only_and_need_a_login_and_authorization(server, folder, route):
    assert request(server, route)[0] == 200
    for method in ("POST", "PUT", "PATCH", "DELETE"):
        assert request(server, route, method)[0] == 405
    assert request(server, route, token=False)[0] == (403 if "api" in route else 302)
    denial = folder / "deny-read-jupyter_gpu"
    denial.touch()
    try:
        assert request(server, route)[0] == 403
        assert request(server, "api/kernels")[0] == 200
    finally:
        denial.unlink()


def test_runs_are_only_for_who_may_read_the_notebooks(server, folder):
    denial = folder / "deny-read-contents"
    denial.touch()
    try:
        assert request(server, "jupyter-gpu/api/notebooks")[0] == 403
        assert request(server, "jupyter-gpu/api/gpus")[0] == 200
    finally:
        denial.unlink()


def test_a_notebook_whose_output_has_null_metadata_is_saved(server):
    output = {"output_type": "display_data", "data": {"text/plain": "kept"}, "metadata": None}
    cell = {"cell_type": "code", "id": "a", "source": "", "metadata": {}, "execution_count": 1}
    cells = [cell | {"outputs": [output]}]
    content = {"nbformat": 4, "nbformat_minor": 5, "metadata": {}, "cells": cells}
    body = {"type": "notebook", "content": content}
    assert request(server, "api/contents/odd.ipynb", "PUT", body=body)[0] == 201
    assert "kept" in (server.root / "odd.ipynb").read_text()


def test_reading_is_not_activity(server):
    before = json.loads(request(server, "api/status")[1])["last_activity"]
    for route in ROUTES:
        request(server, route)
    assert json.loads(request(server, "api/status")[1])["last_activity"] == before


def test_a_driver_that_hangs_does_not_block_the_server(server, cards):
    def ask_until_refused():
        wait_until(lambda: request(server, "jupyter-gpu/api/gpus")[0] == 503)

    cards.hang()
    try:
        with ThreadPoolExecutor(4) as pool:
            asking = [pool.submit(ask_until_refused) for _ in range(4)]
            while wait(asking, timeout=0.2).not_done:
                assert request(server, "api/status")[0] == 200
            assert not any(future.exception() for future in asking)
        assert request(server, "jupyter-gpu/api/notebooks")[0] == 200
        assert "not answering" in request(server, "jupyter-gpu/api/gpus")[1]
        assert request(server, "api/status")[0] == 200
    finally:
        cards.hang(False)
    wait_until(lambda: request(server, "jupyter-gpu/api/gpus")[0] == 200)


@pytest.mark.parametrize("is_on", [True, False])
def test_the_server_s_configuration_turns_its_history_off(is_on):
    server = ServerApp(config=Config(JupyterGPU={} if is_on else {"record_runs": False}))
    assert _is_recorded(server) is is_on


def test_the_wheel_enables_the_extension_and_holds_the_page(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = wheel.namelist()
        [config] = [name for name in names if "/data/etc/jupyter/jupyter_server_config.d/" in name]
        enabled = json.loads(wheel.read(config))["ServerApp"]["jpserver_extensions"]
        gauge = next(name for name in names if name.endswith("/jupyter-gpu/package.json"))
        entry = json.loads(wheel.read(gauge))["jupyterlab"]["_build"]["load"]
    assert "/data/share/jupyter/labextensions/" in gauge
    assert gauge.replace("package.json", entry) in names
    assert enabled == {"jupyter_gpu.server": True}
    assert {f"jupyter_gpu/server/page.{kind}" for kind in ("html", "css", "js")} <= set(names)


@pytest.mark.browser
def test_a_browser_without_a_login_sees_no_readings(server, tab):
    tab.goto(server.url + "jupyter-gpu")
    assert "/user/a.b/login?next=" in tab.url
    assert tab.goto(server.url + "jupyter-gpu/api/gpus").status == 403
    assert "A5000" not in tab.content()


@pytest.mark.browser
@pytest.mark.parametrize("app", ["lab", "notebook"])
def test_the_page_is_live_during_a_busy_cell(server, cards, tab, app):
    name = server.write(["import os; print(os.getpid(), flush=True)\nwhile True: pass"])
    notebook = NotebookPage(tab, server, name, app)
    notebook.start(0)
    try:
        expect(notebook.output(0)).to_contain_text(re.compile(r"\d"), **PATIENT)
        pid = int(notebook.output(0).inner_text())
        cards.set(1, processes=[{"pid": pid, "type": "C", "used_mib": 3072}])

        page, asked, complaints = tab.context.new_page(), [], []
        page.on("request", lambda request: asked.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", complaints.append)
        card = open_page(page, server).nth(1)
        expect(card.locator("td")).to_have_text([name, str(pid), "3.0 GiB"], **PATIENT)
        cards.set(1, utilization_percent=93, used_mib=4096)
        expect(card.locator("dd").first).to_have_text("4.0 GiB / 24.0 GiB", **PATIENT)
        assert re.search(
            r" 100(h0)?L[\d.]+ 7\b", card.locator(".recent path.utilization").get_attribute("d")
        )

        renamed = f"{app} {MARKUP}.ipynb"
        tab.evaluate("name => jupyterapp.shell.currentWidget.context.rename(name)", renamed)
        expect(card.locator("td").first).to_have_text(renamed, **PATIENT)
        assert page.locator("img").count() == 0
        assert complaints == []
        assert all(url.startswith(f"{server.url}jupyter-gpu") for url in asked)
        assert server.token not in page.url
        assert "*" in notebook.cell(0).locator(".jp-InputPrompt").inner_text()
    finally:
        notebook.command("notebook:interrupt-kernel")
        notebook.shut_down()


@pytest.mark.browser
def test_the_page_shows_what_is_unknown_or_stale_as_such(server, cards, tab):
    tab.set_viewport_size({"width": 360, "height": 700})
    cards.set(0, power_w=None)
    cards.fail(GPU_IS_LOST, gpu=1)
    shown = open_page(tab, server)
    expect(shown.nth(1).locator(".problem")).to_contain_text("lost", **PATIENT)
    expect(shown.nth(1).locator("dd")).to_have_text(["–"] * 4)
    expect(shown.first.locator("dd")).to_have_text(["21.9 GiB / 24.0 GiB", "0%", "13 °C", "–"])
    assert tab.evaluate("document.documentElement.scrollWidth") <= 360

    tab.context.set_offline(True)
    expect(tab.locator(".stale #status")).to_contain_text("No answer", **PATIENT)
    tab.context.set_offline(False)
    expect(tab.locator("#status")).to_contain_text("Live", **PATIENT)
    tab.context.clear_cookies()
    expect(tab.locator(".stale #status")).to_contain_text("Not logged in", **PATIENT)


@pytest.mark.browser
def test_the_page_explains_itself_and_its_text_can_be_selected(server, cards, tab):
    cards.set(0, processes=[{"pid": 2**31 - 1, "type": "C", "used_mib": 64}])
    cards.set(1, processes=[])
    shown = open_page(tab, server)
    expect(shown.first).to_contain_text("outside this container", **PATIENT)
    expect(shown.nth(1)).to_contain_text("the driver lists no process")
    shown.first.locator(".processes td").nth(1).dblclick()
    cards.set(
        0, utilization_percent=93, processes=[{"pid": 2**31 - 1, "type": "C", "used_mib": 99}]
    )
    expect(shown.first).to_contain_text("93%", **PATIENT)
    assert tab.evaluate("String(getSelection())").strip() == str(2**31 - 1)

    cards.load("a100-mig")
    expect(shown.first).to_contain_text("divided into MIG slices", **PATIENT)
    expect(shown.first.locator(".slices td").nth(1)).to_contain_text("GiB")

"""What became of a run: on the page, in the gauge and in the notebook, in Chromium.

With SCREENSHOTS set to a folder, each state is saved there, at a desktop's and a phone's width.
"""

import os
import re
import signal
import time
from pathlib import Path

import pytest
from playwright.sync_api import expect

from jupyter_gpu.monitor.readings import Gpu, Host, Sample
from jupyter_gpu.runs import minutes
from jupyter_gpu.runs.database import Database
from tests.support.browser import NotebookPage, Server
from tests.support.kernel import wait_until

pytestmark = pytest.mark.browser
expect.set_options(timeout=60_000)

MARKUP = "<img src=x onerror=window.hit=1>"
LOAD = """%load_ext jupyter_gpu
import os, subprocess, time
from jupyter_gpu import magics
from jupyter_gpu.monitor import clock
def train(gate):
    while not os.path.exists(gate): time.sleep(0.02)
worker = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
print("pids", os.getpid(), worker.pid)"""
# A note, as the engine would give it. The cell seems to have begun two minutes before it did.
FAILS = """%%gpu
train({gate!r} + "-note")
magics._loaded[get_ipython()].notes.say("A batch of 64 runs as 4 micro-batches of 16.")
train({gate!r})
raise ValueError("{markup}")"""
EARLY = "clock.now = lambda: time.time() - 120"
# Headless Chromium has nowhere to show a notification, so the page lists those that it makes.
NOTIFICATIONS = """
window.notified = [];
window.Notification = class extends Notification {
    constructor(...parts) { super(...parts); notified.push(`${this.title}\\n${this.body}`); }
};
"""


def shoot(page, name, focus=None):
    if folder := os.environ.get("SCREENSHOTS"):
        size = page.viewport_size
        for width in (390, size["width"]):
            page.set_viewport_size({**size, "width": width})
            page.wait_for_timeout(700)
            if focus:
                focus.evaluate("element => element.scrollIntoView({block: 'end'})")
            page.screenshot(path=Path(folder, f"{name}-{width}.png"), full_page=True)


def open_page(tab, name):
    """By a click on the gauge. Gives the page, and the notebook's entry on it."""
    with tab.context.expect_page() as opened:
        tab.locator(".jupyter-gpu-gauge a").click()
    return opened.value, opened.value.locator("article", has_text=name)


def pids(notebook):
    expect(notebook.output(0)).to_contain_text("pids")
    return [int(pid) for pid in notebook.output(0).inner_text().split()[-2:]]


@pytest.mark.parametrize("app", ["lab", "notebook"])
def test_a_run_goes_on_through_a_reload_and_fails_and_the_next_is_killed(
    tab, server, card, tmp_path, app
):
    gate, name = tmp_path / "gate", f"{app} <b>.ipynb"
    fails = FAILS.format(gate=str(gate), markup=MARKUP)
    cells = [LOAD, EARLY, fails.replace("\n", "\nclock.now = time.time\n", 1), "pass"]
    tab.context.grant_permissions(["notifications"])
    tab.add_init_script(NOTIFICATIONS)
    notebook = NotebookPage(tab, server, server.write([*cells, "%%gpu\ntrain('')"], name), app)
    if app == "lab":
        notebook.command("application:toggle-left-area")
    notebook.run(0)
    notebook.run(1)
    kernel, worker = pids(notebook)
    held = [{"pid": pid, "type": "C", "used_mib": 2048} for pid in (kernel, worker)]
    card.set(used_mib=4608, utilization_percent=93, processes=held)
    notebook.start(2)

    gauge = tab.locator(".jupyter-gpu-gauge")
    expect(gauge).to_have_text(re.compile(r"GPU4.5 / 15.0 GiB93%"))
    for width in (600, 1300):
        tab.set_viewport_size({"width": width, "height": 1000})
        expect(gauge.locator(".jupyter-gpu-utilization")).to_be_in_viewport(ratio=1)
    page, entry = open_page(tab, name)
    expect(entry).to_contain_text(re.compile(r"running .* Since .*, for 2 min.*cell \[3\]", re.S))
    expect(entry).to_contain_text("Holds 4.0 GiB on GPU 0")
    expect(page.locator(".processes td")).to_have_text([name, "2 processes", "4.0 GiB"])
    shoot(page, f"{app}-page-running")
    shoot(tab, f"{app}-running", notebook.output(2))

    notebook.save()
    notebook.reload()
    gauge.get_by_role("button").click()
    expect(gauge.get_by_role("button")).to_have_attribute("aria-pressed", "true")
    Path(f"{gate}-note").touch()
    expect(entry).to_contain_text("%%fitbatch: A batch of 64")
    gate.touch()
    expect(entry.locator(".state")).to_have_text("failed")
    expect(entry).to_contain_text(f"ValueError: {MARKUP}\nOn line 6: raise")
    expect(entry).to_contain_text(re.compile("Idle since .*, and still holds 4.0 GiB"))
    (notified,) = wait_until(lambda: tab.evaluate("notified"))
    assert notified.startswith(f"{name}: cell [3] failed\nAfter 2 min") and MARKUP in notified
    shoot(page, f"{app}-page-failed")

    notebook.run(3)
    replayed = notebook.output(3)
    expect(replayed).to_contain_text(re.compile(r"Cell \[3\] failed on .*ValueError: <img", re.S))
    expect(replayed).to_contain_text("%%fitbatch: A batch of 64")
    expect(replayed.locator(".jupyter-gpu-picture img")).to_be_visible()
    shoot(tab, f"{app}-replayed", replayed)

    notebook.start(4)
    expect(entry.locator(".latest")).to_contain_text("cell [5] · running")
    os.kill(kernel, signal.SIGKILL)
    expect(entry.locator(".state")).to_have_text("died")
    expect(entry).to_contain_text("GPU 0 4.5 / 15.0 GiB, 93% busy")
    wait_until(lambda: "cell [5] died" in tab.evaluate("notified.at(-1)"))
    tab.locator(".jp-Dialog").get_by_role("button").last.click()  # "The kernel has died"
    expect(notebook.output(4).get_by_text("No update since")).to_be_visible()
    shoot(page, f"{app}-page-died")
    shoot(tab, f"{app}-killed", notebook.output(4))
    notebook.wait_for_kernel(status="")
    notebook.run(0)
    expect(notebook.output(0)).to_contain_text("Cell [5] died with its kernel")
    shoot(tab, f"{app}-told", notebook.output(0))
    assert len(tab.evaluate("notified")) == 2
    assert page.locator("img, b").count() == 0 and tab.evaluate("window.hit") is None
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360

    notebook.append("import ctypes; ctypes.PyDLL(None).kill(os.getpid(), 9)")
    notebook.start(5)
    expect(entry.locator(".latest")).to_contain_text(re.compile(r"cell \[2\] · died.*as it began"))
    wait_until(lambda: "cell [2] died\nIt died before any" in tab.evaluate("notified.at(-1)"))
    shoot(page, f"{app}-page-crashed")
    tab.locator(".jp-Dialog").get_by_role("button").last.click()
    notebook.wait_for_kernel(status="")
    notebook.shut_down()


def test_a_restart_veils_the_chart_and_the_page_outlives_the_server(tab, card, tmp_path):
    uuid, now = card.gpus[0]["uuid"], time.time()
    for ago in range(600, 300, -5):  # five hours of last night
        gpu = Gpu(0, uuid=uuid, memory_used=75, memory_total=100, utilization=90)
        record = Database(tmp_path / "data/jupyter_gpu/runs.sqlite")
        minutes.add(record, Sample(now - ago * 60, (gpu,), Host(20, 1, 4)))
    card.set(used_mib=7680, processes=[])
    server = Server(tmp_path, card.env)
    try:
        # It shrugs off the interrupt with which a restart begins.
        cell = "%%gpu\nimport signal; signal.signal(2, signal.SIG_IGN)\ntrain('')"
        notebook = NotebookPage(tab, server, server.write([LOAD, cell], "night.ipynb"))
        notebook.command("application:toggle-left-area")
        notebook.run(0)
        notebook.start(1)
        expect(notebook.output(1)).to_contain_text(re.compile(r"[4-9] s\s*100%"))
        tab.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        gone = notebook.output(1).locator(".jupyter-widgets-disconnected")
        expect(gone.first).to_be_attached()
        icons = "all => all.map(each => getComputedStyle(each, '::before').display)"
        assert set(gone.evaluate_all(icons)) == {"none"}
        assert notebook.output(1).get_by_text("No update since").is_visible()
        shoot(tab, "lab-restarted")
    finally:
        server.close()
    expect(tab.locator(".jupyter-gpu-gauge")).to_have_text(re.compile("^GPU: no answer"))

    card.set(used_mib=0)
    server = Server(tmp_path, card.env)
    try:
        page = tab.context.new_page()
        page.goto(f"{server.url}jupyter-gpu?token={server.token}")
        expect(page.locator("article h3")).to_have_text("died night.ipynb")
        # The night at 75% is one line, and what the first server read lies at the right edge.
        day = page.locator("section .day path.memory")
        expect(day).to_have_attribute("d", re.compile(r"^M3[45]\d\S* 25h0(L\S+ 25){50,}M\S+ 50"))
        shoot(page, "page-after-restart")
    finally:
        server.close()

"""The live view in real JupyterLab and Notebook, in Chromium."""

import base64
import json
import re
import shutil
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.browser import NotebookPage, Server
from tests.support.kernel import wait_until
from tests.support.relay import Relay

pytestmark = pytest.mark.browser
in_both = pytest.mark.parametrize("app", ["lab", "notebook"])
expect.set_options(timeout=60_000)

LOAD = "%load_ext jupyter_gpu\nimport os, time\nfrom pathlib import Path"
WAIT = "while not os.path.exists({!r}): time.sleep(0.02)"
PICTURE = ".jupyter-gpu-picture img"
MEMORY_LINE = '.jupyter-gpu-chart path.line[style*="stroke: rgb(53, 132, 228)"]'

AGE = "from jupyter_gpu.monitor import clock\nclock.now = lambda: time.time() + 36000"
REDRAWS = """%%gpu
from IPython.display import HTML, clear_output
while not os.path.exists({gate!r}):
    display(HTML('<div class="loss-plot">plot</div>'))
    print("epoch")
    clear_output(wait=True)
    time.sleep(0.3)
"""

# Twelve hours pass in ten seconds, with a sample for every few of the night's seconds.
NIGHT = """%%gpu
{wait}
from jupyter_gpu import magics
from jupyter_gpu.monitor import clock
dusk = time.time()
clock.now = lambda: dusk + (time.time() - dusk) * 4320
magics._loaded[get_ipython()].sampler.subscribe(lambda sample: None, 0.001)
for epoch in range(200):
    time.sleep(0.05)
    print(f"epoch {{epoch}} done", flush=True)
Path({dawn!r}).touch()
"""


@pytest.fixture(scope="module")
def server_without_bqplot(card, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    installed, extensions = Path(sys.prefix, "share/jupyter/labextensions"), folder / "extensions"
    shutil.copytree(installed, extensions, ignore=shutil.ignore_patterns("bqplot", "bqscales"))
    apps = {
        app: {"labextensions_path": [str(extensions)]} for app in ("LabApp", "JupyterNotebookApp")
    }
    (folder / "config").mkdir()
    (folder / "config/jupyter_server_config.json").write_text(json.dumps(apps))
    server = Server(folder, card.env)
    yield server
    server.close()


@pytest.fixture
def gate(tmp_path):
    """A file that a cell waits for."""
    yield tmp_path / "gate"
    (tmp_path / "gate").touch()


def busy(tab, server, app, *cells, url=""):
    """Opens a notebook and leaves its last cell running."""
    notebook = NotebookPage(tab, server, server.write([LOAD, *cells]), app, url)
    for index in range(len(cells)):
        notebook.run(index)
    notebook.start(len(cells))
    return notebook


def expect_picture(output):
    expect(output.locator(PICTURE)).to_be_visible()
    wait_until(lambda: output.locator(PICTURE).evaluate("image => image.naturalWidth"))
    expect(output).to_contain_text("peak memory")


def drawing(output):
    return base64.b64decode(output.locator(PICTURE).get_attribute("src").split(",")[1]).decode()


def expect_line_to_rise(output, card):
    def height():
        points = re.findall(
            r"[\d.]+,([\d.]+)", output.locator(MEMORY_LINE).get_attribute("d") or ""
        )
        return round(100 - float(points[-1]) / 1.32) if points else None  # % of the lane

    for share in (20, 80):
        card.set(used_mib=15360 * share / 100)
        expect(output).to_contain_text(f"{15 * share / 100:.1f} / 15.0 GiB")
        wait_until(lambda share=share: height() == share, f"the line to reach {share}%")


@in_both
def test_the_line_moves_and_a_reopened_notebook_shows_the_picture(tab, server, card, gate, app):
    notebook = busy(tab, server, app, f"%%gpu\n{WAIT.format(str(gate))}")
    expect_line_to_rise(notebook.output(1), card)
    expect(notebook.output(1).get_by_text("Use --view picture")).to_be_hidden()
    expect(notebook.cell(1).locator(".jp-InputPrompt")).to_have_text("[*]:")
    gate.touch()
    notebook.finish()
    expect_picture(notebook.output(1))

    saved = notebook.save()
    notebook.shut_down()
    assert "widget-view" not in json.dumps(saved)
    saved.cells[0].source += "\n# changed elsewhere, so no longer trusted"
    (server.root / f"copy-{notebook.name}").write_text(json.dumps(saved))
    reopened = NotebookPage(tab.context.new_page(), server, f"copy-{notebook.name}", app)
    assert not reopened.page.evaluate("jupyterapp.shell.currentWidget.model.cells.get(1).trusted")
    expect_picture(reopened.output(1))
    reopened.shut_down()


@in_both
def test_watch_draws_above_while_a_later_cell_runs(tab, server, card, gate, app):
    notebook = busy(tab, server, app, "%gpu watch", WAIT.format(str(gate)))
    expect_line_to_rise(notebook.output(1), card)
    expect(notebook.output(1).locator(".bqplot")).to_contain_text("[3]")
    gate.touch()
    notebook.finish()
    expect_picture(notebook.output(1))

    notebook.save()
    notebook.reload()
    for _ in range(2):  # the second run erases the output that the view has moved to
        gate.unlink()
        notebook.start(2)
        expect_line_to_rise(notebook.output(2), card)
        assert "widget-view" not in json.dumps(notebook.save())
        gate.touch()
        notebook.finish()
        expect_picture(notebook.output(2))
    before, after = (cell.outputs[0].data["text/plain"] for cell in notebook.save().cells[1:3])
    assert "ended when the page was reloaded" in before and after.startswith("Up to cell [5]: ")
    for index, code in enumerate(["pass", "%gpu watch --stop"], 3):
        notebook.append(code)
        notebook.run(index)
    expect(notebook.output(4)).to_contain_text("Up to cell [7]")
    expect(notebook.output(2).locator(PICTURE)).to_have_count(0)
    assert "[5–7]" in drawing(notebook.output(4)) or "[6–7]" in drawing(notebook.output(4))
    expect_picture(notebook.output(4))
    notebook.shut_down()


@in_both
def test_every_epoch_is_there_after_a_night_offline(tab, server, gate, tmp_path, app):
    relay, dawn = Relay(server.port), tmp_path / "dawn"
    try:
        cell = NIGHT.format(wait=WAIT.format(str(gate)), dawn=str(dawn))
        notebook = busy(tab, server, app, cell, url=relay.url)
        expect(notebook.output(1).locator(MEMORY_LINE)).to_be_attached()
        before = server.log.read_text().count("Starting buffering")
        relay.cut()
        wait_until(lambda: server.log.read_text().count("Starting buffering") > before)
        gate.touch()
        wait_until(dawn.exists, timeout=120)
        relay.mend()
        expect_picture(notebook.output(1))
        expect(notebook.output(1)).to_contain_text(re.compile(r"\d\d h.* · peak memory"))
        printed = re.findall(r"epoch (\d+) done", notebook.output(1).inner_text())
        assert printed == [str(epoch) for epoch in range(200)]
        notebook.shut_down()
    finally:
        relay.close()


@in_both
def test_the_chart_goes_on_after_a_gap_in_the_connection(tab, server, card, gate, app):
    relay = Relay(server.port)
    try:
        notebook = busy(tab, server, app, f"%%gpu\n{AGE}\n{WAIT.format(str(gate))}", url=relay.url)
        output = notebook.output(1)
        expect(output).to_contain_text("10 h")
        before = server.log.read_text().count("Starting buffering")
        relay.cut()
        wait_until(lambda: server.log.read_text().count("Starting buffering") > before)
        card.set(used_mib=9 * 1024)
        tab.wait_for_timeout(2500)  # for the kernel to learn of it
        relay.mend()
        expect(output).to_contain_text("9.0 / 15.0 GiB")
        expect_line_to_rise(output, card)
        gate.touch()
        notebook.finish()
        notebook.shut_down()
    finally:
        relay.close()


@in_both
def test_a_reload_in_mid_cell_ends_with_the_summary(tab, server, card, gate, app):
    notebook = busy(tab, server, app, "pass", f"%%gpu\n{WAIT.format(str(gate))}")
    expect(notebook.output(2).locator(MEMORY_LINE)).to_be_attached()
    assert "widget-view" not in json.dumps(notebook.save())
    tab.on("dialog", lambda dialog: dialog.accept())
    url = tab.url
    tab.goto("about:blank")
    tab.wait_for_timeout(2500)  # for the kernel to learn of it
    tab.goto(url)
    expect(notebook.output(2)).to_contain_text("saved while a cell was running")
    expect(notebook.output(2).get_by_role("link")).to_have_attribute("href", "/jupyter-gpu")
    gate.touch()
    notebook.wait_for_kernel(status="")
    notebook.run(1)
    expect_picture(notebook.output(1))
    notebook.shut_down()


@in_both
def test_an_old_view_stays_live_and_shows_a_pause_whole(tab, server, card, gate, app):
    notebook = busy(tab, server, app, f"%%gpu --max-temp 80\n{AGE}\n{WAIT.format(str(gate))}")
    output = notebook.output(1)
    expect(output).to_contain_text("10 h")
    expect_line_to_rise(output, card)  # unwatched, its next update would be minutes away
    try:
        for degrees in (91, 84):
            card.set(temperature_c=degrees)
            line = output.get_by_text(f"Paused: GPU 0 is at {degrees} °C, resuming at 75 °C")
            expect(line).to_be_in_viewport(ratio=1)
    finally:
        card.set(temperature_c=40)
    expect(output).not_to_contain_text("Paused:")
    gate.touch()
    notebook.finish()
    notebook.shut_down()


@in_both
def test_a_loop_that_redraws_its_plot_keeps_both(tab, server, card, gate, app):
    notebook = busy(tab, server, app, REDRAWS.format(gate=str(gate)))
    output = notebook.output(1)
    expect(output).to_contain_text("epoch")
    for gib in (5, 7):
        card.set(used_mib=gib * 1024)
        wait_until(lambda gib=gib: f"{gib}.0 / 15.0 GiB" in drawing(output))
    gate.touch()
    notebook.finish()
    expect_picture(output)
    expect(output).to_contain_text("epoch")
    expect(output.locator(".loss-plot")).to_have_count(1)
    assert len(notebook.save().cells[1].outputs) == 3
    notebook.shut_down()


@in_both
def test_links_lead_to_the_page_and_ps_follows_a_rename(tab, server, card, gate, app):
    notebook = busy(tab, server, app, "%gpu\nos.getpid()", f"%%gpu\n{WAIT.format(str(gate))}")
    for index in (1, 2):
        with tab.context.expect_page() as opened:
            notebook.output(index).get_by_role("link", name="live page").click()
        expect(opened.value.locator("section h2")).to_contain_text("Tesla T4")
        opened.value.close()
    pid = int(notebook.output(1).inner_text().split()[-1])
    card.set(processes=[{"pid": pid, "type": "C", "used_mib": 64}])
    tab.evaluate("name => jupyterapp.shell.currentWidget.context.rename(name)", f"new-{app}.ipynb")
    news = next((server.root.parent / "runtime").glob("jupyter_gpu-*.json"))
    wait_until(lambda: f"new-{app}.ipynb" in news.read_text())
    gate.touch()
    notebook.finish()
    notebook.append("%gpu ps")
    notebook.run(3)
    expect(notebook.output(3)).to_contain_text(f"new-{app}.ipynb (this kernel)")
    notebook.shut_down()


@in_both
def test_eight_cards_in_a_narrow_window(tab, server, card, gate, app):
    card.load("h100-load", copies=8)
    try:
        notebook = busy(tab, server, app, "%gpu", f"%%gpu\n{WAIT.format(str(gate))}")
        tab.set_viewport_size({"width": 700, "height": 1600})
        output = notebook.output(2)
        curves = output.locator(".bqplot .svg-figure")
        wait_until(lambda: 140 <= curves.bounding_box()["width"] < 400, "curves of a fair width")
        expect(curves).to_be_in_viewport(ratio=0.99)
        gate.touch()
        notebook.finish()
        # Without a viewBox, text is drawn at its own size however narrow the image is.
        assert "viewBox" not in drawing(output).partition(">")[0]
        box = output.locator(PICTURE).bounding_box()
        assert box["width"] < 700 and box["height"] > 400
        if app == "lab":
            notebook.command("application:toggle-left-area")
        heading = notebook.output(1).get_by_role("columnheader", name="Power")
        expect(heading).to_be_in_viewport(ratio=1)
        notebook.shut_down()
    finally:
        card.load("t4")


@in_both
def test_without_bqplot_the_figures_still_move(tab, server_without_bqplot, card, gate, app):
    notebook = busy(tab, server_without_bqplot, app, f"%%gpu\n{WAIT.format(str(gate))}")
    output = notebook.output(1)
    for gib in (5, 7):
        card.set(used_mib=gib * 1024)
        expect(output.get_by_text(f"{gib}.0 / 15.0 GiB")).to_be_visible()
    expect(output.get_by_text("Use --view picture")).to_be_visible()
    expect(output.locator(MEMORY_LINE)).to_have_count(0)
    gate.touch()
    notebook.finish()
    expect_picture(output)
    notebook.shut_down()

"""Retakes docs/images in JupyterLab: `python -m tests.support.screenshots`.

The training is real: on the CPU, or with a real OOM on the simulated card. The GPU's readings are
scripted, through the stand-in.
"""

from __future__ import annotations

import random
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from jupyter_gpu.monitor.readings import Gpu, Host, Sample
from jupyter_gpu.runs import minutes
from jupyter_gpu.runs.database import Database
from tests.support import browser, fake_nvml
from tests.support import card as simulated
from tests.support.kernel import ROOT

SECONDS = 57
SETUP = """%load_ext jupyter_gpu
import time, torch
torch.manual_seed(0)
x = torch.randn(512, 20)
loader = list(zip(x.split(32), x[:, :4].argmax(1).split(32)))
model = torch.nn.Linear(20, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.3)

def train_one_epoch(model, loader):
    for xb, yb in loader:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(xb), yb)
        loss.backward()
        optimizer.step()
        time.sleep(1.05)
    return loss.item()
"""
CELL = """%%gpu
for epoch in range(10):
    loss = train_one_epoch(model, loader)
    print(f"epoch {epoch}: loss {loss:.3f}")"""

RESCUE_SETUP = (
    simulated.FIRST_CELL
    + SETUP.partition("x = ")[0]
    + """
from torch import nn
x = torch.randn(8 * 64, 1024, 32)
loader = list(zip(x.split(64), x.mean(2, keepdim=True).split(64)))
layers = [layer for _ in range(8) for layer in (nn.Linear(32, 32), nn.GELU())]
model = nn.Sequential(*layers, nn.Linear(32, 1)).cuda()
optimizer = torch.optim.Adam(model.parameters(), 0.01)
card.resize(70 << 20)

def train_one_epoch(model, loader):
    time.sleep(4 * (epoch == 0))
    for xb, yb in loader:
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(xb.cuda()), yb.cuda())
        loss.backward()
        optimizer.step()
        time.sleep(1.7)
    return loss.item()
"""
)

PAGE_SETUP = """%load_ext jupyter_gpu
import os, time
def train(epochs):
    time.sleep(epochs)
    return {}
os.getpid()"""

# The file, the theme, the machine, its number of cards, and whether %%fitbatch has to step in.
SHOTS = [
    ("fitbatch.png", "Light", "t4", 1, True),
    ("live-dark.png", "Dark", "t4", 1, False),
    ("live-8-gpus.png", "Dark", "h100-load", 8, False),
]


def act(card: fake_nvml.FakeNvml, seconds: float, rescue: bool = False) -> None:
    """A card that warms up, and rests at the end of each epoch."""
    for index, gpu in enumerate(card.gpus):
        resting = seconds < 2 or (seconds > 5 and seconds % 17 < 1.5)
        busy = random.randint(15, 35) if resting else random.randint(88, 98)
        share = min(0.07 + seconds * 0.11, 0.58 + 0.09 * (seconds > 17) + 0.02 * (index % 3))
        if rescue:
            share = 0.1 if seconds < 3 else 0.98 if seconds < 6.5 else 0.72
            busy = random.randint(0, 4) if seconds < 3 else random.randint(84, 92)
        card.set(
            index,
            used_mib=gpu["memory_mib"]["total"] * share,
            utilization_percent=busy,
            temperature_c=45 + seconds * 0.4 + index % 4,
            power_w=gpu["power_limit_w"] * (0.3 + 0.0065 * busy),
        )


def take(
    chromium, folder: Path, name: str, theme: str, machine: str, cards: int, rescue: bool
) -> None:
    card = fake_nvml.FakeNvml(fake_nvml.build(folder), folder).load(machine, cards)
    cells = [RESCUE_SETUP, CELL.replace("%%gpu", "%%fitbatch"), ""] if rescue else [SETUP, CELL, ""]
    server = browser.Server(folder, card.env, theme=theme)
    try:
        page = chromium.new_page(viewport={"width": 1345, "height": 1300}, device_scale_factor=2)
        notebook = browser.NotebookPage(page, server, server.write(cells))
        notebook.run(0)
        act(card, 0, rescue)
        notebook.start(1)
        notebook.output(1).locator(".bqplot").first.wait_for()
        page.evaluate("jupyterapp.shell.currentWidget.content.activeCellIndex = 2")
        started = time.monotonic()
        while (seconds := time.monotonic() - started) < SECONDS:
            act(card, seconds, rescue)
            page.wait_for_timeout(400)
        notebook.cell(1).screenshot(path=ROOT / "docs" / "images" / name)
        page.close()
    finally:
        server.close()


def take_page(chromium, folder: Path) -> None:
    """After a scripted night, with one real cell that fails and one that goes on."""
    card = fake_nvml.FakeNvml(fake_nvml.build(folder), folder).load("t4", 2)
    record, now = Database(folder / "data/jupyter_gpu/runs.sqlite"), time.time()
    for ago in (*range(840, 15, -5), *range(15, 0, -1)):
        gpus = []
        for index, gpu in enumerate(card.gpus):
            is_busy = ago < 700 - 300 * index and (index or ago > 200)
            used = 5 if ago >= 700 - 300 * index else 70 - 20 * index
            load = random.randint(82, 97) * is_busy
            gpus.append(Gpu(index, None, gpu["uuid"], used, 100, utilization=load))
        host = Host(random.randint(30, 45), 20 + 15 * (ago < 700), 100)
        minutes.add(record, Sample(now - ago * 60, tuple(gpus), host))
    server = browser.Server(folder, card.env)
    try:
        context = chromium.new_context(viewport={"width": 1100, "height": 700})
        cells = {
            "finetune.ipynb": "metrics = train(epochs=4)\nmetrics['eval_loss']",
            "pretrain.ipynb": "train(epochs=600)",
        }
        for index, (name, cell) in enumerate(cells.items()):
            path = server.write([PAGE_SETUP, cell], name)
            notebook = browser.NotebookPage(context.new_page(), server, path)
            notebook.run(0)
            pid = int(notebook.output(0).inner_text().split()[-1])
            used = 10752 - 3072 * index
            process = {"pid": pid, "type": "C", "used_mib": used}
            card.set(index, used_mib=used, utilization_percent=91 * index, processes=[process])
            notebook.start(1)
        page = context.new_page()
        page.goto(f"{server.url}jupyter-gpu")
        page.wait_for_timeout(10_000)
        page.screenshot(path=ROOT / "docs/images/page.png", full_page=True)
    finally:
        server.close()


if __name__ == "__main__":
    with sync_playwright() as playwright:
        chromium = browser.launch(playwright)
        for shot in SHOTS:
            with tempfile.TemporaryDirectory() as folder:
                take(chromium, Path(folder), *shot)
        with tempfile.TemporaryDirectory() as folder:
            take_page(chromium, Path(folder))

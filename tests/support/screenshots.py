"""Retakes docs/images in JupyterLab: `python -m tests.support.screenshots`.

The training is real and runs on the CPU. The GPU's readings are scripted, through the stand-in.
"""

from __future__ import annotations

import random
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from tests.support import browser, fake_nvml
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

# The file, the theme, the machine and its number of cards.
SHOTS = [
    ("live.png", "Light", "t4", 1),
    ("live-dark.png", "Dark", "t4", 1),
    ("live-8-gpus.png", "Dark", "h100-load", 8),
]


def act(card: fake_nvml.FakeNvml, seconds: float) -> None:
    """A card that warms up, and rests at the end of each epoch."""
    for index, gpu in enumerate(card.gpus):
        resting = seconds < 2 or (seconds > 5 and seconds % 17 < 1.5)
        busy = random.randint(15, 35) if resting else random.randint(88, 98)
        share = min(0.07 + seconds * 0.11, 0.58 + 0.09 * (seconds > 17) + 0.02 * (index % 3))
        card.set(
            index,
            used_mib=gpu["memory_mib"]["total"] * share,
            utilization_percent=busy,
            temperature_c=45 + seconds * 0.4 + index % 4,
            power_w=gpu["power_limit_w"] * (0.3 + 0.0065 * busy),
        )


def take(chromium, folder: Path, name: str, theme: str, machine: str, cards: int) -> None:
    card = fake_nvml.FakeNvml(fake_nvml.build(folder), folder).load(machine, cards)
    server = browser.Server(folder, card.env, theme=theme)
    try:
        page = chromium.new_page(viewport={"width": 1345, "height": 1300}, device_scale_factor=2)
        notebook = browser.NotebookPage(page, server, server.write([SETUP, CELL, ""]))
        notebook.run(0)
        act(card, 0)
        notebook.start(1)
        notebook.output(1).locator(".bqplot").first.wait_for()
        page.evaluate("jupyterapp.shell.currentWidget.content.activeCellIndex = 2")
        started = time.monotonic()
        while (seconds := time.monotonic() - started) < SECONDS:
            act(card, seconds)
            page.wait_for_timeout(400)
        notebook.cell(1).screenshot(path=ROOT / "docs" / "images" / name)
        page.close()
    finally:
        server.close()


if __name__ == "__main__":
    with sync_playwright() as playwright:
        chromium = browser.launch(playwright)
        for shot in SHOTS:
            with tempfile.TemporaryDirectory() as folder:
                take(chromium, Path(folder), *shot)

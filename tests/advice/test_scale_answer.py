"""The parts of the answer that need a GPU's speeds, which are supplied here."""

from __future__ import annotations

import base64
import re
from dataclasses import replace
from xml.etree import ElementTree

import torch

from jupyter_gpu.advice.scale.capacity import fits
from jupyter_gpu.advice.scale.measure import measure
from jupyter_gpu.magics.scale import _answer


def answer(gpu):
    names = {"model": torch.nn.Linear(256, 256), "x": torch.randn(3, 256)}
    scaling = measure("model(x)", names, timed=False)
    scaling = replace(scaling, cpu={1: 0.5, 2: 1, 4: 1, 8: 1}, gpu=gpu, gpu_name="T4")
    return _answer(scaling, fits(scaling, None))


def test_the_break_even_and_both_curves_are_shown():
    shown = answer({1: 0.25, 2: 0.5, 4: 2, 8: 4, 16: 8000})
    text = repr(shown)
    assert "Break-even at batch 4. The GPU (T4) is faster from there on: 4.0× at batch 8." in text
    assert re.search(r"^ +16 +[\d.]+ .iB +– +8,000$", text, re.MULTILINE)
    assert re.search(r"Up to batch \d+ the peak is the optimizer's update", text)
    svg = ElementTree.fromstring(
        base64.b64decode(re.search('base64,(.*?)"', shown._repr_html_())[1])
    )
    assert len(svg.findall(".//{*}circle")) == 9


def test_a_gpu_that_never_wins_is_said_to():
    assert "no faster than the CPU at batch 8" in repr(answer({1: 0.1, 8: 0.9}))

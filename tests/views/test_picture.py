"""The picture's time axis, and its line for the host's RAM."""

import base64
import re
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from jupyter_gpu.monitor.readings import Gpu, Host, Sample
from jupyter_gpu.monitor.trace import Trace
from jupyter_gpu.views import picture, scene
from jupyter_gpu.views.answer import Answer

GIB = 2**30


def traced(*points):
    """From pairs of a time and the GiB in use on a host of 10."""
    first, *rest = (Sample(t, (Gpu(0),), Host(1, int(gib * GIB), 10 * GIB)) for t, gib in points)
    trace = Trace(first)
    for sample in rest:
        trace.add(sample)
    return trace


def drawn(trace):
    html = picture.bundle(scene.compose(trace, live=False), Answer(), "")["text/html"]
    return ElementTree.fromstring(base64.b64decode(re.search(r'base64,([^"]+)', html)[1]))


@pytest.mark.parametrize("seconds", [0.2, 1.5, 2.5, 4, 13, 70, 130, 4000, 200_000])
def test_a_narrow_picture_keeps_two_or_three_labels_on_its_time_axis(seconds):
    axis = drawn(traced((0, 1), (seconds, 1))).find(".//{*}g[@text-anchor='middle']")
    assert len([label for label in axis if label.get("class") != "w"]) in (2, 3)


def test_on_a_phone_the_power_is_not_cut_off_by_the_card_s_number():
    trace = Trace(Sample(0, (Gpu(0, temperature=40, power=270),), Host()))
    trace.add(replace(trace.latest, time=2))
    texts = {text.text: text.get("class") for text in drawn(trace).findall(".//{*}text")}
    assert (texts["GPU 0 · 40 °C · 270 W"], texts["40 °C · 270 W"]) == ("u", "t")


def test_ram_has_a_line_and_a_warning_while_it_is_low():
    roomy, low = traced((0, 0), (1, 5)), traced((0, 0), (1, 9.5))
    line = drawn(roomy).find(f".//{{*}}path[@stroke='{scene.RAM}']").get("d")
    assert line.endswith(f"-{scene.STRIP // 2}")
    assert (scene.alerts(roomy), scene.warnings(roomy)) == ((), [])
    assert "running low" in scene.alerts(low)[0]
    recovered = traced((0, 0), (1, 9.5), (2, 1))
    assert scene.alerts(recovered) == ()
    assert "9.5 / 10.0 GiB" in scene.warnings(recovered)[0]

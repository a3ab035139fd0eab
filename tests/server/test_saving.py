"""The hook that the server calls before it saves a notebook."""

import copy

import pytest

from jupyter_gpu.bulletin import OUTPUT_KEY, WIDGET_TYPE
from jupyter_gpu.server import saving


def view(cell, home, moves=0, widget=False):
    data = {"text/plain": "picture", **({WIDGET_TYPE: {}} if widget else {})}
    mark = {"view": "v", "moves": moves, "cell": home}
    return {"id": cell, "outputs": [{"data": data, "metadata": {OUTPUT_KEY: mark}}]}


def saved(*cells):
    model = {"type": "notebook", "content": {"cells": copy.deepcopy(list(cells))}}
    saving.before_save("/jupyter-gpu", model=model, path="a.ipynb")
    return model["content"]["cells"]


@pytest.mark.parametrize(
    "odd",
    [
        None,
        {"outputs": None},
        {"outputs": [None, "text", {"metadata": None}, {"data": {}, "metadata": None}]},
        {"outputs": [{"data": None, "metadata": {OUTPUT_KEY: {"view": "v", "moves": 9}}}]},
        *({"outputs": [{"data": {}, "metadata": {OUTPUT_KEY: m}}]} for m in (None, 1, {}, [])),
        view("a", "a", moves="many"),
    ],
)
def test_an_odd_cell_is_saved_as_it_is_and_the_rest_is_cleaned(odd):
    kept, cleaned = saved(odd, view("b", "b", widget=True))
    assert kept == odd
    assert WIDGET_TYPE not in cleaned["outputs"][0]["data"]


def test_a_fault_in_the_hook_does_not_stop_the_save(monkeypatch, caplog):
    monkeypatch.setattr(saving, "page_link", lambda page: 1 / 0)
    cell = view("a", "a", widget=True)
    assert saved(cell) == [cell]
    assert "ZeroDivisionError" in caplog.text


def test_only_the_picture_that_a_view_left_behind_is_replaced():
    left, pasted, current = view("a", "a"), view("copy", "a"), view("b", "b", moves=1)
    assert saved(left, pasted) == [left, pasted]
    replaced, *others = saved(left, pasted, current)
    assert others == [pasted, current]
    assert "reload" in replaced["outputs"][0]["data"]["text/plain"]

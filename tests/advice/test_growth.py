"""The estimates behind "what grew"."""

from collections import defaultdict

import numpy as np
import pytest

from jupyter_gpu.advice.growth import measure

MB = 10**6


class Hostile(list):
    def __len__(self):
        raise AssertionError("the user's code ran")

    __iter__ = __getitem__ = __sizeof__ = __len__


class Trainer:
    def __init__(self):
        self.name = "run"
        self.history = defaultdict(list, outputs=[np.empty(MB, np.uint8) for _ in range(90)])


@pytest.mark.parametrize(
    ("make", "megabytes"),
    [
        (lambda: [np.empty(MB, np.uint8) for _ in range(300)], 300),
        (lambda: {n: bytes(10_000) + b"x" for n in range(2000)}, 20),
        (lambda: [float(n) for n in range(MB)], 32),
        (lambda: Hostile([np.empty(5 * MB, np.uint8)]), 5),
        (Trainer, 90),
    ],
)
def test_a_size_is_estimated_from_a_few_items(make, megabytes):
    value = make()
    sizes = measure({"first": value, "alias": value})
    assert sizes["first"].size == pytest.approx(megabytes * MB, rel=0.1)
    assert sizes["alias"].size == 0

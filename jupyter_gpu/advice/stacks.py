"""Samples where a thread spends its time: in a data loader, in a model, or elsewhere."""

from __future__ import annotations

import random
import sys
import threading
from collections import Counter
from types import FrameType
from typing import Literal

Place = Literal["loader", "model", "paused", "other"]

_LOADERS = (
    "torch.utils.data.",
    "torchdata.",
    "accelerate.data_loader.",
    "datasets.",
    "webdataset.",
    "fastai.data.",
    "nvidia.dali.",
    "keras.src.trainers.data_adapters.",
    "tensorflow.python.data.ops.iterator_ops.",
)
_MODELS = ("torch.nn.", "torch.autograd.", "torch.optim.", "torch.amp.", "keras.", "flax.")
_PAUSES = (f"{__package__}.cooling.",)

_FIRST_LOOKS = 200  # enough for a share to within a few percent; later looks can be rare


def place_of(frame: FrameType | None) -> Place:
    modules = []
    while frame is not None:
        modules.append(f"{frame.f_globals.get('__name__')}.")
        frame = frame.f_back
    # The loader comes before the model: its transforms are modules too.
    places: dict[Place, tuple[str, ...]] = {"paused": _PAUSES, "loader": _LOADERS, "model": _MODELS}
    for place, prefixes in places.items():
        if any(module.startswith(prefixes) for module in modules):
            return place
    return "other"


class StackSampler:
    """Watches the thread that makes it."""

    def __init__(self) -> None:
        self._target = threading.get_ident()
        self._time: Counter[Place] = Counter()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="jupyter_gpu stacks", daemon=True)
        self._thread.start()

    def stop(self) -> dict[Place, float]:
        """Each place's share of the time, pauses aside."""
        self._stopped.set()
        self._thread.join()
        del self._time["paused"]
        total = self._time.total()
        return {place: weight / total for place, weight in self._time.items()}

    def _run(self) -> None:
        jitter = random.Random()  # a fixed period could lock onto the loop's own
        looks = 0
        while True:
            milliseconds = 50 if looks < _FIRST_LOOKS else 500
            if self._stopped.wait(jitter.uniform(0.5, 1.5) * milliseconds / 1000):
                return
            self._time[place_of(sys._current_frames().get(self._target))] += milliseconds
            looks += 1

"""Libraries that look for a batch size by trying until memory runs out."""

from __future__ import annotations

from types import FrameType

# By the end of a module's name, and a function of it that is running while the search is.
_FINDERS = {
    ("tuner.batch_size_scaling", "_scale_batch_size"): "Lightning's batch size finder (Tuner)",
    ("accelerate.utils.memory", "decorator"): "accelerate's batch size finder "
    "(find_executable_batch_size, or Trainer's auto_find_batch_size)",
    ("ultralytics.utils.autobatch", "autobatch"): "Ultralytics' batch size finder (batch=-1)",
    ("toma", "batch"): "toma's batch size finder",
    ("toma", "range"): "toma's batch size finder",
}


def finder_above(frame: FrameType | None) -> str | None:
    """The name of the one that has called this frame, if any has."""
    while frame:
        module = frame.f_globals.get("__name__", "")
        for (home, function), name in _FINDERS.items():
            if frame.f_code.co_name == function and module.endswith(home):
                return name
        frame = frame.f_back
    return None

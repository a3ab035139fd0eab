"""The engine behind `%%fitbatch`. docs/architecture.md follows one batch through it.

Each package below uses only those listed after it, and only what their `__init__` exports:
recovery, runner, guard, recording, microbatch, checkpointing, planning, paging, verify, batching,
operators, capture, utils.
"""

from jupyter_gpu.fitting.engine import Engine, Options
from jupyter_gpu.fitting.intercept import is_running
from jupyter_gpu.fitting.planning import Remembered, note_failure
from jupyter_gpu.fitting.utils.report import Report

__all__ = ["Engine", "Options", "Remembered", "Report", "is_running", "note_failure"]

"""The engine behind `%%fitbatch`. docs/architecture.md follows one step through it.

Every line of Python runs once, on the whole batch. Only its operators are put off, cut up or run
again. A package uses only those on the floors below it, and only what their `__init__` exports:

    4   session                     the cell: the patches, and when the mode is on
    3   report, steps, adapters     what is said, and what is known of the steps
        planning                    from a program and the room, the cheapest program
    2   recording, execution        operators noted, and programs run
        layers                      those that are recorded as one operator of ours
        paging                      storages to the host and back
    1   programs, operators, utils  operators over buffers, the table of axes, private APIs
"""

from jupyter_gpu.fitting.options import Options
from jupyter_gpu.fitting.report import Report
from jupyter_gpu.fitting.session import (
    Engine,
    Remembered,
    is_running,
    keep_weights,
    keeps_samples_apart,
)
from jupyter_gpu.fitting.steps import note_failure

__all__ = [
    "Engine",
    "Options",
    "Remembered",
    "Report",
    "is_running",
    "keep_weights",
    "keeps_samples_apart",
    "note_failure",
]

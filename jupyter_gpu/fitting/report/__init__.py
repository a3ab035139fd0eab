"""All that the user is told: notices while the cell runs, the report, and why it was refused.

journal.py      collects what happens, and holds each notice back until its step has ended
notices.py      the words for how a step was run
report.py       `fit.report`
footprint.py    where a step's memory goes
diagnosis.py    the cause of an OOM that the cell did not survive, with weights.py
"""

from jupyter_gpu.fitting.report import diagnosis, notices
from jupyter_gpu.fitting.report.diagnosis import Diagnosis, Variables
from jupyter_gpu.fitting.report.footprint import Footprint
from jupyter_gpu.fitting.report.journal import Journal, Say, to_stderr
from jupyter_gpu.fitting.report.notices import micro_batches
from jupyter_gpu.fitting.report.report import Oom, Report, Size, Where

__all__ = [
    "Diagnosis",
    "Footprint",
    "Journal",
    "Oom",
    "Report",
    "Say",
    "Size",
    "Variables",
    "Where",
    "diagnosis",
    "micro_batches",
    "notices",
    "to_stderr",
]

"""What the session knows of a cell's steps, and of the memory that they have.

step.py         the running one
safety.py       whether the next is sure to fit
shortage.py     which kinds do not, and the room that a plan for them has
budget.py       `--max-memory`
graphs.py       their autograd graphs
leftovers.py    what an earlier cell's failed step has left
models.py       what can be told from a model's modules
"""

from jupyter_gpu.fitting.steps import models
from jupyter_gpu.fitting.steps.budget import Budget, SpillGuard
from jupyter_gpu.fitting.steps.graphs import Graphs
from jupyter_gpu.fitting.steps.leftovers import Leftovers, note_failure
from jupyter_gpu.fitting.steps.safety import Safety
from jupyter_gpu.fitting.steps.shortage import Shortage
from jupyter_gpu.fitting.steps.step import Step

__all__ = [
    "Budget",
    "Graphs",
    "Leftovers",
    "Safety",
    "Shortage",
    "SpillGuard",
    "Step",
    "models",
    "note_failure",
]

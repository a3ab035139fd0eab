"""A model call, and all that it takes to make it again from the same start.

An OOM stops a forward half way. By then it may have advanced BatchNorm's statistics, drawn random
numbers, set attributes, filled lists or changed its input. So before each outermost call:

    anatomy  = what the model is made of; worked out once, and checked on each call
    snapshot = its flags, hooks, weights by identity, buffers by value, and small containers
    call     = the function, its arguments as a pytree, the RNG state, autocast and grad mode

`Call.rewind` takes an attempt back, and `Call.aside` visits the call's start and returns to the
present, which is how a forward is run again during the backward.

Invariants:
- Capturing has to be nearly free, since it happens while memory suffices too. Weights are never
  copied: their versions tell if they have changed. Large buffers and inputs are copied on a model's
  first call, and later only if that call changed them.
- What cannot be put back is named by `Call.obstacle`, and then the call is not run again.
"""

from jupyter_gpu.fitting.capture.anatomy import Anatomy, anatomy_of, forget_anatomies
from jupyter_gpu.fitting.capture.call import Call, extent
from jupyter_gpu.fitting.capture.callers import (
    Bookmark,
    called_by_engine,
    called_by_user,
    inside_checkpoint,
    running_modules,
)
from jupyter_gpu.fitting.capture.contents import is_users_class
from jupyter_gpu.fitting.capture.snapshot import PythonState, Snapshot

__all__ = [
    "Anatomy",
    "Bookmark",
    "Call",
    "PythonState",
    "Snapshot",
    "anatomy_of",
    "called_by_engine",
    "called_by_user",
    "extent",
    "forget_anatomies",
    "inside_checkpoint",
    "is_users_class",
    "running_modules",
]

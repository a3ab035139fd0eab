"""What the record is turned into: a list of operators over buffers, with no tensor in it.

A `Buffer` is one version of one storage. An operator that writes in place reads one buffer and
makes the next, so a program is pure, and may be cut up, reordered and run in part twice. Views are
no operators here: each operand is a buffer with the `View` through which it is read.
"""

from jupyter_gpu.fitting.programs.calls import Call, Slot, Special
from jupyter_gpu.fitting.programs.program import (
    Body,
    Buffer,
    Loop,
    Op,
    Program,
    Window,
    last_uses,
    live_bytes,
    without_unused,
)
from jupyter_gpu.fitting.programs.views import Shard, View, locate, shard_of, shrunk

__all__ = [
    "Body",
    "Buffer",
    "Call",
    "Loop",
    "Op",
    "Program",
    "Shard",
    "Slot",
    "Special",
    "View",
    "Window",
    "last_uses",
    "live_bytes",
    "locate",
    "shard_of",
    "shrunk",
    "without_unused",
]

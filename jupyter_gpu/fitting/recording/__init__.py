"""Notes operators instead of running them, and runs them once a value is needed.

A recorded operator returns tensors of the right shape on *pending* storages, which have no memory.
So the forward, the loss and autograd's backward all run once, on the whole batch, and take no room.

    recorder.py      sees each operator, and records it or runs it now
    shortcuts.py     what came of earlier calls of the same kind
    forms.py         what follows from an operator's arguments and its operands' shapes
    strides.py       what real kernels have chosen, which goes before a fake one's choice
    checks.py        whether the real kernel would refuse a call
    replacements.py  operators that are recorded as several others
    masks.py         dropout, whose masks are drawn at once
    losses.py        the built-in losses among those
    selections.py    rows that a mask has selected, which are recorded as all rows
    record.py        the values and the nodes, and the program that computes some of them
    pending.py       storages without data, and how they get it
    history.py       the operators of a real step, which can be recorded afterwards
    native.py        finds the kernels that no pending storage may reach
    in_place.py      keeps a real backward's peak at the plain one
    collectives.py   holds DistributedDataParallel's reductions back

Invariants:
- A recorded operator reads what its operands held when it was called. Before a storage that one
  still has to read is written, it is copied.
- Nothing reads a pending storage. Operators and the pager's doors (`data_ptr`, `numpy` and their
  like) have it computed first. For anything else, to take its address is an error where torch can
  make it one.
- A storage that had data keeps that until its new data has been computed.
"""

from jupyter_gpu.fitting.recording.forms import frozen
from jupyter_gpu.fitting.recording.native import NativeKernels
from jupyter_gpu.fitting.recording.record import Node, Request, Value
from jupyter_gpu.fitting.recording.recorder import Recorder

__all__ = ["NativeKernels", "Node", "Recorder", "Request", "Value", "frozen"]

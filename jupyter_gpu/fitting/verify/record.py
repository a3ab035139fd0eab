"""What a trace consists of: storages, the tensors on them, and the operators between those."""

from __future__ import annotations

import functools
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch

from jupyter_gpu.fitting.operators import Use


@dataclass(eq=False, slots=True)
class Root:
    """A storage that the forward made, or a tensor that it found. Times are positions of nodes."""

    content: int  # a hash of how its present values were computed
    storage: weakref.ref[Any] | None = None
    is_made: bool = False
    from_inputs: bool = False
    nbytes: int = 0
    device: torch.device | None = None
    first: Value | None = None  # the tensor that all others are views of
    born: int = 0
    last_use: int = 0
    died: int | None = None
    saved: int | None = None  # for the backward
    is_trained: bool = False
    is_hollow: bool = False  # it had no room, and has no values
    is_counted: bool = True  # in the memory that a sample takes
    is_last: bool = False  # it is the largest of some indices
    tally: Node | None = None  # the sum of a mask that it holds


@dataclass(eq=False, slots=True)
class Value:
    """A tensor. A view has the `step` that made it from its parent, and a hash for each such."""

    root: Root
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    parent: Value | None = None
    step: str = ""
    path: tuple[int, ...] = ()

    @property
    def digest(self) -> int:
        """That of a view of a copy is that of the same view of the original."""
        return functools.reduce(lambda *pair: hash(pair), self.path, self.root.content)


@dataclass(eq=False, slots=True)
class Node:
    """One operator, or one of the events named below."""

    use: Use
    digest: int | None  # none for a mere copy or change of shape, which sizes may add or save
    written: list[Value] = field(default_factory=list)
    is_view: bool = False
    draws: bool = False
    is_hidden: bool = False  # within a loss or a whole function, so that only its memory counts
    in_backward: bool = False


READ = "<read>"  # Python got a value from the operand
LOSS = "<loss>"  # the operands went into a built-in loss
GRAD_OUTPUT = "<grad_output>"  # the result stands for the operand's gradient
GRAD_INPUT = "<grad_input>"  # a custom Function gave the second operand as the first one's gradient

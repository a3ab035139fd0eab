"""Gives memory back without a restart."""

from __future__ import annotations

import gc
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from jupyter_gpu.advice import leftovers
from jupyter_gpu.advice.variables import Holder, find_holders, live_bytes_by_device
from jupyter_gpu.monitor import torch_counters

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell


@dataclass(frozen=True)
class Freed:
    """Bytes by device. On CUDA they are what torch reserves; elsewhere, the tensors'."""

    before: Counter[str]
    after: Counter[str]
    ram: int  # by how much the process shrank, whatever held it


def user_variables(shell: InteractiveShell) -> dict[str, object]:
    hidden = shell.user_ns_hidden
    names = list(shell.user_ns.items())
    return {name: v for name, v in names if name not in hidden or hidden[name] is not v}


def holders(
    shell: InteractiveShell, skip: Sequence[object] = (), *, complete: bool = False
) -> list[Holder]:
    """The user's variables, and what IPython keeps besides."""
    namespace = user_variables(shell) | leftovers.kept(shell, complete)
    closed = shell, shell.user_ns, shell.user_ns_hidden, *skip
    return find_holders(namespace, closed, complete=complete)


def free(shell: InteractiveShell, names: Sequence[str] = ()) -> Freed:
    """Deletes no variable but those in `names`, and none at all if one of them is unknown."""
    from jupyter_gpu.ram import give_back_freed, resident

    if unknown := [name for name in names if name not in user_variables(shell)]:
        raise ValueError(
            f"{unknown[0]!r} is not a variable, so nothing was freed: "
            "use names from `%gpu vars`, such as `%gpu free model opt`"
        )
    before = _held()
    ram_before = resident()
    for name in names:
        shell.user_ns.pop(name, None)
    leftovers.drop_traceback(shell)
    leftovers.drop_outputs(shell)
    gc.collect()
    _empty_cache()
    give_back_freed()
    ram = max(ram_before - resident(), 0)
    return Freed(before, _held(), ram)


def _held() -> Counter[str]:
    held = live_bytes_by_device()
    for index, counters in torch_counters.read_all().items():
        held[f"cuda:{index}"] = counters.tensors + counters.cache
    return held


def _empty_cache() -> None:
    # From a card that has a context already: on any other, empty_cache would create one.
    cached = [index for index, counters in torch_counters.read_all().items() if counters.cache]
    if cached:
        cuda = sys.modules["torch"].cuda
        with cuda.device(cached[0]):
            cuda.empty_cache()

"""`%gpu ps`, `%gpu vars` and `%gpu free`: who holds memory, and getting it back."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from IPython.core.error import UsageError
from IPython.display import display

from jupyter_gpu import bulletin
from jupyter_gpu.magics.extension import Command, Extension
from jupyter_gpu.magics.options import Parser
from jupyter_gpu.monitor import torch_counters
from jupyter_gpu.units import format_bytes
from jupyter_gpu.views.answer import Answer, Table
from jupyter_gpu.views.words import UNKNOWN, size

if TYPE_CHECKING:
    from jupyter_gpu.advice.processes import Tenant
    from jupyter_gpu.advice.variables import Holder

_WORTH_NAMING = 2**20
_RAM_WORTH_NAMING = 2**26  # any garbage collection returns a little


def install(extension: Extension) -> None:
    extension.commands["ps"] = Command(
        partial(_ps, extension),
        "ps",
        "The processes on each GPU, with the notebook's name where it is a kernel.",
    )
    extension.commands["vars"] = Command(
        partial(_vars, extension),
        "vars",
        "This kernel's tensors, models and optimizers by memory, nested ones too. Shared storage "
        "counts once.",
    )
    extension.commands["free"] = Command(
        partial(_free, extension),
        "free [NAME ...]",
        "Drops what the last traceback and the output cache hold, empties torch's cache, and tells "
        "what came back. It deletes only the variables that you name.",
        takes_variables=True,
    )


def _ps(extension: Extension, line: str) -> None:
    from jupyter_gpu.advice.processes import NAMELESS, card_notes, tenants
    from jupyter_gpu.monitor.snapshot import why_no_gpu

    Parser("%gpu ps").parse(line)
    gpus = extension.require_sample("%gpu ps").gpus
    if not gpus:
        display(Answer(why_no_gpu()))
        return
    news = bulletin.read()
    listed = tenants({int(pid): path for pid, path in news.notebooks.items()} if news else None)
    everyone = [tenant for card in listed.values() for tenant in card or ()]
    columns = ["GPU", "PID", "Memory", "Process", "User", "Notebook"]
    table = Table(columns, list(map(_process_row, everyone)), words=(3, 4, 5))
    notes = [note for gpu in gpus for note in card_notes(gpu, listed.get(gpu.index))]
    if any(tenant.name is None for tenant in everyone):
        notes.append(NAMELESS)
    display(Answer(table if everyone else None, *notes))


def _process_row(tenant: Tenant) -> list[str]:
    notebook = tenant.notebook or ""
    if tenant.ours:
        notebook += " (this kernel)" if tenant.pid == os.getpid() else " (started by this kernel)"
    memory = size(tenant.memory)
    process = (tenant.name or UNKNOWN) + ("" if tenant.compute else " (graphics)")
    return [str(tenant.gpu), str(tenant.pid), memory, process, tenant.user or "", notebook.strip()]


def _vars(extension: Extension, line: str) -> None:
    from jupyter_gpu.advice.freeing import holders

    Parser("%gpu vars").parse(line)
    found = holders(extension.shell, complete=True)
    if not found:
        display(Answer("No variable holds a torch tensor.", *_unaccounted(found)))
        return
    totals = _totals(found)
    summary = ", ".join(f"{format_bytes(held)} on {device}" for device, held in totals.items())
    display(Answer(f"Variables hold {summary}.", *_holder_table(found, 30), *_unaccounted(found)))


def _free(extension: Extension, line: str) -> None:
    from jupyter_gpu.advice.freeing import free, holders

    names = line.partition("#")[0].replace(",", " ").split()
    try:
        freed = free(extension.shell, names)
    except ValueError as error:
        raise UsageError(f"%gpu free: {error}") from None
    lines = [f"Deleted {', '.join(names)}."] if names else []
    for device, back in sorted((freed.before - freed.after).items()):
        left = format_bytes(freed.after[device])
        lines.append(f"Freed {format_bytes(back)} on {device}; {left} is still held.")
    if freed.ram >= _RAM_WORTH_NAMING:
        lines.append(f"The kernel gave {format_bytes(freed.ram)} of RAM back to the system.")
    elif not freed.before - freed.after:
        lines.append("Nothing came back.")
    found = holders(extension.shell, complete=True)
    # With a GPU in use, the host's tensors are beside the point.
    shown = [holder for holder in found if holder.device != "cpu"] or found
    hint = "These still hold memory. `%gpu free NAME` deletes one:" if shown else None
    display(Answer(*lines, hint, *_holder_table(shown, 10), *_unaccounted(found)))


def _totals(holders: list[Holder]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for holder in holders:
        totals[holder.device] += holder.size
    return totals


def _holder_table(holders: list[Holder], most: int) -> Iterator[Table | str]:
    def shared(holder: Holder) -> str:
        names = ", ".join(holder.shared_with[:3]) + (", …" if holder.shared_with[3:] else "")
        return f"{format_bytes(holder.shared)} with {names}" if holder.shared else ""

    if holders:
        rows = [[h.name, h.kind, h.device, format_bytes(h.size), shared(h)] for h in holders[:most]]
        yield Table(["Variable", "Type", "Device", "Memory", "Also shares"], rows, (0, 1, 2, 4))
    if rest := holders[most:]:
        yield f"{len(rest):,} more hold {format_bytes(sum(holder.size for holder in rest))}."


def _unaccounted(holders: list[Holder]) -> Iterator[str]:
    totals = _totals(holders)
    for index, counters in torch_counters.read_all().items():
        device = f"cuda:{index}"
        if counters.tensors:
            rest = counters.tensors - totals[device]
            yield f"{device}: torch counts {format_bytes(counters.tensors)} of tensors." + (
                f" {format_bytes(rest)} of that is outside Python, in the workspaces of cuBLAS and "
                "other libraries and in the allocator's rounding."
            ) * (rest > 0)
        if counters.cache >= _WORTH_NAMING:
            yield f"{device}: torch's cache holds {format_bytes(counters.cache)}."

"""`%gpu`: the table, and the way to its subcommands."""

from __future__ import annotations

import json
import sys
import textwrap
import time
from typing import Any

from IPython.core.error import TryNext, UsageError
from IPython.core.magic import no_var_expand
from IPython.display import display

from jupyter_gpu import bulletin
from jupyter_gpu.magics.cell import cell_parser
from jupyter_gpu.magics.extension import Command, Extension
from jupyter_gpu.magics.options import HELP, Parser
from jupyter_gpu.magics.slips import note_single_percent
from jupyter_gpu.magics.wrapping import expand

_MANUAL = """Shows what the GPUs are doing.

%gpu [--json]
    Each GPU's memory, utilization, temperature and power, as a table or as JSON.
{commands}

%%gpu runs a cell under a live view: see %%gpu?. For defaults, see %config JupyterGPU.
"""


def install(extension: Extension) -> None:
    def gpu(line: str) -> object:
        name, rest = [*line.split(maxsplit=1), "", ""][:2]
        if name.lower() in HELP:
            name, rest = (
                (rest.strip(), "--help") if rest.strip() in extension.commands else ("help", "")
            )
        if name == "help":
            print(gpu.__doc__)
            return None
        if not name or name.startswith(("-", "#")):
            _show(extension, expand(extension.shell, line))
            return None
        command = extension.commands.get(name.lower())
        if command is None:
            known = ", ".join(sorted(extension.commands))
            raise UsageError(f"%gpu: {name!r} is not a subcommand: use {known}, --json or help")
        if rest.strip() in HELP[1:]:
            print(_entry(command))
            return None
        return command.run(expand(extension.shell, rest) if command.expand else rest)

    gpu.__doc__ = _MANUAL.format(commands="\n".join(map(_entry, extension.commands.values())))
    extension.add_line_magic("gpu", no_var_expand(gpu))
    _install_completion(extension)


def _entry(command: Command) -> str:
    return f"%gpu {command.usage}\n{textwrap.indent(textwrap.fill(command.help, 92), '    ')}"


def _show(extension: Extension, line: str) -> None:
    from jupyter_gpu.monitor.snapshot import torch_is_cpu_only, why_no_gpu
    from jupyter_gpu.views import status

    parser = Parser("%gpu")
    parser.add_argument("--json", action="store_true")
    flags = {word.partition("=")[0] for word in line.split()}
    if flags & set(cell_parser(extension, "%%gpu").flags()):
        parser.error("that option is for a cell under the live view: write %%gpu, with two %")
    options = parser.parse(line)
    sample = extension.require_sample("%gpu")
    if options.json:
        print(json.dumps([gpu.as_json() for gpu in sample.gpus], indent=2))
        if not sample.gpus:
            print(why_no_gpu(), file=sys.stderr)
        return
    if sample.host.cpu is None:  # it takes two readings
        time.sleep(0.1)
        sample = extension.require_sample("%gpu")
    note_single_percent(extension, "gpu", "shows the GPUs once", "run it under a live view")
    notes = []
    if not sample.gpus:
        notes.append(why_no_gpu())
    elif torch_is_cpu_only():
        notes.append("This torch is a CPU-only build, so it cannot use a GPU: see pytorch.org.")
    if sample.gpus and all(gpu.visible is False and not gpu.error for gpu in sample.gpus):
        notes.append("CUDA_VISIBLE_DEVICES hides every GPU from this kernel.")
    display(status.bundle(sample, notes, bulletin.page()), raw=True)


def _install_completion(extension: Extension) -> None:
    def complete(_shell: object, event: Any) -> list[str]:
        words = event.text_until_cursor.removesuffix(event.symbol).split()
        if not words:
            raise TryNext
        if words[0] == "%%gpu":
            return cell_parser(extension, "%%gpu").flags()
        if len(words) == 1:
            return [*extension.commands, "--json"]
        command = extension.commands.get(words[1])
        if command and command.takes_variables:
            return [*command.completions, *extension.shell.run_line_magic("who_ls", "")]
        if command is None or not command.completions:
            raise TryNext
        return list(command.completions)

    shell = extension.shell
    for key in ("%gpu", "%%gpu"):
        shell.set_hook("complete_command", complete, str_key=key)
        extension.cleanup.callback(shell.strdispatchers["complete_command"].strs.pop, key, None)

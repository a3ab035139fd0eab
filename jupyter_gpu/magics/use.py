"""`%gpu use`."""

from __future__ import annotations

import re
from functools import partial

from IPython.core.error import UsageError
from IPython.display import display

from jupyter_gpu.magics.extension import Command, Extension
from jupyter_gpu.magics.options import Parser, count
from jupyter_gpu.units import format_bytes
from jupyter_gpu.views.answer import Answer

_FORMS = "use auto, auto -n 2, or indices from the %gpu table such as 1 or 1,2"


def install(extension: Extension) -> None:
    extension.commands["use"] = Command(
        partial(_use, extension),
        "use auto [-n COUNT] | INDEX[,INDEX...]",
        "Chooses this kernel's GPUs, before anything touches CUDA. auto takes the freest cards "
        "that no other notebook has chosen, and one that drives a display last.",
        completions=("auto", "-n"),
    )


def _cards(text: str) -> tuple[int, ...]:
    """Empty for auto."""
    if text.lower() == "auto":
        return ()
    if not re.fullmatch(r"[0-9]+([\s,]+[0-9]+)*,?", text):
        raise ValueError(f"{text!r} is not a choice of GPUs: {_FORMS}")
    indices = tuple(map(int, re.findall(r"[0-9]+", text)))
    if len(set(indices)) < len(indices):
        raise ValueError(f"{text!r} names a GPU twice: {_FORMS}")
    return indices


def _use(extension: Extension, line: str) -> None:
    from jupyter_gpu.advice.choosing import ChoiceError, use
    from jupyter_gpu.monitor.snapshot import why_no_gpu

    parser = Parser("%gpu use")
    parser.add_argument("GPUS", nargs="*")
    parser.add_argument("-n", type=count, metavar="COUNT")
    options = parser.parse(line)
    if not options.GPUS:
        parser.error(f"no GPU is named: {_FORMS}")
    try:
        options.GPUS = _cards(" ".join(options.GPUS))
    except ValueError as error:
        parser.error(str(error))
    if options.GPUS and options.n:
        parser.error(f"'-n {options.n}' goes only with auto: {_FORMS}")

    gpus = extension.require_sample("%gpu use").gpus
    if not gpus and not options.GPUS:  # so that the same notebook runs on a laptop
        display(Answer(f"{why_no_gpu()} There is nothing to choose."))
        return
    if not gpus:
        parser.error(f"there is no GPU {options.GPUS[0]}. {why_no_gpu()}")
    try:
        choice = use(gpus, options.GPUS, options.n or 1)
    except ChoiceError as error:
        raise UsageError(f"%gpu use: {error}") from None

    lines = ["CUDA has started, so the earlier choice stands."] if choice.settled else []
    for ordinal, option in enumerate(choice.chosen):
        gpu = option.gpu
        facts = [
            gpu.name,
            "a MIG slice" if gpu.slices else None,
            None if option.free is None else f"{format_bytes(option.free)} free",
            "drives a display" if gpu.display else None,
            "also chosen by another notebook" if option in choice.also_claimed else None,
        ]
        lines.append(
            f"Using GPU {gpu.index} as `cuda:{ordinal}` ({', '.join(filter(None, facts))})."
        )
    display(Answer(*lines))

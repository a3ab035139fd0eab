"""Tells the session of models that are being made, cast or moved."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn

from jupyter_gpu.fitting.session import moving
from jupyter_gpu.fitting.session.patches import libraries
from jupyter_gpu.fitting.session.patches.running import (
    hidden,
    is_compiling,
    listening,
    patch,
)
from jupyter_gpu.fitting.utils import internals


def apply() -> None:
    patch(nn.Module, "to", _move)
    patch(nn.Module, "cuda", _move)
    patch(*internals.MODULE_CONVERSION, _convert)


@hidden
def new_parameter(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
    if not is_compiling() and (session := listening()):
        libraries.apply()  # the one that is loading may have been imported by this cell
        session.before_loading()
        session.pager.note_weights(module, parameter)


def _convert(real: Any) -> Any:
    """What `to`, `half` and their like call, for each submodule in its turn."""

    def convert(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or (session := listening()) is None:
            return real(module, *args, **kwargs)
        session.before_loading()
        result = real(module, *args, **kwargs)
        session.pager.note_weights(module)
        return result

    return convert


def _move(real: Any) -> Any:
    def move(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(real, module, *args, **kwargs)
        if is_compiling() or (session := listening()) is None or session.keeps_out:
            return call()
        if real.__name__ == "cuda":
            card, dtype = kwargs.get("device", args[0] if args else None), None
            card = torch.device("cuda" if card is None else card)
        else:
            card, dtype = internals.target_of_to(*args, **kwargs)
        is_to_a_card = card is not None and card.type == "cuda"
        return (
            moving.to_the_card(session.pager, module, dtype, card, call) if is_to_a_card else call()
        )

    return move

"""The compiler and transformers, which a cell may import at any time."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from jupyter_gpu.fitting import adapters
from jupyter_gpu.fitting.session import compiled, generation, moving
from jupyter_gpu.fitting.session.patches.running import (
    hidden,
    is_compiling,
    listening,
    patch,
    sessions,
)
from jupyter_gpu.fitting.utils import internals


def apply() -> None:
    """To those that have been imported by now. It is called again for each new model."""
    patch(torch, "compile", _compile)
    if entry := internals.compiler_entry():
        patch(*entry, _choose_to_compile)
    if entry := internals.inductor_entry():
        patch(*entry, _run_inductors_graph)
    if adapter := adapters.loaded("transformers"):
        patch(adapter.GENERATOR, "generate", _generate)
    if (adapter := adapters.loaded("pretrained")) and adapter.HAS_LOADER:
        patch(adapter.MODEL, adapter.LOADER, _load_pretrained)


def _generate(real: Any) -> Any:
    def generate(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        tokens = None
        if not is_compiling() and (session := listening()) and isinstance(model, nn.Module):
            tokens = generation.in_chunks(session, real, model, args, kwargs)
        return real(model, *args, **kwargs) if tokens is None else tokens

    return generate


def _load_pretrained(real: Any) -> Any:
    def load(*args: Any, **kwargs: Any) -> Any:
        session, adapter = listening(), adapters.loaded("pretrained")
        if session and adapter and not session.keeps_out:
            coming = adapter.weights_to_come(real, args, kwargs)
            if coming is not None:
                moving.check_room(session.pager, coming.model, coming.card, coming.size)
        return real(*args, **kwargs)

    return load


def _compile(real: Any) -> Any:
    def compile(*args: Any, **kwargs: Any) -> Any:
        result = real(*args, **kwargs)
        if not is_compiling() and sessions:
            internals.import_inductors_entry()
            apply()
        return result

    return compile


def _choose_to_compile(real: Any) -> Any:
    """Each call of compiled code asks this for Dynamo's callback."""

    def choose(callback: Any) -> Any:
        callback = real(callback)
        if callback is None or not sessions:
            return callback
        if (session := listening()) and not session.is_in_a_call:
            session.before_call(None)
        may_compile = sessions[-1].may_compile or internals.is_compiling_a_branch()
        return callback if may_compile else internals.run_eagerly()

    return hidden(choose)


def _run_inductors_graph(real: Any) -> Any:
    def run(graph: Any, inputs: Any) -> Any:
        if not sessions or sessions[-1].is_off:
            return real(graph, inputs)
        return compiled.run_graph(sessions[-1].pager, real, graph, inputs)

    return run

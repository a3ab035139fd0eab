"""Keras 3 on torch keeps its buffers as weights, and writes BatchNormalization out in means."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import keras
from keras.src.backend.common import global_state
from keras.src.backend.torch import random
from torch import Tensor, nn

from jupyter_gpu.fitting.adapters.whole import Described, Whole
from jupyter_gpu.patching import Patched, Undo

_CALL_CONTEXT = "current_call_ctx"


def owns(model: nn.Module) -> bool:
    return isinstance(model, keras.Layer)


def modules(model: Any) -> list[nn.Module]:
    """The layers in a list, as a functional model has them, are no submodules."""
    found = (module for layer in model._flatten_layers() for module in layer.modules())
    return list(dict.fromkeys([model, *found]))


def _layers(model: Any, kind: type) -> list[Any]:
    return [layer for layer in model._flatten_layers() if isinstance(layer, kind)]


def _norms(model: nn.Module) -> list[Any]:
    return [layer for layer in _layers(model, keras.layers.BatchNormalization) if layer.built]


def statistics(model: nn.Module) -> list[Tensor]:
    return [x.value for norm in _norms(model) for x in (norm.moving_mean, norm.moving_variance)]


def state(model: nn.Module) -> list[Tensor]:
    layers = _layers(model, keras.Layer)
    seeds = [generator.state.value for layer in layers for generator in layer._seed_generators]
    return statistics(model) + seeds


def _default_generator(seed: Any) -> None:
    """Each micro-batch starts from the same seed, and would get the same draws from that."""
    random.draw_seed(seed)


def context() -> Callable[[], AbstractContextManager[Any]]:
    """`Layer.__call__` notes `training` for the layers within, before torch's own is reached."""
    then = global_state.get_global_attribute(_CALL_CONTEXT)

    @contextmanager
    def again() -> Iterator[None]:
        now = global_state.get_global_attribute(_CALL_CONTEXT)
        with (
            Undo(lambda: global_state.set_global_attribute(_CALL_CONTEXT, now)),
            Patched([(random, "torch_seed_generator", _default_generator)]),
        ):
            global_state.set_global_attribute(_CALL_CONTEXT, then)
            yield

    return again


def _batch_norm(norm: Any, inputs: Tensor, training: Any = None, mask: Any = None) -> Described:
    is_usual = mask is None and not (norm.synchronized or getattr(norm, "renorm", False))
    if not (training and norm.trainable and is_usual and norm.axis % inputs.dim()):
        return None
    weights = [weight.value for weight in norm.trainable_weights]
    given = {"input": inputs, "weight": weights, "running_mean": norm.moving_mean.value}
    return "native_batch_norm", given | {"training": True, "eps": norm.epsilon}


WHOLE = [Whole(keras.layers.BatchNormalization, "call", _batch_norm)]

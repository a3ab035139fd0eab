"""How much room transformers' `from_pretrained(device_map=...)` is about to take on a card.

It puts the weights there one at a time, so by watching we would learn that only once all places
are full. Before the first, it has a model without data, which tells.
"""

from __future__ import annotations

import inspect
import sys
from typing import Any, NamedTuple

import torch
from torch import nn

from jupyter_gpu.fitting.utils.logs import log

_library = sys.modules["transformers.modeling_utils"]

MODEL = _library.PreTrainedModel
LOADER = "_load_pretrained_model"  # it gets that model and its files
HAS_LOADER = hasattr(MODEL, LOADER)  # it is private, and another release may lack it


class Coming(NamedTuple):
    model: nn.Module  # still without data
    card: torch.device
    size: int  # at least that many bytes will differ from the model's files, and need a place


def weights_to_come(loader: Any, args: Any, kwargs: dict[str, Any]) -> Coming | None:
    """For a call of the loader. None if that cannot be told."""
    try:
        return _weights_to_come(**inspect.signature(loader).bind(*args, **kwargs).arguments)
    except Exception:  # another release, with which a model is refused when the places are full
        log.debug("The size of a pretrained model is not known beforehand", exc_info=True)
        return None


def _weights_to_come(
    model: Any,
    checkpoint_files: list[str] | None,
    load_config: Any,
    expected_keys: list[str] | None = None,
    **_: object,
) -> Coming | None:
    """The parameters have the names of the loader's own."""
    devices = set((load_config.device_map or {}).values())
    quantizer = load_config.hf_quantizer
    is_an_adapter = expected_keys is not None  # for a model that is loaded already
    if len(devices) != 1 or is_an_adapter or not checkpoint_files:
        return None
    card = torch.device(devices.pop())
    if card.type != "cuda" or (quantizer and quantizer.pre_quantized):
        return None
    in_files = _dtypes_in(checkpoint_files)
    changed = {}
    for name, weight in model.named_parameters():
        if quantizer and quantizer.param_needs_quantization(model, name):
            # A quantizer that does not know its size, as HQQ's, gives the present one.
            counts = quantizer.param_element_size(model, name, weight) < weight.itemsize
        else:
            counts = weight.dtype not in in_files
        if counts:
            changed[name] = card
    return Coming(model, card, _library.get_total_byte_count(model, changed, quantizer)[card])


def _dtypes_in(files: list[str]) -> set[torch.dtype]:
    """Only a safetensors file can be a weight's place, and only its header is read here."""
    return {
        tensor.dtype
        for file in files
        if str(file).endswith(".safetensors")
        for tensor in _library.load_state_dict(file, map_location="meta").values()
    }

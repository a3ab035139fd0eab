"""What can be told of a model from its modules."""

from __future__ import annotations

from collections.abc import Iterable

from torch import nn

from jupyter_gpu.fitting.utils import internals

_SHARDING = {
    "FullyShardedDataParallel": "FSDP",
    "FSDPModule": "FSDP",
    "DeepSpeedEngine": "DeepSpeed",
    "PipelineEngine": "DeepSpeed",
}


def sharded_by(model: nn.Module) -> str | None:
    for module in model.modules():
        for kind in type(module).__mro__:
            if kind.__name__ in _SHARDING:
                return _SHARDING[kind.__name__]
    for weight in model.parameters():
        if type(weight).__name__ == "DTensor" or hasattr(weight, "ds_id"):
            return "FSDP or DeepSpeed"
    return None


def is_time_major(model: nn.Module) -> bool:
    """Whether a layer of it takes the samples in the second dimension."""
    return any(vars(module).get("batch_first") is False for module in model.modules())


def use_batch_statistics(models: Iterable[nn.Module]) -> bool:
    modules = (module for model in models for module in model.modules())
    return any(map(internals.uses_batch_statistics, modules))


def drops_out(model: nn.Module) -> bool:
    """Whether it has a dropout layer that is at work."""
    layers = (layer for layer in model.modules() if "Dropout" in type(layer).__name__)
    return any(layer.training and getattr(layer, "p", 1) for layer in layers)


def drops_out_in_a_kernel(model: nn.Module) -> bool:
    """Whether it has attention or an RNN with dropout, as far as their names tell."""
    for layer in model.modules():
        if layer.training and (
            isinstance(layer, nn.RNNBase) or "Attention" in type(layer).__name__
        ):
            rates = [value for name, value in vars(layer).items() if "dropout" in name]
            if any(type(rate) is float and rate for rate in rates) or drops_out(layer):
                return True
    return False


def trained_bytes(models: Iterable[nn.Module]) -> int:
    weights = {weight for model in models for weight in model.parameters()}
    return sum(weight.numel() * weight.itemsize for weight in weights if weight.requires_grad)


def has_only_code_of(model: nn.Module, libraries: tuple[str, ...]) -> bool:
    """Whether its classes, its hooks and any methods of its own all come from these packages."""
    code: list[object] = [hook for hooks in internals.global_hooks() for hook in hooks.values()]
    for module in model.modules():
        code.append(type(module))
        code.append(module.forward)
        code += [hook for hooks in internals.hooks_of(module) for hook in hooks.values()]
    homes = (getattr(getattr(each, "func", each), "__module__", None) or "" for each in code)
    return all(home.partition(".")[0] in libraries for home in homes)

"""Runs a `_foreach_` or `_fused_` operator on one tensor of its lists at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jupyter_gpu.fitting.operators import Operator


def one_at_a_time(
    run: Callable[[Any, dict[str, Any]], Any], operator: Operator, args: Any, kwargs: dict[str, Any]
) -> Any:
    """`run` takes the arguments of one such call."""
    count = len(args[0])

    def part(name: str, value: Any, index: int) -> Any:
        listed = isinstance(value, list | tuple) or (name == "scalars" and value is not None)
        return value[index : index + 1] if listed and len(value) == count else value

    parts = [
        run(
            tuple(part(name, x, index) for name, x in zip(operator.arguments, args, strict=False)),
            {name: part(name, value, index) for name, value in kwargs.items()},
        )
        for index in range(count)
    ]
    return None if parts[0] is None else [tensor for each in parts for tensor in each]

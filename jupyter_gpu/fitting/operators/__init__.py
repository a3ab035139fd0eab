"""What is known about each of PyTorch's operators: along which dimensions it works entry by entry.

An `Axis` of an operator names one dimension in some of its operands and in its results. Cut those
operands anywhere along it, leave the others whole, and the results are the pieces of the whole
result, or terms that add up to it. `mm(a, b)` has three:

    rows of a      -> rows of the result
    columns of b   -> columns of the result
    columns of a and rows of b -> a sum

That one fact serves twice. `planning` follows the samples from axis to axis, and `paging`
runs an operator that is too large along one of them. An operator that is not in the table has no
axis, so a gap in it costs time and never correctness. Each family of operators has a file,
whose rules enter the table as it is imported.
"""

from jupyter_gpu.fitting.operators import (  # noqa: F401
    dimensions,
    entries,
    indexing,
    layers,
    products,
    quantized,
)
from jupyter_gpu.fitting.operators.calls import (
    OPERATORS,
    Operator,
    bytes_of_results,
    call_with,
    device_of,
    extent_in_bytes,
    flat_tensors,
    is_for_a_subclass,
    named_tensors,
    on_meta,
    operator_of,
    results_in,
    view_without_data,
    without_data,
)
from jupyter_gpu.fitting.operators.normalization import BATCHNORM
from jupyter_gpu.fitting.operators.table import PRIVATE, SUMMED, Axis, Use, axes, is_foreign, rule

__all__ = [
    "BATCHNORM",
    "OPERATORS",
    "PRIVATE",
    "SUMMED",
    "Axis",
    "Operator",
    "Use",
    "axes",
    "bytes_of_results",
    "call_with",
    "device_of",
    "extent_in_bytes",
    "flat_tensors",
    "is_for_a_subclass",
    "is_foreign",
    "named_tensors",
    "on_meta",
    "operator_of",
    "results_in",
    "rule",
    "view_without_data",
    "without_data",
]

"""Small summaries of an output, by which a second run is compared with the first."""

from __future__ import annotations

import torch
from torch import Tensor

from jupyter_gpu.fitting.batching.chunk import Chunk
from jupyter_gpu.fitting.batching.spec import OutDim


def fingerprint(output: Tensor, out_dim: OutDim, chunk: Chunk) -> Tensor:
    """For each sample, a few of its values and its sum, at a cost that does not matter."""
    output = output.detach()
    # Named, or else autocast would choose it in the forward and not in the backward.
    wide = torch.promote_types(output.dtype, torch.float32)
    if not isinstance(out_dim, int):
        return output.sum(dtype=wide).reshape(1, 1)
    table = output.unflatten(out_dim, (chunk.size, -1)).movedim(out_dim, 0)
    sums = table.sum(tuple(range(1, table.dim())), dtype=wide).unsqueeze(1)
    corner = table[(slice(None), *[slice(-1, None)] * (table.dim() - 2), slice(0, 8))]
    return torch.cat([sums / table[0].numel() ** 0.5, corner.reshape(chunk.size, -1).to(wide)], 1)

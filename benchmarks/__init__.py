"""The benchmarks: see docs/performance.md."""

import tests  # noqa: F401  plugs in the simulated card where that is inherited, ahead of torch

"""The cards as this process sees them, and why there may be none."""

from __future__ import annotations

import os
import platform
import sys
from dataclasses import replace

from jupyter_gpu.monitor import nvml, torch_counters, visibility
from jupyter_gpu.monitor.readings import Gpu


def read_gpus() -> tuple[Gpu, ...]:
    """NVML's readings, with what this process can see and what its torch holds."""
    gpus = nvml.gpus()
    if not gpus:
        return ()
    return tuple(_with_torch(gpu) for gpu in visibility.annotate(gpus, torch_counters.uuids()))


def _with_torch(gpu: Gpu) -> Gpu:
    own = None if gpu.cuda_index is None else torch_counters.read(gpu.cuda_index)
    if own is None:
        return gpu
    return replace(gpu, tensors=own.tensors, cache=own.cache, tensors_peak=own.tensors_peak)


def free_before_spilling(cuda_index: int) -> int | None:
    """The card's own free bytes, if its driver would go on in system RAM rather than fail."""
    spilling = [gpu for gpu in read_gpus() if gpu.wddm and gpu.cuda_index == cuda_index]
    return spilling[0].memory_free if spilling else None


def on_colab() -> bool:
    return "google.colab" in sys.modules or "COLAB_RELEASE_TAG" in os.environ


def on_kaggle() -> bool:
    return "KAGGLE_KERNEL_RUN_TYPE" in os.environ


def why_no_gpu() -> str:
    """One line, for when `read_gpus` finds nothing."""
    problem = nvml.problem()
    kind = problem.kind if problem else None
    if kind == "mismatch":
        return "No GPU: the NVIDIA driver was upgraded and awaits a reboot."
    if kind == "no permission":
        return "No GPU: this user may not open the NVIDIA devices. Check with nvidia-smi."
    if kind == "forked":
        return "No GPU readings: NVML cannot be used in a forked process."
    if problem and kind == "other":
        return f"No GPU: the NVIDIA driver failed ({problem.detail}). Check with nvidia-smi."
    if on_kaggle():  # first, since Kaggle's image is built on Colab's
        return "No GPU in this Kaggle session: choose one under Settings > Accelerator."
    if on_colab():
        return "No GPU in this Colab runtime: choose one under Runtime > Change runtime type."
    if kind == "no driver":
        return "No GPU: the NVIDIA driver is installed but not loaded. Check with nvidia-smi."
    if kind is None:
        return "No GPU: the NVIDIA driver is running but finds no card."
    if torch_counters.started():
        return "No GPU readings: torch uses a GPU, but NVIDIA's NVML library is not installed."
    if platform.system() == "Darwin":
        return "No NVIDIA GPU: macOS has no NVIDIA driver."
    also = ", and this torch is a CPU-only build" if torch_is_cpu_only() else ""
    return f"No GPU: no NVIDIA driver is installed{also}."


def torch_is_cpu_only() -> bool:
    """Answers without importing torch."""
    version = getattr(sys.modules.get("torch"), "version", None)
    if version is not None:
        return not any(getattr(version, name, None) for name in ("cuda", "hip", "xpu"))
    from importlib import metadata

    try:
        release = metadata.version("torch")
    except metadata.PackageNotFoundError:
        return False
    # PyPI's wheels for Windows have no CUDA and no tag to say so. Conda's have no tag either way.
    from_pypi = "+" not in release and not os.path.isdir(os.path.join(sys.prefix, "conda-meta"))
    return release.endswith("+cpu") or (from_pypi and platform.system() == "Windows")

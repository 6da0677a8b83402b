"""What the benchmarks share: how timings are summarised, and whether PyTorch can take part."""

from importlib.util import find_spec

import numpy as np


def summary(milliseconds):
    low, median, high = np.quantile(milliseconds, [0.1, 0.5, 0.9]).tolist()
    return {"median_ms": median, "p10_ms": low, "p90_ms": high, "repeats": len(milliseconds)}


def is_emulated(backend):
    return backend.description.startswith("Emulated")


def torch_for(backend):
    """PyTorch, if it is installed and can run on the same device."""
    if is_emulated(backend) or not find_spec("torch"):
        return None
    import torch

    return torch if backend.name == "cpu" or torch.cuda.is_available() else None


def heading(backend):
    """What a benchmark ran on."""
    torch = torch_for(backend)
    return {
        "device": backend.description,
        "dtype": backend.default_dtype.name,
        "emulated": is_emulated(backend),
        "torch": torch and torch.__version__,
    }

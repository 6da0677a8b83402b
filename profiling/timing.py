"""What the benchmarks share: their clocks, how timings are summarised, and whether PyTorch can take part."""

import json
from importlib.util import find_spec

import numpy as np

from gpudrop.backend.dtypes import FLOAT32
from gpudrop.runs.environment import environment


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


def show(backend, rows, line, *, as_json):
    """Print what a benchmark runs on, and its rows as they come or else as one JSON object."""
    torch = torch_for(backend)
    heading = {
        "device": backend.description,
        "dtype": backend.default_dtype.name,
        "emulated": is_emulated(backend),
        "torch": torch and torch.__version__,
    }
    if backend.name == "cpu":  # the instruction sets decide much of a ratio
        ours = environment(backend)
        heading |= {"BLAS": ours["BLAS"], "SIMD": ours["SIMD"]}
        heading["ATen"] = torch and torch.backends.cpu.get_cpu_capability()
    if as_json:
        print(json.dumps(heading | {"rows": list(rows)}))
        return
    print(", ".join(f"{key}: {value}" for key, value in heading.items()))
    for row in rows:
        print(line(row), flush=True)


class Clock:
    """On a GPU, work is timed behind large copies: they empty the cache, and hide the time that launching takes."""

    def __init__(self, backend):
        self.backend = backend
        size = 0 if backend.card is None else 2**10 if is_emulated(backend) else 2**26
        self._ballast = [backend.reserve((size,), FLOAT32) for _ in range(2)]

    def span(self, work):
        """Runs `work`, and returns a call that gives its milliseconds."""
        for _ in range(4):
            self.backend.copy(*self._ballast)
        return self.backend.timed(work)

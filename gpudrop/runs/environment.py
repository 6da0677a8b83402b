"""What decides a run's bits apart from its settings and its data: the device, and the code that runs on it."""

import platform

import numpy as np
from threadpoolctl import threadpool_info

from gpudrop.backend.base import Backend
from gpudrop.backend.cuda.backend import CudaBackend
from gpudrop.checkpoints.record import Environment
from gpudrop.selfcheck.check import facts
from gpudrop.version import __version__

# Raise a backend's revision with any change that moves a bit of a run on it. Stored runs then ask before they go on.
ARITHMETIC = {"cpu": 1, "cuda": 3}


def environment(backend: Backend) -> Environment:
    shared = {
        "gpudrop": __version__,
        "system": f"{platform.system()} {platform.machine()}",
        "backend": backend.name,
        "arithmetic": f"revision {ARITHMETIC[backend.name]}",
        "device": backend.description,
    }
    if isinstance(backend, CudaBackend):
        found = facts(backend)
        return shared | {library: found[library] for library in ("CuPy", "NVRTC", "cuBLAS")}
    return shared | _numpy()


def _numpy() -> Environment:
    """NumPy and its BLAS each choose their code by what the processor can do."""
    built = np.show_config("dicts")
    blas, simd = built["Build Dependencies"]["blas"], built["SIMD Extensions"]
    kernels = {pool.get("architecture") for pool in threadpool_info()} - {None}
    return {
        "NumPy": np.__version__,
        "BLAS": " ".join([blas["name"], blas["version"], *sorted(kernels)]),
        "SIMD": " ".join([*simd.get("baseline", []), *simd.get("found", [])]),
    }

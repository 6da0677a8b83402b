"""What decides a run's bits apart from its recipe: the device, and the code that runs on it. All ranks must agree."""

import platform
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from threadpoolctl import threadpool_info

from gpudrop.backend.base import Backend
from gpudrop.backend.cuda.backend import CudaBackend
from gpudrop.base.errors import DeviceError
from gpudrop.base.records import differences
from gpudrop.checkpoints.record import Environment
from gpudrop.selfcheck.check import facts, require_sound_kernels
from gpudrop.training.spec import JobSpec
from gpudrop.version import __version__

if TYPE_CHECKING:
    from gpudrop.parallel.world import World

# Raise a backend's revision with any change that moves a bit of a run on it. Stored runs then ask before they go on.
ARITHMETIC = {"cpu": 3, "cuda": 4}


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


def survey(ranks: "World | None", backend: Backend, spec: JobSpec) -> int | None:
    """Check that each rank is sound and just like rank 0. Return the free bytes of the fullest card, if any."""
    if ranks is None:
        return _check(backend, spec)
    theirs = partial(_survey_elsewhere, backend.name, spec)
    return ranks.call(theirs, partial(_survey, ranks, backend, spec))


def _survey_elsewhere(device: str, spec: JobSpec, ranks: "World") -> None:
    _survey(ranks, ranks.backend(device), spec)


def _survey(ranks: "World", backend: Backend, spec: JobSpec) -> int | None:
    ranks.link(backend)  # first, since NCCL takes memory for each peer
    first, *others = ranks.meet("the environments", environment(backend))
    for rank, other in enumerate(others, 1):
        for name, ours, theirs in differences(first, other):
            raise DeviceError(
                f"process 0 has {name} {ours} and process {rank} has {theirs}, which would give slightly "
                "different results; use machines of one kind, with the same versions"
            )
    rooms = ranks.meet("the free memory", _check(backend, spec))
    return min((room for room in rooms if room is not None), default=None)


def _check(backend: Backend, spec: JobSpec) -> int | None:
    require_sound_kernels(
        backend,
        backend.dtype(spec.dtype),
        spec.model,
        muon=spec.uses_muon,
        drops_attention=bool(spec.dropout.attention),
    )
    if isinstance(backend, CudaBackend):
        return backend.room()
    return None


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

"""Looking over the devices before a run: each rank must be sound, and just like rank 0."""

from functools import partial
from typing import TYPE_CHECKING

from gpudrop.backend.base import Backend
from gpudrop.backend.cuda.backend import CudaBackend
from gpudrop.base.errors import DeviceError
from gpudrop.base.records import differences
from gpudrop.runs.environment import environment
from gpudrop.selfcheck.check import require_sound_kernels
from gpudrop.training.spec import JobSpec

if TYPE_CHECKING:
    from gpudrop.parallel.world import World


def survey(ranks: "World | None", backend: Backend, spec: JobSpec) -> int | None:
    """Return the bytes that are free on the fullest card, or None on the CPU."""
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
                f"rank 0 has {name} {ours} and rank {rank} has {theirs}, which would give other bits; "
                "use like machines, with the same versions"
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
    return backend.room() if isinstance(backend, CudaBackend) else None

"""What a run asks of the host. Unlike a device's footprint, its peak here can only be estimated."""

from dataclasses import replace

from gpudrop.backend import dtypes
from gpudrop.backend.offload.parts import NO_PART
from gpudrop.memory.footprint import footprint, state_parts
from gpudrop.training.spec import JobSpec

_PROCESS = 110 * 2**20  # Python, NumPy, BLAS's buffers and the report's picture


def snapshot_bytes(spec: JobSpec) -> int:
    """The master weights, and all that the optimizer keeps."""
    moments = state_parts(replace(spec, ranks=1, cut=None, offload=NO_PART))["moments"]
    return sum(weight.size for weight in spec.model.changing.values()) * _itemsize(spec) + moments


def host_estimate(spec: JobSpec) -> int:
    """The peak resident memory of a run on the CPU, which comes while its largest tensor is saved. Data is extra."""
    return (
        _PROCESS
        + footprint(spec).peak
        + max(one.size for one in spec.model.weights.values()) * _itemsize(spec)
    )


def _itemsize(spec: JobSpec) -> int:
    return dtypes.wide(dtypes.parse(spec.dtype)).itemsize

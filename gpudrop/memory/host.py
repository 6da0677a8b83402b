"""What a run asks of the host. Unlike a device's footprint, its peak here can only be estimated."""

from gpudrop.backend import dtypes
from gpudrop.memory.footprint import Workload, footprint

_PROCESS = 110 * 2**20  # Python, NumPy, BLAS's buffers and the report's picture


def snapshot_bytes(work: Workload) -> int:
    """The master weights and two moments."""
    return 3 * work.config.parameter_count * dtypes.wide(dtypes.parse(work.dtype)).itemsize


def host_estimate(work: Workload) -> int:
    """The peak resident memory of a run on the CPU, which comes while a snapshot is copied out. Data is extra."""
    return _PROCESS + footprint(work).peak + snapshot_bytes(work)

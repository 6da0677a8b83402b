"""A pytest plugin for a machine without the `test` extra: it skips the tests whose needs are missing, and names them.

`profiling/gpu_check.py` loads it. `make test` does not, so that a missing package fails there.
"""

import os
from importlib.util import find_spec

import pytest

from gpudrop.backend.cuda import libraries
from gpudrop.base.errors import DeviceError

PACKAGES = {"elftools", "hypothesis", "mpi4py", "pyarrow", "tensorboard"}


class Module(pytest.Module):
    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            if isinstance(cause := error.__cause__, ModuleNotFoundError) and cause.name in PACKAGES:
                pytest.skip(f"needs {cause.name}")
            raise


def pytest_pycollect_makemodule(module_path, parent):
    return Module.from_parent(parent, path=module_path)


def pytest_runtest_setup(item):
    if not spans_gpus(item):
        return
    from tests.parallel.team import MPIEXEC

    skip_on_one_gpu()
    if not (find_spec("mpi4py") and os.path.exists(MPIEXEC)):
        pytest.skip("needs mpi4py and mpiexec")
    try:
        libraries.nccl()
    except DeviceError:
        pytest.skip("needs NCCL")


def spans_gpus(item):
    if item.get_closest_marker("two_gpus"):
        return True
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return item.path.parent.name == "parallel" and parameters.get("device") == "cuda"


def skip_on_one_gpu():
    if libraries.cupy().cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")

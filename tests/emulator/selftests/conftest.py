"""The emulator's own tests need it in their process, which a real GPU's tests cannot share."""

import numpy as np
import pytest

from tests import emulator

if emulator.installed() or not emulator.real_gpu_present():
    emulator.install()
else:
    collect_ignore_glob = ["test_*.py"]  # run them with: python -m tests.emulator pytest tests/emulator


@pytest.fixture(autouse=True)
def on_sm_86_with_no_fault_left_behind():
    with emulator.imitating("sm_86"):
        yield


@pytest.fixture
def stream():
    import cupy

    return cupy.cuda.Stream(non_blocking=True)


@pytest.fixture
def other():
    import cupy

    return cupy.cuda.Stream(non_blocking=True)


@pytest.fixture
def y():
    import cupy

    zeros = cupy.asarray(np.zeros(4, np.float32))
    emulator.settle()
    return zeros

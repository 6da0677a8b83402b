"""What NVIDIA's driver says of itself, which can be asked when CuPy is missing or does not start."""

import ctypes
import re
import subprocess
import sys
from typing import NamedTuple

NO_DRIVER = "no NVIDIA driver was found; if this machine has an NVIDIA card, install its driver"

_FIRST_RELEASE = {12: 525, 13: 580}  # that runs each major version of CUDA
FIRST_ARCH = {12: 60, 13: 75}
LAST_ARCH = 129  # of the newest family that the extras' NVRTC compiles for


class Driver(NamedTuple):
    release: str
    card: str  # the first one
    arch: int


def driver_loads() -> bool:
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True


def installed_driver() -> Driver | None:
    query = ["nvidia-smi", "--query-gpu=driver_version,name,compute_cap", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, timeout=20, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    found = re.match(r"(\d+[\d.]*), (.+), (\d+)\.(\d)", answer.decode(errors="replace"))
    return Driver(found[1], found[2], int(found[3] + found[4])) if found else None


def what_to_install() -> str:
    """The fix for libraries that are missing, or that do not suit this machine's driver and card."""
    driver = installed_driver()
    if driver is None:
        return (
            'from gpudrop\'s folder run `pip install ".[cuda13]"`, or `pip install ".[cuda12]"` if the driver '
            "is older than 580 or the card older than sm_75"
        )
    if driver.arch < FIRST_ARCH[12]:
        return f"the {driver.card} (sm_{driver.arch}) is older than sm_60, so use `--device cpu`"
    for cuda, other in ((13, 12), (12, 13)):
        if int(driver.release.split(".")[0]) >= _FIRST_RELEASE[cuda] and driver.arch >= FIRST_ARCH[cuda]:
            # Two builds of CuPy overwrite each other's files, so neither may stay.
            remove = f"pip uninstall -y cupy-cuda{other}x cupy-cuda{cuda}x"
            return f'from gpudrop\'s folder run `{remove}` and then `pip install ".[cuda{cuda}]"`'
    return f"update the NVIDIA driver from {driver.release} to {_FIRST_RELEASE[12]} or later"

"""What a card's results depend on, in words: the driver, the card, the libraries and gpudrop itself."""

from collections.abc import Callable

from gpudrop.backend.cuda import libraries
from gpudrop.backend.cuda.backend import CudaBackend
from gpudrop.backend.cuda.driver import installed_driver
from gpudrop.backend.cuda.gpu import cuda_version
from gpudrop.base.errors import DeviceError
from gpudrop.version import __version__

MISSING = "not found"


def facts(backend: CudaBackend | None) -> dict[str, str]:
    """Without a backend, whatever can still be found out."""
    driver = installed_driver()
    if backend is None:
        release = driver.release if driver else MISSING
        card = f"{driver.card} (sm_{driver.arch})" if driver else MISSING
        cublas = _probe(libraries.cublas_path)
    else:
        cuda = f"CUDA {cuda_version(backend.gpu.cupy.cuda.runtime.driverGetVersion())}"
        release = f"{driver.release}, for {cuda}" if driver else f"for {cuda}"
        card = f"{backend.description} at {backend.gpu.device.pci_bus_id}"
        number = backend.gpu.cublas.version
        cublas = f"{number // 10_000}.{number // 100 % 100}.{number % 100}"
    return {
        "gpudrop": __version__,
        "driver": release,
        "card": card,
        "CuPy": _probe(lambda: libraries.cupy().__version__),
        "NVRTC": _probe(lambda: "{}.{}".format(*libraries.nvrtc().getVersion())),
        "cuBLAS": cublas,
    }


def _probe(describe: Callable[[], str]) -> str:
    try:
        return describe()
    except DeviceError:
        return MISSING

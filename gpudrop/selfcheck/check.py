"""Holds a card's kernels to NumPy and to themselves, for the doctor and before a run, and remembers which passed."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from gpudrop.backend.base import Backend
from gpudrop.backend.cuda import compiler, libraries
from gpudrop.backend.cuda.backend import CudaBackend
from gpudrop.backend.cuda.driver import installed_driver
from gpudrop.backend.cuda.gpu import cuda_version
from gpudrop.backend.dtypes import BFLOAT16, FLOATS, DType
from gpudrop.backend.select import select, why_no_cuda
from gpudrop.base import disk
from gpudrop.base.errors import DeviceError, InputError, OutOfMemoryError
from gpudrop.data.read.files import Progress, unwatched
from gpudrop.model.architecture import Architecture
from gpudrop.model.state import State
from gpudrop.model.transformer import Attention
from gpudrop.selfcheck import suite
from gpudrop.selfcheck.case import Case
from gpudrop.version import __version__

_MISSING = "not found"


@dataclass(frozen=True)
class Diagnosis:
    """`facts` describes the driver, the card and the libraries. All is well if there are no `problems`."""

    facts: dict[str, str]
    passed: tuple[str, ...]  # the names of kernel forms
    problems: tuple[str, ...]


def doctor(*, all_forms: bool = False, progress: Progress | None = None) -> Diagnosis:
    """Check the kernels of the card's default dtype at head size 64 against NumPy and against a second run.

    `all_forms` checks every dtype and head size. `progress` is called with the cases done and their total.
    """
    reason = why_no_cuda()
    if reason:
        return Diagnosis(facts(None), (), (reason,))
    backend = select("cuda")
    assert isinstance(backend, CudaBackend)
    if all_forms:
        dtypes = [dtype for dtype in FLOATS.values() if dtype != BFLOAT16 or backend.card.has_bfloat16]
        cases = [case for dtype in dtypes for case in suite.all_cases(dtype, suite.every_head_size(dtype))]
    else:
        cases = list(suite.all_cases(backend.default_dtype, (suite.USUAL_HEAD_SIZE,)))
    checker = Checker(backend)
    passed, failures = checker.check(cases, progress or unwatched)
    return Diagnosis(checker.facts, tuple(sorted(passed)), tuple(failures))


def require_sound_kernels(
    backend: Backend, dtype: DType, model: Architecture, *, muon: bool = False, drops_attention: bool = False
) -> None:
    """Check whichever of a decoder's training kernels have yet to pass here, and refuse to go on if one fails."""
    if not isinstance(backend, CudaBackend):
        return
    checker = Checker(backend)
    configs = [layer.config for _, layer in model.outline.layers if isinstance(layer, Attention)]
    cases: list[Case] = []
    for head_size in sorted({config.head_layout.size for config in configs or [model.config]}):
        cases += suite.training_cases(dtype, head_size)
        if not model.config.is_plain or model.frozen or model.code:
            cases += suite.varied_cases(dtype, head_size)
        if drops_attention:
            cases += suite.dropped_attention_cases(dtype, head_size)
    if model.quantization is not None and model.quantization.kind == "int8":
        cases += suite.int8_cases(dtype)
    if model.code or any(isinstance(layer, State) for _, layer in model.outline.layers):
        cases += suite.recurrent_cases(dtype)
    if muon:
        cases += suite.muon_cases(dtype)
    if model.adapter is not None and model.adapter.dropout:
        cases += suite.dropped_adapter_cases(dtype, model.adapter.rank)
    due = [case for case in cases if not checker.has_passed(case)]
    failures = checker.check(due).failures
    if failures:
        raise DeviceError(
            f"the {backend.card.name} fails its self-check, so nothing was trained: {failures[0]}; "
            "`gpudrop doctor --all` shows whether another --dtype passes, and `--device cpu` needs no GPU"
        )


class Findings(NamedTuple):
    passed: set[str]
    failures: list[str]


class Checker:
    """A pass is an empty file. It holds for one card, driver, set of libraries, gpudrop and kernel sources."""

    def __init__(self, backend: CudaBackend) -> None:
        self.backend = backend
        self.facts = facts(backend)
        self._folder = compiler.cache_folder() / "passed" / compiler.digest(self.facts, compiler.sources())

    def has_passed(self, case: Case) -> bool:
        return all(self._mark(kernel).exists() for kernel in self._kernels(case))

    def check(self, cases: Sequence[Case], progress: Progress = unwatched) -> Findings:
        tried: set[str] = set()
        failed: set[str] = set()
        failures = []
        for done, case in enumerate(cases):
            progress(done, len(cases))
            kernels = self._kernels(case)
            tried.update(kernels)
            failure = self._failure(case)
            if failure:
                failed.update(kernels)
                failures.append(f"{', '.join(kernels)} failed on {failure}")
                for kernel in kernels:
                    disk.remove(self._mark(kernel))  # no power cut may bring an earlier pass back
        progress(len(cases), len(cases))
        with contextlib.suppress(OSError, InputError):  # a pass that is not kept is only earned again
            self._folder.mkdir(parents=True, exist_ok=True)
            for kernel in tried - failed:
                disk.append(self._mark(kernel), b"")
        return Findings(tried - failed, failures)

    def _failure(self, case: Case) -> str | None:
        try:
            first, second = case.run(self.backend), case.run(self.backend)
        except OutOfMemoryError:
            raise
        except DeviceError as error:
            return f"{case}: {error}"
        wrong = case.mismatch(first, case.run(select("cpu")))
        if wrong:
            return f"{wrong} as in NumPy"
        unsteady = case.mismatch(second, first, exact=True)
        if unsteady:
            return f"{unsteady} as in its first run"
        return None

    def _kernels(self, case: Case) -> list[str]:
        names = [launch.kernel.name for launch in case.launches(self.backend.card)]
        return list(dict.fromkeys(names)) or [f"cuBLAS in {case.dtype.name}"]

    def _mark(self, kernel: str) -> Path:
        return self._folder / compiler.digest(kernel)


def facts(backend: CudaBackend | None) -> dict[str, str]:
    """What a card's results depend on, in words. Without a backend, whatever can still be found out."""
    driver = installed_driver()
    release = card = _MISSING
    if backend is None:
        if driver:
            release, card = driver.release, f"{driver.card} (sm_{driver.arch})"
        cublas = _probe(libraries.cublas_path)
    else:
        release = f"for CUDA {cuda_version(backend.gpu.cupy.cuda.runtime.driverGetVersion())}"
        if driver:
            release = f"{driver.release}, {release}"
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
        return _MISSING

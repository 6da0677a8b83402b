"""Holds a card's kernels to NumPy and to themselves, and remembers which of them passed their latest check."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from gpudrop.backend.base import Backend
from gpudrop.backend.cuda import compiler
from gpudrop.backend.cuda.backend import CudaBackend
from gpudrop.backend.dtypes import DType
from gpudrop.backend.select import select
from gpudrop.base.errors import DeviceError, OutOfMemoryError
from gpudrop.data.progress import Progress
from gpudrop.model.architecture import Architecture
from gpudrop.selfcheck.case import Case
from gpudrop.selfcheck.facts import facts
from gpudrop.selfcheck.suite import (
    dropped_adapter_cases,
    dropped_attention_cases,
    muon_cases,
    training_cases,
    varied_cases,
)


class Findings(NamedTuple):
    passed: set[str]
    failures: list[str]


class Checker:
    """A pass is an empty file. It holds for one card, driver, set of libraries, gpudrop and kernel sources."""

    def __init__(self, backend: CudaBackend) -> None:
        self.backend, self.facts = backend, facts(backend)
        self._folder = compiler.cache_folder() / "passed" / compiler.digest(self.facts, compiler.sources())

    def has_passed(self, case: Case) -> bool:
        return all(self._mark(kernel).exists() for kernel in self._kernels(case))

    def check(self, cases: Sequence[Case], progress: Progress | None = None) -> Findings:
        tried: set[str] = set()
        failed: set[str] = set()
        failures = []
        for done, case in enumerate(cases):
            if progress:
                progress(done, len(cases))
            kernels = self._kernels(case)
            tried.update(kernels)
            if failure := self._failure(case):
                failed.update(kernels)
                failures.append(f"{', '.join(kernels)} failed on {failure}")
                for kernel in kernels:
                    self._mark(kernel).unlink(missing_ok=True)
        if progress:
            progress(len(cases), len(cases))
        with contextlib.suppress(OSError):  # a pass that is not kept is only earned again
            self._folder.mkdir(parents=True, exist_ok=True)
            for kernel in tried - failed:
                self._mark(kernel).touch()
        return Findings(tried - failed, failures)

    def _failure(self, case: Case) -> str | None:
        try:
            first, second = case.run(self.backend), case.run(self.backend)
        except OutOfMemoryError:
            raise
        except DeviceError as error:
            return f"{case}: {error}"
        if wrong := case.mismatch(first, case.run(select("cpu"))):
            return f"{wrong} as in NumPy"
        if unsteady := case.mismatch(second, first, exact=True):
            return f"{unsteady} as in its first run"
        return None

    def _kernels(self, case: Case) -> list[str]:
        names = [launch.kernel.name for launch in case.launches(self.backend.card)]
        return list(dict.fromkeys(names)) or [f"cuBLAS in {case.dtype.name}"]

    def _mark(self, kernel: str) -> Path:
        return self._folder / compiler.digest(kernel)


def require_sound_kernels(
    backend: Backend, dtype: DType, model: Architecture, *, muon: bool = False, drops_attention: bool = False
) -> None:
    """Check whichever of a decoder's training kernels have yet to pass here, and refuse to go on if one fails."""
    if not isinstance(backend, CudaBackend):
        return
    checker = Checker(backend)
    head_size, varied = model.config.head_layout.size, not model.config.is_plain or model.frozen or model.code
    cases = [*training_cases(dtype, head_size), *(varied_cases(dtype, head_size) if varied else ())]
    cases += muon_cases(dtype) if muon else ()
    cases += dropped_attention_cases(dtype, head_size) if drops_attention else ()
    if model.adapter is not None and model.adapter.dropout:
        cases += dropped_adapter_cases(dtype, model.adapter.rank)
    due = [case for case in cases if not checker.has_passed(case)]
    if failures := checker.check(due).failures:
        raise DeviceError(
            f"the {backend.card.name} fails its self-check, so nothing was trained: {failures[0]}; "
            "`gpudrop doctor --all` shows whether another --dtype passes, and `--device cpu` needs no GPU"
        )

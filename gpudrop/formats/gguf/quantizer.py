"""The kinds of GGUF file that llama.cpp's own program makes, from one of ours in 16 bits."""

import logging
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gpudrop.base import disk
from gpudrop.base.errors import InputError

PROGRAM = "llama-quantize"
OURS = ("q8_0", "q4_0")  # which need no program
THEIRS = (
    *(
        "q6_k",
        "q5_k_m",
        "q5_k_s",
        "q5_k",
        "q4_k_m",
        "q4_k_s",
        "q4_k",
        "q3_k_l",
        "q3_k_m",
        "q3_k_s",
        "q3_k",
        "q2_k",
    ),
    *("q5_1", "q5_0", "q4_1", "iq4_nl", "iq4_xs", "iq3_m", "iq3_s", "tq2_0", "tq1_0"),
)
_CALIBRATED = ("iq3_xs", "iq3_xxs", "q2_k_s", "iq2_m", "iq2_s", "iq2_xs", "iq2_xxs", "iq1_m", "iq1_s")
_FALLBACKS = re.compile(r"(\d+) of (\d+) tensor\(s\) required fallback")

_log = logging.getLogger(__name__)


def kind_named(asked: object) -> str:
    """llama.cpp spells them in capitals."""
    kind = str(asked).lower()
    if kind in _CALIBRATED:
        raise InputError(
            f"{kind} needs an importance matrix, which gpudrop does not make; export in float16, "
            f"and give that file to llama-imatrix and then to {PROGRAM}"
        )
    if kind not in (*OURS, *THEIRS):
        raise InputError(f"--quantize must be one of {', '.join((*OURS, *THEIRS))}, not {asked!r}")
    return kind


class Quantizer:
    """Making one shows that the program is there, that it starts, and that it knows the `kind`."""

    def __init__(self, kind: str) -> None:
        found = shutil.which(PROGRAM)
        if found is None:
            raise InputError(
                f"{kind} is made by llama.cpp's {PROGRAM}, which is not on the PATH; install it with "
                f"`conda install -c conda-forge llama.cpp`, or take {' or '.join(OURS)}, which need no program"
            )
        self._program, self._kind = os.path.abspath(found), kind.upper()
        usage = self._run("--help").stdout
        if "usage" not in usage:
            raise InputError(f"{found} does not start: {_last_lines(usage)}")
        if self._kind not in usage.split():
            raise InputError(f"{found} does not know {kind}; install a newer llama.cpp")

    @contextmanager
    def making(self, path: Path) -> Iterator[Path]:
        """A file to write, of which it then makes `path`.

        The program outlives an export that is killed. In a folder of its own it cannot touch a retry's files.
        """
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            source, made = Path(folder, "source.gguf"), Path(folder, "made.gguf")
            yield source
            ended = self._run(source.name, made.name, self._kind, folder=folder)
            if ended.returncode:
                raise InputError(
                    f"{PROGRAM} failed with status {ended.returncode}: {_last_lines(ended.stdout)}"
                )
            disk.set_aside(made, path)
        fallbacks = _FALLBACKS.search(ended.stdout)
        if fallbacks:
            _log.warning(
                "%s of the %s tensors take more bits than %s gives, as the length "
                "of their rows is not a multiple of 256",
                *(*fallbacks.groups(), self._kind.lower()),
            )

    def _run(self, *words: str, folder: str | None = None) -> subprocess.CompletedProcess[str]:
        try:
            return subprocess.run(
                [self._program, *words],
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
            )
        except OSError as error:
            raise InputError(f"{self._program} does not start: {error.strerror or error}") from error


def _last_lines(output: str) -> str:
    """The cause, and the line that follows it."""
    return " ".join(" ".join(output.strip().splitlines()[-2:]).split())

"""python -m profiling.preparation [TOKENIZER...]: time and memory of reading data, for docs/internals/data.md."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from gpudrop.data.read.text import python_manual
from profiling.memory import markdown

MEGABYTES = (1, 40, 400)  # the first shows what does not depend on the data
TRAIN = "-m gpudrop train --model bridge --context 64 --steps 1 --eval-every 0 --device cpu"


def write_words(path, megabytes):
    words, random = np.array("".join(python_manual()).split(), object), np.random.default_rng(0)
    with path.open("wb") as file:
        while file.tell() < megabytes * 2**20:
            file.write(f"{' '.join(random.choice(words, 2**14))} ".encode())


def measure(data, tokenizer):
    """The seconds, processor seconds and peak megabytes of a process that starts with an empty store."""
    with tempfile.TemporaryDirectory() as folder:
        command = [
            sys.executable,
            *TRAIN.split(),
            data,
            "--tokenizer",
            tokenizer,
            "--out",
            Path(folder, "run"),
        ]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        began = time.perf_counter()
        with subprocess.Popen(command, env=os.environ | {"XDG_CACHE_HOME": folder}, **quiet) as process:
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise subprocess.CalledProcessError(status, command)
        return time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 2**10


def rows(tokenizers):
    yield "`--tokenizer`", "Text, MB", "Seconds", "Processor seconds", "Peak memory, MB"
    with tempfile.TemporaryDirectory() as folder:
        for megabytes in MEGABYTES:
            write_words(Path(folder, f"{megabytes}.txt"), megabytes)
        for tokenizer in tokenizers:
            for megabytes in MEGABYTES:
                wall, processor, peak = measure(Path(folder, f"{megabytes}.txt"), tokenizer)
                yield f"`{tokenizer}`", str(megabytes), f"{wall:.1f}", f"{processor:.1f}", f"{peak:.0f}"


if __name__ == "__main__":
    if sys.platform != "linux":
        sys.exit("This reads a process's peak memory as Linux reports it.")
    print(markdown(rows(sys.argv[1:] or ["bytes", "bpe"])))

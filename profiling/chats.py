"""python -m profiling.chats [--tokenizer NAME]: the figures of chats in docs/internals/data.md.

With `--against FOLDER`, it compares this checkout with another on `--chats` chats.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from gpudrop.data.corpus import Corpus
from gpudrop.data.packing import windows_of
from gpudrop.data.read.text import python_manual
from gpudrop.data.tokenize.tokenizer import of_bytes
from profiling.memory import markdown

MEGABYTES = (1, 10, 100)  # the first shows what does not depend on the data
OUT_OF_BOUNDS = (
    '{{ "x " * 15000000 }}',
    '{{ "x" * 3000000000 }}',
    "{% for a in range(100000) %}{% for b in range(100000) %}{% endfor %}{% endfor %}",
    "{% for a in range(100000) %}{% for b in range(100000) %}{{ b }}{% endfor %}{% endfor %}",
)


def write_chats(path, megabytes=math.inf, count=math.inf):
    """One to four questions each, of 5 to 40 words, with answers of 20 to 150."""
    words, random = np.array("".join(python_manual()).split(), object), np.random.default_rng(0)

    def said(role, least, most):
        return {"role": role, "content": " ".join(random.choice(words, random.integers(least, most + 1)))}

    with path.open("w") as file:
        while file.tell() < megabytes * 2**20 and count:
            count -= 1
            pairs = [(said("user", 5, 40), said("assistant", 20, 150)) for _ in range(random.integers(1, 5))]
            print(json.dumps({"messages": [message for pair in pairs for message in pair]}), file=file)
    return path


def measure(data, tokenizer, status=0, checkout=None):
    """The seconds, processor seconds and peak megabytes of `gpudrop data` and its processes, with an empty store."""
    command = [sys.executable, "-m", "gpudrop", "data", data, "--tokenizer", tokenizer, "--context", "2048"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with tempfile.TemporaryDirectory() as cache:
        # The Hub's files stay where they are.
        hub = os.environ.get(
            "HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface"))
        )
        environment = os.environ | {"XDG_CACHE_HOME": cache, "HF_HOME": hub}
        began, before, peak = time.perf_counter(), sum(os.times()[2:4]), 0
        with psutil.Popen(command, env=environment, cwd=checkout, **quiet) as process:
            while process.poll() is None:
                with suppress(psutil.NoSuchProcess):
                    # A child that has yet to load its own program shows its parent's memory.
                    children = (one for one in process.children() if "data" not in one.cmdline())
                    peak = max(peak, sum(one.memory_info().rss for one in (process, *children)))
                time.sleep(0.02)
    if process.returncode != status:
        raise subprocess.CalledProcessError(process.returncode, command)
    return f"{time.perf_counter() - began:.1f}", f"{sum(os.times()[2:4]) - before:.1f}", f"{peak / 2**20:.0f}"


def costs(folder, tokenizer, sizes):
    yield "Chats, MB", "Seconds", "Processor seconds", "Peak memory, MB"
    for megabytes in sizes:
        yield f"{megabytes:g}", *measure(write_chats(folder / "chats.jsonl", megabytes), tokenizer)


def compared(folder, tokenizer, count, other):
    yield f"{count:,} chats", "Seconds", "Processor seconds", "Peak memory, MB"
    data = write_chats(folder / "chats.jsonl", count=count)
    yield "The other checkout", *measure(data, tokenizer, checkout=other)
    yield "This one", *measure(data, tokenizer)


def refusals(folder):
    yield "Template", "Seconds", "Processor seconds", "Peak memory, MB"
    data = write_chats(folder / "chats.jsonl", 1)
    (folder / "tokenizer.json").write_text(of_bytes([]), "utf-8")
    for template in OUT_OF_BOUNDS:
        (folder / "chat_template.jinja").write_text(template)
        yield f"`{template}`", *measure(data, folder, status=2)


def paddings():
    yield "Examples of 50 to 800 tokens", "Padding"
    for count in (1_000, 100_000):
        ends = np.cumsum(np.random.default_rng(0).integers(50, 801, count))
        corpus = Corpus(np.zeros(ends[-1], np.uint8), np.append(0, ends[:-1]), np.ones(ends[-1], bool))
        yield f"{count:,}", f"{windows_of(corpus, 2048).padding:.2%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--megabytes", type=float, nargs="+", default=MEGABYTES)
    parser.add_argument("--against", type=Path)
    parser.add_argument("--chats", type=int, default=100_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if options.against:
            print(markdown(compared(Path(name), options.tokenizer, options.chats, options.against)))
            return
        for table in (
            paddings(),
            refusals(Path(name)),
            costs(Path(name), options.tokenizer, options.megabytes),
        ):
            print(markdown(table), end="\n\n", flush=True)


if __name__ == "__main__":
    main()

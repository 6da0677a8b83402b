"""python -m profiling.fine_tune [--toy]: the main job on the card, from a file of chats to an answer, as JSON.

QLoRA with dropout teaches a model of SmolLM2-135M's shape one answer. Its weights are random, so nothing is
downloaded. The run is stopped, resumed under another `--recompute` and asked, each by a command in a process of its
own. An unbroken run must have the same bits, and shows which kernels were launched.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import gpudrop as gd
from gpudrop.backend.base import Backend
from gpudrop.backend.cuda.attention import PASSES
from gpudrop.backend.cuda.device import C_TYPES, Kernel
from gpudrop.backend.select import select
from gpudrop.data.tokenize.tokenizer import of_bytes
from profiling.timing import is_emulated
from profiling.workload import WORKLOADS

ANSWER, END = "Yes", "<|end|>"
TEMPLATE = (
    "{% for message in messages %}{{ message.role[0] }}:{{ message.content }}" + END + "{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
QLORA = {"lora": 16, "quantize": "nf4", "dropout": 0.1, "attention_dropout": 0.1, "lora_dropout": 0.05}
REAL = WORKLOADS["smollm2-135m"].config, {"context": 512, "batch": 2, "every": 2, "steps": 60, "lr": 1e-3}
TOY = replace(WORKLOADS["toy"].config, layers=2, context=32), {"batch": 1, "steps": 24, "lr": 1e-2}
_TENSOR_CORES = 75  # the first architecture that has the tuned attention


class Witness(gd.Callback):
    """Of a run's updates, and so not of the check before them, which launches every kernel."""

    def __init__(self, backend: Backend) -> None:
        self.backend, self._launch = backend, backend.gpu.launch
        self.launches: Counter[str] = Counter()
        self.losses: list[float] = []
        self.graph_kernels = 0

    def launch(self, kernel: Kernel, *arguments: Any, **options: Any) -> None:
        self.launches[kernel.name] += 1
        self._launch(kernel, *arguments, **options)

    def on_start(self, run: gd.Run, step: int) -> None:
        self.launches.clear()

    def on_update(self, metrics: gd.Metrics) -> None:
        self.losses.append(metrics.loss)
        self.graph_kernels = self.backend.graphs.kernels


def write_base(config: gd.DecoderConfig, folder: Path) -> Path:
    """As an instruct model comes from the Hub, but with a token for each byte."""
    config = replace(config, vocab_size=max(config.vocab_size, 257))
    gd.Decoder(config, seed=1, device="cpu").save(folder / "saved")
    base = gd.export(folder / "saved", folder / "base", dtype="bfloat16", device="cpu")
    (base / "tokenizer.json").write_text(of_bytes([END]), "utf-8")
    (base / "tokenizer_config.json").write_text(json.dumps({"eos_token": END, "chat_template": TEMPLATE}))
    return base


def write_chats(path: Path) -> Path:
    with path.open("w", encoding="utf-8") as file:
        for number in range(1, 2000):
            turns = [{"role": "user", "content": f"{number}>0?"}, {"role": "assistant", "content": ANSWER}]
            print(json.dumps({"messages": turns}), file=file)
    return path


def command(backend: Backend, *words: object, message: str = "", **flags: object) -> str:
    """What a command of gpudrop's prints, given the message through a pipe."""
    line = [sys.executable, "-m", "gpudrop", *map(str, words)]
    if is_emulated(backend):
        line.insert(2, "tests.emulator")
    line += [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
    done = subprocess.run(line, input=message, capture_output=True, encoding="utf-8", errors="replace")
    if done.returncode:
        raise SystemExit(f"`gpudrop {words[0]}` failed:\n{done.stderr.strip()}")
    return done.stdout.strip()


def check_kernels(launched: Iterable[str], c_type: str, arch: int) -> None:
    """`launched` names their forms. The first parameter is the dtype, and attention's last is whether it drops."""
    forms = {}
    for name in launched:
        function, _, parameters = name.rstrip(">").partition("<")
        forms[function] = parameters.split(", ")
    tuned = ["dequantize"]
    if arch >= _TENSOR_CORES:
        tuned += PASSES
        if any(function.startswith("attention") for function in forms):
            raise SystemExit("the run fell back on the plain attention kernels")
    for function in tuned:
        if function not in forms or forms[function][0] != c_type:
            raise SystemExit(f"the run never launched {function} in {c_type}")
        if function in PASSES and forms[function][-1] != "1":
            raise SystemExit(f"the run launched {function} with no dropout")


def fine_tune(config: gd.DecoderConfig, sizes: Mapping[str, Any], folder: Path) -> dict[str, object]:
    backend, chats = select("cuda"), write_chats(folder / "chats.jsonl")
    settings = {"model": write_base(config, folder), "device": "cuda", "dtype": backend.default_dtype.name}
    settings |= {**QLORA, **sizes, "val_fraction": 0, "recompute": "none"}
    stopped, unbroken, blocks = folder / "stopped", folder / "unbroken", config.layers // 2

    command(backend, "train", chats, out=stopped, stop_after=sizes["steps"] // 2, **settings)
    command(backend, "resume", stopped, recompute=blocks)
    answer = command(
        backend, "chat", stopped, message="2026>0?\n", device="cuda", temperature=0, max_tokens=8
    )
    witness = Witness(backend)
    with patch.object(backend.gpu, "launch", witness.launch):
        gd.train(chats, out=unbroken, callbacks=[witness], **settings)

    comparison = gd.diff(stopped, unbroken)
    if not comparison.same:
        raise SystemExit(f"the resumed run is not the unbroken one: {comparison}")
    if "--recompute" not in {difference.name for difference in comparison.circumstances}:
        raise SystemExit("the run did not resume under another --recompute")
    check_kernels(witness.launches, C_TYPES[backend.default_dtype], backend.card.arch)
    if not witness.graph_kernels:
        raise SystemExit("the run ended with no graphs")
    if answer != ANSWER:
        raise SystemExit(f"it answers {answer!r} and not {ANSWER!r}, at a loss of {witness.losses[-1]:.2f}")
    return {
        "dtype": settings["dtype"],
        "recompute": blocks,
        "answer": answer,
        "losses": witness.losses,
        "kernels": sorted(witness.launches),
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m profiling.fine_tune")
    parser.add_argument("--toy", action="store_true")
    config, sizes = REAL
    if parser.parse_args().toy:
        config, sizes = TOY
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(fine_tune(config, sizes, Path(scratch))))


if __name__ == "__main__":
    main()

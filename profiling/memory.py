"""python -m profiling.memory adapters|activations|host|saving: the figures of docs/memory.md, as Markdown.

The first two are counted on the dry backend. `host` and `saving` measure real runs on the CPU, on Linux.
"""

import argparse
import os
import subprocess
import sys
import tempfile

import gpudrop as gd
from gpudrop.base.checks import NAMED_LEVELS
from gpudrop.dropout.policy import Policy
from gpudrop.memory.budget import DESIGN_CARD, GB, Budget
from gpudrop.memory.footprint import footprint
from gpudrop.model.architecture import Architecture
from gpudrop.training.spec import JobSpec
from profiling.shapes import MODELS

BUDGET = Budget.of(DESIGN_CARD).total  # whatever card this machine has
LAPTOP = gd.DecoderConfig.preset("laptop")
ADAPTED = {"Llama-3.2-1B": None, "Qwen3-1.7B": None, "Llama-3.2-3B": "nf4", "Qwen3-4B": "nf4"}
HOST_RUNS = (
    {"model": "tiny"},
    {"model": "tiny", "batch": 64, "context": 256},
    {"model": "laptop", "batch": 2, "every": 2},
    {"model": "laptop", "batch": 4, "recompute": "block"},
)


def workload(config, **changes):
    return JobSpec(
        model=Architecture(config),
        card=DESIGN_CARD,
        dtype="bfloat16",
        optimizer=gd.AdamW,
        dropout=Policy(0.1, 0),
        every=2,
        **changes,
    )


def adapters():
    yield ["Shape", "Parameters", "Base", "`--recompute`", "Peak"]
    for name, quantize in ADAPTED.items():
        plan = gd.plan(
            **MODELS[name], context=2048, lora=16, quantize=quantize, memory=BUDGET, offload="none"
        )
        peak = f"{plan.peak_bytes / GB:.2f} GB" + ", too much" * (not plan.fits)
        yield [
            name,
            f"{plan.parameters - plan.trainable:,}",
            quantize or "bfloat16",
            f"`{plan.recompute}`",
            peak,
        ]


def activations():
    yield ["`--recompute`", "Kept for backward", "Growth of the peak"]
    for level in NAMED_LEVELS:
        less, more = (footprint(workload(LAPTOP, batch=rows, recompute=level)) for rows in (8, 16))
        yield [f"`{level}`", *(f"{d // (8 * 512):,}" for d in (more.kept - less.kept, more.peak - less.peak))]


def host():
    yield ["Flags", "Estimate", "Measured", "Error"]
    for settings in HOST_RUNS:
        settings = {"tokenizer": "bytes", "device": "cpu", "steps": 2, "val_fraction": 0.01} | settings
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
        with tempfile.TemporaryDirectory() as folder:
            measured = peak_megabytes("-m", "gpudrop", "train", *flags, f"--out={folder}", "--stop-after=2")
        estimate = gd.plan(**settings).host_estimate_bytes / 2**20
        shown = " ".join(flags[4:]).replace("=", " ")
        yield [f"`{shown}`", f"{estimate:,.0f} MB", f"{measured:,.0f} MB", f"{estimate / measured - 1:+.0%}"]


def saving():
    model, train = (
        "HuggingFaceTB/SmolLM2-135M",
        "import gpudrop as gd, sys; gd.train(model=sys.argv[1], out=sys.argv[2], ",
    )
    train += "device='cpu', context=256, steps=2, val_fraction=0)"
    never_saves = "import gpudrop.runs.loop as loop; loop.Loop._save = lambda self: None; "
    yield ["SmolLM2-135M", "Peak"]
    with tempfile.TemporaryDirectory() as folder:
        for name, *words in (
            (
                "Training in rows of 256, with no snapshot",
                "-c",
                never_saves + train,
                model,
                f"{folder}/unsaved",
            ),
            ("The same with snapshots", "-c", train, model, f"{folder}/run"),
            ("`export` of that run", "-m", "gpudrop", "export", f"{folder}/run", f"{folder}/exported"),
        ):
            yield [name, f"{peak_megabytes(*words):,.0f} MB"]


def peak_megabytes(*words):
    """Of resident memory, in a new Python."""
    process = subprocess.Popen([sys.executable, *words], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"python {' '.join(words)} failed")
    return usage.ru_maxrss / 2**10


def markdown(rows):
    header, *body = rows
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body))


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m profiling.memory")
    figures = {function.__name__: function for function in (adapters, activations, host, saving)}
    parser.add_argument("figures", choices=figures)
    print(markdown(figures[parser.parse_args().figures]()))

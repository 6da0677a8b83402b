"""python -m profiling.memory table|adapters|activations|host|saving: the figures of docs/memory.md, as Markdown.

The first three are counted on the dry backend. `host` and `saving` measure real runs on the CPU, on Linux.
"""

import argparse
import bisect
import dataclasses
import os
import subprocess
import sys
import tempfile

import gpudrop as gd
from gpudrop.autograd.recording import RECOMPUTE
from gpudrop.dropout.policy import Policy
from gpudrop.memory.budget import DESIGN_CARD, GB, Budget
from gpudrop.memory.footprint import footprint
from gpudrop.model.architecture import Architecture
from gpudrop.training.spec import JobSpec
from profiling.shapes import MODELS

CARDS = (6, 8, 12, 24)
LAPTOP = gd.DecoderConfig.preset("laptop")
SMOL = gd.DecoderConfig(
    vocab_size=49_152, width=576, layers=30, heads=9, kv_heads=3, ffn_width=1536, context=2048
)
SHAPES = {
    "`laptop`": LAPTOP,
    "SmolLM2-135M": SMOL,
    "SmolLM2-135M, long": dataclasses.replace(SMOL, context=8192),
    "SmolLM2-360M": dataclasses.replace(SMOL, width=960, layers=32, heads=15, kv_heads=5, ffn_width=2560),
}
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


def most_rows(config, level, gigabytes):
    budget = Budget.of(DESIGN_CARD._replace(memory=gigabytes * GB))

    def too_many(rows):
        return budget.excess(footprint(workload(config, batch=rows, recompute=level))) is not None

    return bisect.bisect_left(range(1, 2**19 // config.context), True, key=too_many)


def table(shapes=SHAPES):
    yield ["Shape", "Parameters", "Context", *(f"{gigabytes} GB" for gigabytes in CARDS)]
    for name, config in shapes.items():
        rows = [[most_rows(config, level, gigabytes) for level in RECOMPUTE] for gigabytes in CARDS]
        yield [
            name,
            f"{config.parameter_count:,}",
            f"{config.context:,}",
            *(" / ".join(map(str, r)) for r in rows),
        ]


def adapters():
    yield ["Shape", "Parameters", "Base", "`--recompute`", "Peak"]
    for name, quantize in ADAPTED.items():
        plan = gd.plan(
            **MODELS[name], context=2048, lora=16, quantize=quantize, memory="6.75GB", offload="none"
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
    for level in RECOMPUTE:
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
    figures = {function.__name__: function for function in (table, adapters, activations, host, saving)}
    parser.add_argument("figures", choices=figures)
    print(markdown(figures[parser.parse_args().figures]()))

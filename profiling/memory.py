"""python -m profiling.memory adapters|activations|picture|host|saving: figures of memory, as Markdown.

They are those of docs/internals/planner.md, and `picture` draws docs/memory.png. The first three are counted on
the dry backend. `host` and `saving` measure real runs on the CPU, on Linux.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from matplotlib.figure import Figure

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
PICTURED = {
    "every weight": {"recompute": "none"},
    "--lora 16": {"lora": 16, "recompute": "none"},
    "--lora 16 --quantize int8": {"lora": 16, "quantize": "int8", "recompute": "none"},
    "--lora 16 --quantize nf4": {"lora": 16, "quantize": "nf4", "recompute": "none"},
    "the same, as train fits it\nby recomputing": {"lora": 16, "quantize": "nf4", "memory": BUDGET},
}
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


def picture(out=Path(__file__).parents[1] / "docs" / "memory.png"):
    job = MODELS["Qwen3-4B"] | {"context": 2048, "memory": "1000GB", "offload": "none"}
    plans = {name: gd.plan(**job | flags) for name, flags in PICTURED.items()}
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    axes = figure.subplots()
    ends = [0.0] * len(plans)
    for label, parts in {
        "weights": ["weights"],
        "gradients and optimizer": ["gradients", "moments"],
        "activations": ["activations"],
        "the rest": ["workspace", "kv_cache", "batch"],
    }.items():
        sizes = [sum(plan.parts[part] for part in parts) / GB for plan in plans.values()]
        bars = axes.barh(list(plans), sizes, left=ends, label=label)
        ends = [end + size for end, size in zip(ends, sizes, strict=True)]
    axes.bar_label(bars, [f"{end:.1f} GB" for end in ends], padding=6)
    axes.axvline(BUDGET / GB, color="black", linestyle="--", linewidth=1, label="an 8 GB card's budget")
    axes.set(title="Fine-tuning Qwen3-4B: counted by gpudrop plan", xlabel="GB", xlim=(0, 1.12 * max(ends)))
    axes.invert_yaxis()
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(out)
    yield ["Qwen3-4B", "Peak"]
    for name, plan in plans.items():
        yield [name.replace("\n", " "), f"{plan.peak_bytes / GB:.2f} GB"]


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
    figures = {function.__name__: function for function in (adapters, activations, picture, host, saving)}
    parser.add_argument("figures", choices=figures)
    print(markdown(figures[parser.parse_args().figures]()))

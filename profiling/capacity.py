"""python -m profiling.capacity cards|offload: what cards hold, as Markdown.

All is counted on the dry backend, and times are the planner's model. Nothing is measured.
"""

import argparse
import bisect
from dataclasses import replace

import gpudrop as gd
from gpudrop.memory.budget import DESIGN_CARD, GB, Budget
from gpudrop.memory.fitting import fit_same_bits
from profiling.memory import BUDGET, markdown
from profiling.shapes import MODELS, spec_of

CARDS = (6, 8, 12, 24)
QLORA = {"lora": 16, "quantize": "nf4"}
METHODS = {"Every weight": {}, "LoRA": {"lora": 16}, "QLoRA": QLORA}
HOSTS = {"none": 0, "28 GB": 28 * GB, "60 GB": 60 * GB}
# Each with its context and the host's budget in GB.
JOBS = [
    ("Llama-3.1-8B", QLORA, 2048, 16),
    ("Llama-3.1-8B", QLORA, 32_768, 28),
    ("Llama-3.1-8B", QLORA, 65_536, 60),
    ("SmolLM2-1.7B", {"tokens_per_update": 32_768}, 2048, 30),
    ("Llama-3.2-3B", {"tokens_per_update": 32_768}, 2048, 60),
]


def largest(method, gigabytes, host):
    """The last of the `MODELS` that trains in rows of 2,048 tokens."""
    card = DESIGN_CARD._replace(memory=DESIGN_CARD.memory + (gigabytes - 8) * GB)
    budget = replace(Budget.of(card), host=host)

    def is_too_large(name):
        spec = spec_of(**MODELS[name], **method, context=2048, recompute="block")
        return fit_same_bits(spec, budget, recompute=False, offload=True) is None

    return ["nothing", *MODELS][bisect.bisect_left(list(MODELS), True, key=is_too_large)]


def cards(methods=METHODS):
    yield ["Method", "Host memory", *(f"{gigabytes} GB" for gigabytes in CARDS)]
    for name, method in methods.items():
        for label, host in HOSTS.items():
            yield [name, label, *(largest(method, gigabytes, host) for gigabytes in CARDS)]


def plan_of(name, flags, context, host):
    return gd.plan(**MODELS[name], **flags, context=context, memory=BUDGET, host_memory=f"{host}GB")


def offload(jobs=JOBS):
    yield ["Work", "Context", "Batch", "`--offload`", "Card", "Host", "Moved in an update", "Waiting"]
    for name, flags, context, host in jobs:
        plan = plan_of(name, flags, context, host)
        yield [
            f"{name}, {'QLoRA' if flags == QLORA else 'every weight'}",
            f"{context:,}",
            f"{plan.every} x {plan.batch}",
            ", ".join(plan.offload),
            f"{plan.peak_bytes / GB:.1f} GB" + ", too much" * (not plan.fits),
            f"{plan.host_bytes / GB:.1f} GB",
            f"{plan.transfer_bytes / GB:,.0f} GB",
            f"{plan.modelled.waiting:.0%}",
        ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m profiling.capacity")
    figures = {function.__name__: function for function in (cards, offload)}
    parser.add_argument("figures", choices=figures)
    print(markdown(figures[parser.parse_args().figures]()))

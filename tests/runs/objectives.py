"""Small runs of DPO and GRPO."""

from pathlib import Path

import gpudrop as gd
from tests.data.tools import jsonl, write
from tests.formats.tools import write_base

PAIRS = [
    {"prompt": f"the {n}", "chosen": " the end" * (1 + n % 2), "rejected": f" {n}" + " so" * (n % 3)}
    for n in range(12)
]
PROMPTS = [{"prompt": f"the {n}" + " so" * (n % 3), "completion": "-", "least": 100 + n} for n in range(12)]
REWARDS = """
def reward_high(completion_ids, least, **others):
    return [sum(one > bar for one in ids) for ids, bar in zip(completion_ids, least)]

def reward_odd(completion_ids):
    return [None if ids[0] % 3 == 0 else ids[0] % 2 / 2 for ids in completion_ids]
"""
COMMON = {"device": "cpu", "steps": 4, "every": 2, "lr": 0.01, "val_fraction": 0.2, "eval_every": 2}


def settings_of(kind, folder):
    """For `gd.train`, with the base, the data and any reward written to a folder."""
    folder = Path(folder)
    if not (folder / "base").exists():
        write_base(folder / "base", context=64)
    common = COMMON | {"model": folder / "base"}
    if kind == "dpo":
        return common | {"data": write(folder / "pairs.jsonl", jsonl(PAIRS))}
    own = {"reward": write(folder / "rewards.py", REWARDS), "generations": 3, "max_tokens": 3, "context": 24}
    return common | own | {"data": write(folder / "prompts.jsonl", jsonl(PROMPTS))}


def resumed(run, settings, **changes):
    return gd.resume(run, reward=settings.get("reward"), **changes)

"""The runs that earlier code is asked to store, and the files that they train on."""

import gzip
import json
from typing import NamedTuple

from tests.data.tools import PROSE, chat, jsonl, write
from tests.formats.tools import SCALING, write_base
from tests.released import history
from tests.runs import hybrids
from tests.runs.objectives import PAIRS, PROMPTS, REWARDS

# Heads of 32 take the tuned attention, and rows of 64 fill NF4's blocks.
SHAPE = {"width": 64, "layers": 2, "heads": 2, "kv_heads": 1, "ffn_width": 64, "head_size": 32}
# Its prompt ends in no space, so every release gives its chats the same tokens.
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}"
    "{{ '<s>a:' if add_generation_prompt }}"
)
COMMON = {"steps": 6, "eval_every": 2, "keep": 6, "val_fraction": 0.03, "batch": 2}
TEXT = {"data": "book.txt", "shape": SHAPE, "context": 32, "dropout": 0.1}
TUNING = {"data": "chats.jsonl", "model": "base", "context": 64, "lr": 1e-3}
OPTIONS = {
    "qkv_bias": True,
    "ffn_bias": True,
    "norm": "layer",
    "qk_norm": True,
    "post_norms": True,
    "activation": "gelu",
    "window": 8,
    "full_layers": [1],
    "logit_cap": 9.0,
}
RECORDS = {
    "data": ["first.jsonl", "second.jsonl.gz"],
    "text_field": "line",
    "val": "held-out.jsonl",
    "val_fraction": None,
    "steps": None,
    "epochs": 3,
}
TABLE = {"data": "table.csv", "prompt_field": "asked", "completion_field": "said", "encoding": "cp1252"}
NO_DEFAULTS = {"lr": 2e-3, "min_lr": 1e-3, "warmup": 5, "beta1": 0.8, "beta2": 0.9, "weight_decay": 0.3}
SCHEDULES = {"dropout": "1:0,6:0.2", "attention_dropout": "2:0.2,5:0", "embedding_dropout": "1:0.1,6:0.3"}
LONG_ROWS = {"data": "long.txt", "context": 4100, "batch": 1, "val_fraction": 0.01}  # of two tiles
SLIM = {"width": 8, "layers": 1, "heads": 1, "kv_heads": 1, "ffn_width": 8, "window": 16}
GRPO = {"data": "prompts.jsonl", "reward": "rewards.py", "generations": 3, "max_tokens": 3}
# By the release that first had them. `branch`, `tuned` and `killed` are no settings, but tell `program.py` what to do.
CASES = {
    "0.1.0": {
        "text": TEXT | {"every": 3, "lanes": 2},
        "float16": TEXT | {"dtype": "float16", "recompute": "cheap"},
        "chats": {"data": "chats.jsonl", "tokenizer": "bpe", "shape": SHAPE | {"vocab_size": 300}},
        "fine-tune": TUNING,
        "wide-head": TUNING | {"model": "wide-base", "context": 150},  # whose logits are taken in chunks
        "records": TEXT | RECORDS,
        "no-defaults": TEXT | NO_DEFAULTS | {"clip": 0.5, "seed": 7, "dtype": "float64", "val_fraction": 0},
        "killed": TEXT | {"killed": True, "save_every": 3, "eval_every": 3},
        "tuned-run": TEXT | {"tuned": {"shape": None, "lr": 1e-3, "tokens_per_update": 128}},
    },
    "0.2.0": {
        "lora": TUNING | {"lora": 8, "lora_alpha": 16, "lora_dropout": 0.1},
        "qlora": TUNING | {"lora": 8, "quantize": "nf4", "lora_targets": "query,value,down"},
        "muon": TEXT | {"optimizer": "muon", "momentum": 0.8, "schedule": "wsd"},
        "branch": TEXT | {"branch": {"lr": 3e-3, "batch": 3, "dropout": "1:0,6:0.2"}},
        "own-code": TEXT | {"code": "own.py", "freeze": "embedding"},
        "options": TEXT | {"shape": SHAPE | OPTIONS, "attention_dropout": 0.1, "embedding_dropout": 0.1},
        "schedules": TEXT | SCHEDULES | {"schedule": "linear"},
        "offload": TUNING | {"offload": "all", "recompute": "block", "memory": "2GB"},
        "table": TUNING | TABLE | {"lora": 4},
        "other-data": TEXT | {"branch": {"data": "other.txt", "optimizer": "muon"}},
    },
    "0.3.0": {
        "int8": TUNING | {"lora": 8, "quantize": "int8"},
        "qwen3.5": TUNING | {"model": "qwen-base", "lora": 4},
        "lfm": TUNING | {"model": "lfm-base"},
        "gemma4": TUNING | {"model": "gemma-base", "lora": 4},
        "mixed": TEXT | {"data": ["book.txt", "other.txt"], "mix": [0.7, 0.3], "warmup": 0.25},
        "dpo": TUNING | {"data": "pairs.jsonl", "val_fraction": 0.2, "lora": 4, "sft_weight": 0.5},
        "grpo": TUNING | GRPO | {"val_fraction": 0.2, "lora": 4},
        "own-objective": TEXT | {"objective": "objective.py"},
        "watched": TEXT | {"patience": 3, "sample_prompt": "the"},
        "long-rows": TEXT | LONG_ROWS | {"shape": SLIM},
    },
}
# A card's chunks of logits have 1,024 rows, which would take the emulator minutes. The rest store nothing of a device.
CPU_ONLY = {"wide-head", "records", "no-defaults", "killed", "tuned-run", "table", "other-data"}
CPU_ONLY |= {"mixed", "own-objective", "watched", "gemma4", "long-rows"}  # the last two only for their time
LEFT_OUT = {"cpu": {"offload"}, "cuda": CPU_ONLY}
OWN_CODE = """
import gpudrop as gd


class Scaled(gd.Block):
    def __init__(self, config):
        super().__init__(config)
        self.scale = gd.Weight(config.width, 1.0)
        self.last = gd.DropoutSite(config.width)

    def forward(self, x, tokens):
        return self.last(super().forward(x, tokens).value * self.scale, tokens)


def build(config):
    return gd.Transformer(config, Scaled)
"""
OWN_OBJECTIVE = """
import gpudrop as gd


class Doubting(gd.Objective):
    def loss(self, targets):
        return targets.cross_entropy(1 - gd.exp(targets.log_probabilities))
"""


class Maker(NamedTuple):
    """Code that stores runs on a device: a release, or what raised the revision. No commit is the working tree."""

    name: str
    commit: str | None
    device: str

    @property
    def drifts(self):
        return history.revisions(self.commit)[self.device] != history.revisions(None)[self.device]

    @property
    def cases(self):
        """The settings of each run that it can make. What raised the revision may lack what came after the release."""
        found = {}
        for release, cases in CASES.items():
            found |= cases
            if release in (self.name, history.LAST):
                break
        return {name: found[name] for name in found if name not in LEFT_OUT[self.device]}


def makers():
    """On each device, the last of them has today's revision, so that some code always holds today's bits."""
    found = []
    for device in ("cpu", "cuda"):
        found += [Maker(name, commit, device) for name, commit in history.RELEASES.items()]
        if found[-1].drifts:
            found.append(Maker("raised", history.raised_at(device), device))
    return found


def furnish(folder, maker, names):
    """Writes what `program.py` needs to make these cases in the folder."""
    words = PROSE.split(" ")
    write(folder / "book.txt", PROSE)
    turns = ([" ".join(words[n : n + 2]), " ".join(words[n + 2 : n + 5])] for n in range(0, 300, 5))
    write(folder / "chats.jsonl", jsonl(chat(*pair) for pair in turns))
    write(folder / "other.txt", PROSE[::-1])
    lines = [{"line": " ".join(words[n : n + 4])} for n in range(0, 48, 4)]
    write(folder / "first.jsonl", jsonl(lines[:5]))
    (folder / "second.jsonl.gz").write_bytes(gzip.compress(jsonl(lines[5:10]).encode()))
    write(folder / "held-out.jsonl", jsonl(lines[10:]))
    rows = "".join(f"café {n}?,{n} sails\n" for n in range(60))
    (folder / "table.csv").write_bytes(f"asked,said\n{rows}".encode("cp1252"))
    write(folder / "unseen.txt", "the ship of the café sails.\n")
    write(folder / "unseen.jsonl", jsonl([chat("the ship?", "it's the café.")]))
    write(folder / "own.py", OWN_CODE)
    write(folder / "long.txt", PROSE * 3)
    write(folder / "pairs.jsonl", jsonl(PAIRS))
    write(folder / "prompts.jsonl", jsonl(PROMPTS))
    write(folder / "rewards.py", REWARDS)
    write(folder / "objective.py", OWN_OBJECTIVE)
    for name, changes in {"qwen": hybrids.QWEN, "lfm": hybrids.LFM, "gemma": hybrids.GEMMA}.items():
        write_base(folder / f"{name}-base", TEMPLATE, **SHAPE | changes)
    write_base(folder / "base", TEMPLATE, rope_scaling=SCALING, **SHAPE)
    write_base(folder / "wide-base", TEMPLATE, vocab_size=65_544)
    cases = {}
    for name in names:
        settings = COMMON | maker.cases[name] | {"device": maker.device}
        cases[name] = {key: value for key, value in settings.items() if value is not None}
    write(folder / "cases.json", json.dumps(cases))

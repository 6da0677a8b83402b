"""The fingerprint's share of an update: `python -m tests.runs.fingerprint_cost`."""

import statistics
import time
from collections import Counter

import numpy as np

import gpudrop as gd
from gpudrop.backend.array import Array
from gpudrop.backend.cuda.device import Card
from gpudrop.backend.dry import DryBackend
from gpudrop.backend.watch import watching


def trainer_and_group(preset, rows, every, device):
    model = gd.Decoder(gd.DecoderConfig.preset(preset), device=device)
    ids = np.random.default_rng(0).integers(0, 256, (rows, model.config.context + 1))
    trainer = gd.Trainer(model, gd.AdamW(model.parameters()), clip=1.0, every=every)
    return trainer, [gd.Batch(ids[:, :-1], ids[:, 1:])] * every


def share_of_time(preset, rows, updates):
    """On the CPU: the median over some updates, after one that warms up."""
    trainer, group = trainer_and_group(preset, rows, 1, "cpu")
    shares = []
    for _ in range(updates + 1):
        began = time.perf_counter()
        trainer.epoch(group)
        updated = time.perf_counter()
        trainer.fingerprint()
        shares.append((time.perf_counter() - updated) / (updated - began))
    return statistics.median(shares[1:])


def share_of_bytes(preset, rows, every):
    """On CUDA in bfloat16, with no GPU. An op moves each array once, and twice if it adds to or changes it."""
    trainer, group = trainer_and_group(preset, rows, every, DryBackend(Card("a card", 86, 2**33)))
    moved = Counter()

    def count(op, arguments, place):
        for name, array in arguments.items():
            if isinstance(array, Array) and name not in ("table", "dtable"):  # of which few rows are touched
                changed = name in op.updates and arguments.get("add", op.name != "binary")
                moved[op.name == "fingerprint"] += array.nbytes * (2 if changed else 1)

    with watching(count):
        trainer.epoch(group)
        trainer.fingerprint()
    return moved[True] / moved[False]


if __name__ == "__main__":
    for preset, rows, updates in (("tiny", 12, 40), ("laptop", 1, 5)):
        print(f"CPU time, {preset}, batch {rows}: {share_of_time(preset, rows, updates):.2%}")
    for preset, rows, every in (
        ("tiny", 12, 1),
        *(("laptop", *shape) for shape in ((1, 1), (8, 1), (1, 4), (1, 64))),
    ):
        print(f"CUDA bytes, {preset}, batch {rows}, every {every}: {share_of_bytes(preset, rows, every):.2%}")

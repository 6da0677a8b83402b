"""Two blocks in a second process, with the same results as in one: mpiexec -n 2 python examples/cut.py"""

from functools import partial

import gpudrop as gd

config = gd.DecoderConfig.preset("tiny")
adamw = partial(gd.AdamW, lr=1e-3)
text = list(b"the number of processes changes no bit")
batches = [gd.Batch([text[start : start + 8]], [text[start + 1 : start + 9]]) for start in range(8)]


def show(name, trainer):
    updates = trainer.epoch(batches)  # two groups of three, and a short one
    print(f"{name}: {len(updates)} updates, loss {updates[-1].loss}, weights {trainer.fingerprint()}")


def main():
    cut = gd.Cut(range(1, 3))
    show("cut", gd.CutTrainer(config, cut, adamw, seed=0, dropout=gd.Dropout(0.1, seed=0), clip=1.0, every=3))

    model = gd.Decoder(config, seed=0)
    show(
        "uncut",
        gd.Trainer(model, adamw(model.parameters()), dropout=gd.Dropout(0.1, seed=0), clip=1.0, every=3),
    )


gd.lead(main)

"""A model of one's own under the trainer, with dropout, gradient accumulation, and an op with its own gradient."""

import numpy as np

import gpudrop as gd


class SquaredRelu(gd.Function):
    def forward(self, x):
        positive = gd.relu(x)
        return positive * positive, [positive]

    def backward(self, gradient, positive):
        return [2 * positive * gradient]


class NextByte:
    """Guesses a byte from the three before it."""

    def __init__(self, seed):
        generator = gd.Generator(seed)
        self.table = gd.xavier((256, 16), generator)
        self.hidden = gd.he((3 * 16, 64), generator)
        self.head = gd.xavier((64, 256), generator)

    def parameters(self):
        return {"table": self.table, "hidden": self.hidden, "head": self.head}

    def forward(self, batch, *, mode, dropout):
        x = gd.layer_norm(gd.embedding(self.table, batch[:, :3]).reshape(len(batch), -1))
        x, _ = dropout.apply(SquaredRelu()(x @ self.hidden), mode=mode)
        # The count weighs this batch rightly against the others of its group.
        return gd.Output(gd.cross_entropy(gd.rms_norm(x) @ self.head, batch[:, 3]), count=len(batch))


text = np.frombuffer(b"a run has the same bits however it is stopped, resumed or spread out. ", np.uint8)
batches = np.array_split(np.lib.stride_tricks.sliding_window_view(text, 4), 3)

model = NextByte(seed=0)
trainer = gd.Trainer(model, gd.AdamW(model.parameters(), lr=0.02), dropout=gd.Dropout(0.1, seed=0), every=2)
print(f"before: loss {trainer.evaluate(batches).loss:.3f}")
for _ in range(15):
    trainer.epoch(batches)  # a group of two, and a short one
print(f"after {trainer.updates} updates: loss {trainer.evaluate(batches).loss:.3f}")

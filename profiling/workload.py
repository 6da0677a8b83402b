"""A seeded decoder with its trainer and batches, on the GPU."""

import gpudrop as gd


class Workload:
    def __init__(self, *, toy):
        # The toy keeps the tensor cores and shared key heads of the real shape.
        small = {"vocab_size": 256, "width": 64, "layers": 1, "heads": 2, "kv_heads": 1, "ffn_width": 64}
        self.config = gd.DecoderConfig(**small, context=16) if toy else gd.DecoderConfig.preset("laptop")
        self.rows, self.every = 2 if toy else 4, 2
        self.tokens = self.every * self.rows * self.config.context  # in an update

    def trainer(self):
        model = gd.Decoder(self.config, seed=1, device="cuda")
        optimizer = gd.AdamW(model.parameters(), lr=1e-3)
        return gd.Trainer(model, optimizer, dropout=gd.Dropout(0.1, seed=1), clip=1.0, every=self.every)

    def group(self, update):
        words = gd.Generator(update).words(self.every * self.rows * (self.config.context + 1))
        ids = (words % self.config.vocab_size).astype(int).reshape(self.every, self.rows, -1)
        return [gd.Batch(inputs=rows[:, :-1], targets=rows[:, 1:]) for rows in ids]

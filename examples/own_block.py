"""A block of your own, trained like the built-in one: gpudrop train DATA --code examples/own_block.py

Attention and the feed-forward read the same norm, side by side. The feed-forward is a squared ReLU, with dropout
on its hidden units too.
"""

import gpudrop as gd


class ParallelBlock(gd.Layer):
    cacheable = True  # tokens meet only in attention, so sampling may use a KV cache

    def __init__(self, config):
        self.norm = gd.RMSNorm(config.width)
        self.attention = gd.Attention(config)
        self.attention_dropout = gd.DropoutSite(config.width)
        self.up = gd.Linear(config.width, config.ffn_width)
        self.hidden_dropout = gd.DropoutSite(config.ffn_width)
        self.down = gd.Linear(config.ffn_width, config.width, scale=config.layers**-0.5)
        self.ffn_dropout = gd.DropoutSite(config.width)

    def forward(self, x, tokens):
        normed = self.norm(x)
        x = x.add(self.attention(normed, tokens), self.attention_dropout)
        hidden = gd.relu(self.up(normed))
        hidden = self.hidden_dropout(hidden * hidden, tokens)
        return x.add(self.down(hidden), self.ffn_dropout)


def build(config):
    return gd.Transformer(config, block=ParallelBlock)


if __name__ == "__main__":
    model = gd.Decoder(gd.DecoderConfig.preset("bridge"), code=build)
    trainer = gd.Trainer(model, gd.AdamW(model.parameters(), lr=0.01), dropout=gd.Dropout(0.1, seed=0))
    batch = gd.Batch([list(b"side by sid")], [list(b"ide by side")])
    results = [trainer.step(batch) for _ in range(40)]
    print(f"loss {results[0].loss:.3f}, then loss {results[-1].loss:.3f}")
    print("sites:", [ticket.site for ticket in results[0].tickets if ticket.layer == 0])

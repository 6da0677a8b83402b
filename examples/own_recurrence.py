"""A recurrent block, with packed rows and cached decoding: gpudrop train DATA --code examples/own_recurrence.py"""

import gpudrop as gd


def scan(keep, add):
    """`h = keep * h + add` for all tokens at once: the factor on the first `h`, and the rest of each later one."""
    step = 1
    while step < keep.shape[1]:
        add = gd.concatenate([add[:, :step], add[:, step:] + keep[:, step:] * add[:, :-step]], axis=1)
        keep = gd.concatenate([keep[:, :step], keep[:, step:] * keep[:, :-step]], axis=1)
        step *= 2
    return keep, add


class Recurrent(gd.Layer):
    cacheable = True  # tokens meet only through `memory`

    def __init__(self, config):
        self.norm, self.ffn_norm = gd.RMSNorm(config.width), gd.RMSNorm(config.width)
        self.gate, self.value, self.output = (gd.Linear(config.width, config.width) for _ in range(3))
        self.memory = gd.State(config.width)
        self.dropout = gd.DropoutSite(config.width)
        self.feed_forward = gd.FeedForward(config)

    def forward(self, x, tokens):
        normed = self.norm(x)
        gate = gd.sigmoid(self.gate(normed))
        continues = gd.document_bounds(gate, tokens).continues  # 0 where a document begins
        kept, added = scan((1 - gate) * continues, gate * self.value(normed))
        h = kept * self.memory.read(tokens)[:, None] + added
        self.memory.write(h[:, -1], tokens)
        x = x.add(self.output(h), self.dropout)
        return x + self.feed_forward(self.ffn_norm(x))


def build(config):
    return gd.Transformer(config, block=Recurrent)

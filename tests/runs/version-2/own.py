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

import gpudrop as gd


class Doubting(gd.Objective):
    figures = ("doubt",)

    def loss(self, targets):
        return targets.cross_entropy(1 - gd.exp(targets.log_probabilities))

    def doubt(self, targets):
        return ((1 - gd.exp(targets.log_probabilities)) * targets.mask).sum() / targets.count

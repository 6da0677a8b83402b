"""An objective of your own: `gpudrop train book.txt --objective examples/own_objective.py`."""

import gpudrop as gd


class Focal(gd.Objective):
    """Cross-entropy, in which a token counts for less the surer the model is of it."""

    figures = ("sure",)

    def loss(self, targets):
        doubt = 1 - gd.exp(targets.log_probabilities)
        return targets.cross_entropy(doubt * doubt)

    def sure(self, targets):
        """The share of the targets that get more than half of the probability."""
        return ((gd.exp(targets.log_probabilities) > 0.5) * targets.mask).sum() / targets.count


if __name__ == "__main__":
    print(gd.score(gd.train(model="bridge", objective=__file__, steps=20)))

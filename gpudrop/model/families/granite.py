"""Dense Granite: Llama with a factor on the embedding, one on each branch, and a divisor of the logits."""

from dataclasses import replace
from typing import ClassVar

from gpudrop.autograd.tensor import Tensor
from gpudrop.autograd.tokens import Tokens
from gpudrop.model.outline import Layer
from gpudrop.model.sizes import FamilySettings, Sizes
from gpudrop.model.transformer import Transformer


class GraniteSettings(FamilySettings, frozen=True, tag="granite"):
    has_own_model: ClassVar = True
    imposed: ClassVar = {
        **dict.fromkeys(("qk_norm", "post_norms", "scaled_embedding"), False),
        "learned_positions": None,
    }

    embedding_scale: float = 12.0
    branch_scale: float = 0.22
    logit_divisor: float = 10.0

    def model(self, config: Sizes) -> Layer:
        return Granite(config, self)


class Granite(Transformer):
    """Only norms read the stream. So it is kept divided by the branches' factor, and they need no multiplication."""

    cacheable = True

    def __init__(self, config: Sizes, settings: GraniteSettings) -> None:
        super().__init__(replace(config, family=None, norm_eps=config.norm_eps / settings.branch_scale**2))
        self.settings = settings

    def forward(self, tokens: Tokens) -> Tensor:
        x = self.embedding(tokens) * (self.settings.embedding_scale / self.settings.branch_scale)
        return self.norm(self.blocks(x, tokens)) / self.settings.logit_divisor

"""Ministral 3: Mistral with YaRN, whose queries grow with each original context that lies behind them."""

import numpy as np

from gpudrop.autograd.arithmetic import astype
from gpudrop.autograd.layout import concatenate
from gpudrop.autograd.tensor import Tensor
from gpudrop.autograd.tokens import Tokens
from gpudrop.backend import ops
from gpudrop.backend.dtypes import wide
from gpudrop.base import checks
from gpudrop.base.errors import InputError
from gpudrop.model.outline import Layer
from gpudrop.model.sizes import FamilySettings, Sizes
from gpudrop.model.transformer import Attention


class Ministral3Settings(FamilySettings, frozen=True, tag="ministral3"):
    query_growth: float = 0.1

    def __post_init__(self) -> None:
        checks.real("ministral3's query_growth", self.query_growth, least=0)

    def check(self, config: Sizes) -> None:
        if config.rope_scaling is None or config.rope_scaling.kind != "yarn":
            raise InputError("ministral3 needs a rope_scaling of the kind 'yarn', for its original_context")

    def mixer(self, config: Sizes) -> Layer | None:
        assert config.rope_scaling is not None
        if config.context <= config.rope_scaling.original_context:  # within which no query grows
            return None
        return GrowingAttention(config, self.query_growth, config.rope_scaling.original_context)


class GrowingAttention(Attention):
    """A query is multiplied by `1 + growth * ln(1 + position // period)`."""

    cacheable = True

    def __init__(self, config: Sizes, growth: float, period: int) -> None:
        super().__init__(config)
        self.growth, self.period = growth, period

    def _project(self, x: Tensor, tokens: Tokens | None) -> Tensor:
        assert tokens is not None
        qkv, queries = super()._project(x, tokens), self.output.weights[0].shape[0]
        backend, dtype = qkv.backend, wide(qkv.element)
        key = "query growth", self.growth, self.period
        if key not in tokens.tables:
            growths = self.growth * np.log1p(np.arange(tokens.context) // self.period)
            tokens.tables[key] = backend.lasting(growths[:, None].astype(dtype), "weights")
        growth = backend.empty((*tokens.shape, 1), dtype)
        ops.embedding(tokens.tables[key], tokens.positions.reshape(growth.size), growth.matrix())
        grown = astype(qkv[..., :queries] * (Tensor(growth) + 1), qkv.dtype)
        return concatenate([grown, qkv[..., queries:]], axis=-1)

"""Checkpoints that bitsandbytes has quantized to NF4."""

import math
from collections.abc import Callable

import msgspec
import numpy as np

from gpudrop.backend.array import Shape
from gpudrop.backend.dtypes import FLOAT32, HostArray
from gpudrop.backend.ops import NF4_BLOCK, NF4_NESTED
from gpudrop.base.errors import InputError
from gpudrop.base.records import Json
from gpudrop.formats.hugging_face.keys import typed
from gpudrop.formats.hugging_face.layout import Layout
from gpudrop.model.quantized import LEVELS, Nf4, Quantization, tables_of

_OURS = "bitsandbytes' nf4"
STATE = ".quant_state.bitsandbytes__nf4"
BESIDE = (STATE, ".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map")  # a quantized tensor's name


class Settings(msgspec.Struct):
    """A config's `quantization_config`."""

    quant_method: str | None = None  # the first releases had only bitsandbytes, and did not say
    load_in_8bit: bool = False
    load_in_4bit: bool = False
    bnb_4bit_quant_type: str = "fp4"
    bnb_4bit_use_double_quant: bool = False
    llm_int8_skip_modules: list[str] | None = None

    @property
    def method(self) -> str:
        if self.quant_method not in (None, "bitsandbytes") or not (self.load_in_4bit or self.load_in_8bit):
            return self.quant_method or "a method that it does not name"
        return f"bitsandbytes' {self.bnb_4bit_quant_type if self.load_in_4bit else '8 bits'}"

    def quantization(self, layout: Layout) -> Quantization:
        """The parts of a fused matrix share their nested blocks, so theirs are made plain."""
        given = self.llm_int8_skip_modules or []
        skipped = {*given, *filter(None, map(layout.family.usual_name, given))}
        spared: list[str] = []
        plain: list[str] = []
        for theirs, names in layout.matrices.items():
            if any(f".{module}." in f".{theirs}" for module in skipped):
                spared += names
            elif len(names) > 1 or not self.bnb_4bit_use_double_quant:
                plain += names
        return Quantization(tuple(spared), tuple(plain))


def read_settings(keys: Json) -> Settings | None:
    if keys.get("quantization_config") is None:
        return None
    settings: Settings = typed(keys, "quantization_config", Settings)
    if settings.method != _OURS:
        raise InputError(
            f"its weights are quantized by {settings.method}, and gpudrop implements only {_OURS}"
        )
    return settings


class _State(msgspec.Struct):
    shape: tuple[int, int]
    blocksize: int
    nested_blocksize: int | None = None
    nested_offset: float = 0.0


def read_packed(raw: Callable[[str], HostArray], name: str, shape: Shape) -> Nf4:
    """`raw` gives a tensor as it is stored, and `shape` is `[out, in]`."""
    state = msgspec.json.decode(raw(name + STATE).tobytes(), type=_State)
    if state.blocksize != NF4_BLOCK or state.nested_blocksize not in (None, NF4_NESTED):
        raise InputError(f"it is quantized in blocks other than {NF4_BLOCK} and {NF4_NESTED}")
    size = math.prod(shape)
    blocks = -(-size // NF4_BLOCK)
    codes, maxima = raw(name).reshape(-1).view(np.uint8), raw(name + ".absmax")
    if state.nested_blocksize is None:
        nested, table, fits = None, np.zeros(NF4_NESTED, FLOAT32), maxima.dtype == FLOAT32
    else:
        nested, table = raw(name + ".nested_absmax"), raw(name + ".nested_quant_map")
        groups = -(-blocks // NF4_NESTED)
        fits = maxima.dtype == np.uint8 and (nested.shape, table.shape) == ((groups,), (NF4_NESTED,))
    if not fits or (state.shape, codes.shape, maxima.shape) != (shape, (-(-size // 2),), (blocks,)):
        raise InputError(f"its codes are not those of a matrix of shape {shape}")
    levels = raw(name + ".quant_map").reshape(LEVELS.shape)
    return Nf4(codes, maxima, nested, tables_of(table, levels, state.nested_offset))

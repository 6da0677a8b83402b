"""Writing the file, a tensor at a time."""

import logging
import math
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind

from gpudrop.backend.array import Shape
from gpudrop.backend.dtypes import FLOAT32, DType, HostArray
from gpudrop.base.errors import InputError
from gpudrop.data.tokenize.tokenizer import Tokenizer
from gpudrop.formats.gguf.architectures import architecture_for
from gpudrop.formats.gguf.tokenizer import add_tokenizer
from gpudrop.formats.hugging_face.layout import Layout
from gpudrop.model.config import DecoderConfig
from gpudrop.model.decoding import Sampling
from gpudrop.model.tensors import Tensors

_FLOATS = {"float32": Kind.F32, "float16": Kind.F16, "bfloat16": Kind.BF16}
_KEY_TYPES = {
    int: gguf.GGUFValueType.UINT32,
    float: gguf.GGUFValueType.FLOAT32,
    str: gguf.GGUFValueType.STRING,
    list: gguf.GGUFValueType.ARRAY,
}
_SAMPLING = {
    "temperature": "temp",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
_ELEMENTS_AT_ONCE = 2**22

_log = logging.getLogger(__name__)


class GgufModel:
    """A model as its file holds it. All that can be refused without its weights is refused at once."""

    def __init__(
        self,
        config: DecoderConfig,
        tokenizer: Tokenizer,
        dtype: DType,
        quantize: str | None,
        family: str | None,
    ) -> None:
        if dtype.name not in _FLOATS:
            raise InputError(f"llama.cpp does not take {dtype.name}; use one of {', '.join(_FLOATS)}")
        architecture = architecture_for(config, family)
        self.architecture = architecture
        self._layout = Layout(architecture, config)
        self._extra = architecture.tensors(config)
        self._shapes = {name: values.shape for name, values in self._extra.items()}
        self._shapes |= {name: self._layout.their_shape(name) for name in self._layout.parts}
        floats = _FLOATS[dtype.name]
        asked = Kind[quantize.upper()] if quantize else floats
        self._kinds = self._chosen_kinds(asked, floats, "embedding" if config.tied else "head")

        self._writer = gguf.GGUFWriter(None, architecture.name)
        file_type = "ALL_F32" if asked == Kind.F32 else f"MOSTLY_{asked.name}"
        self._writer.add_file_type(gguf.LlamaFileType[file_type])
        self._writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in architecture.keys(config).items():
            self._writer.add_key_value(f"{architecture.name}.{key}", value, _KEY_TYPES[type(value)])
        add_tokenizer(self._writer, tokenizer, config.vocab_size, family)
        _add_sampling(self._writer, tokenizer.conventions.sampling or Sampling(), config)

    def write(self, path: Path, weights: Tensors) -> None:
        theirs = self._layout.theirs(weights)
        with closing(self._writer) as writer:
            for name, shape in self._shapes.items():
                writer.add_tensor_info(name, shape, FLOAT32, self._nbytes(name), self._kinds[name])
            writer.write_header_to_file(path)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        # The library writes tensors through NumPy, whose errors name no cause.
        with path.open("ab") as file:
            for name in self._shapes:
                holder = self._extra if name in self._extra else theirs
                file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
                file.writelines(self._encoded(name, holder[name]))
            file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))

    def read(self, path: Path, *, is_ours: bool = True) -> Tensors:
        """Our weights, from the file that was written, or from one that llama-quantize made of it."""
        starts, at = {}, path.stat().st_size
        if is_ours:  # the library's reader would take seconds over the tokens
            for name in reversed(self._shapes):
                at -= gguf.GGUFWriter.ggml_pad(self._nbytes(name), gguf.GGUF_DEFAULT_ALIGNMENT)
                starts[name] = at
        else:
            for tensor in gguf.GGUFReader(path).tensors:
                starts[tensor.name], self._kinds[tensor.name] = int(tensor.data_offset), tensor.tensor_type

        def stored(name: str) -> HostArray:
            data = np.fromfile(path, np.uint8, self._nbytes(name), offset=starts[name])
            return gguf.dequantize(data.reshape(self._byte_shape(name)), self._kinds[name])

        def part(name: str, columns: slice) -> HostArray:
            block, nbytes = gguf.GGML_QUANT_SIZES[self._kinds[name]]
            first, end = columns.start // block, -(-columns.stop // block)
            data = np.memmap(path, np.uint8, "r", starts[name], self._byte_shape(name))
            values = gguf.dequantize(np.array(data[:, first * nbytes : end * nbytes]), self._kinds[name])
            return values[:, columns.start - first * block : columns.stop - first * block]

        return self._layout.ours(stored, part)

    def _chosen_kinds(self, asked: Kind, floats: Kind, head: str) -> dict[str, Kind]:
        """llama.cpp adds and multiplies by the small tensors only in float32. The head suffers most from 4 bits."""
        large = (*self._layout.matrices, *self._layout.tables)
        matrices = {name: self._shapes[name] for name in large if name not in self._layout.small}
        block, _ = gguf.GGML_QUANT_SIZES[asked]
        kinds = dict.fromkeys(self._shapes, Kind.F32) | dict.fromkeys(matrices, asked)
        if asked == Kind.Q4_0:
            kinds[self._layout.their_name(head)] = Kind.Q8_0
        uneven = {name: length for name, (_, length) in matrices.items() if length % block}
        if uneven:
            lengths = " or ".join(map(str, sorted({*uneven.values()})))
            _log.warning(
                "%d of the %d matrices stay in %s, as their rows of %s are not a multiple of %d",
                *(len(uneven), len(matrices), floats.name, lengths, block),
            )
        return kinds | dict.fromkeys(uneven, floats)

    def _byte_shape(self, name: str) -> Shape:
        return gguf.quant_shape_to_byte_shape(self._shapes[name], self._kinds[name])

    def _nbytes(self, name: str) -> int:
        return math.prod(self._byte_shape(name))

    def _encoded(self, name: str, values: HostArray) -> Iterator[bytes]:
        """In pieces, as a large vocabulary's table is gigabytes. A block's scale can overflow, as float16 can."""
        kind, rows = self._kinds[name], np.atleast_2d(values)
        step = max(_ELEMENTS_AT_ONCE // rows.shape[1], 1)
        for at in range(0, len(rows), step):
            with np.errstate(over="ignore", invalid="ignore"):
                part = np.ascontiguousarray(rows[at : at + step], FLOAT32)
                data = gguf.quantize(part, kind).view(np.uint8)
                if not np.isfinite(gguf.dequantize(data, kind)).all():
                    raise InputError(f"{name} has values that are not finite in {kind.name}")
            yield data.tobytes()


def _add_sampling(writer: gguf.GGUFWriter, sampling: Sampling, config: DecoderConfig) -> None:
    settings = sampling.under().given
    for name, key in _SAMPLING.items():
        if name in settings:
            writer.add_float32(f"general.sampling.{key}", settings[name])
    if "top_k" in settings:
        writer.add_int32("general.sampling.top_k", min(settings["top_k"], config.vocab_size))
    if "repetition_penalty" in settings:  # llama.cpp's own would look back only 64 tokens
        writer.add_int32("general.sampling.penalty_last_n", config.context)

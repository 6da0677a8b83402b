"""Seeded decoders with their trainers and batches, at the shapes that are measured."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import gpudrop as gd

LR, CLIP, DROPOUT = 1e-3, 1.0, 0.1
WARM_UP = 3  # updates, by the end of which everything is compiled and captured


@dataclass(frozen=True)
class Workload:
    """An update is `every` microbatches of `rows` rows, each as long as the context."""

    config: gd.DecoderConfig
    rows: int
    every: int = 1

    @property
    def tokens(self):
        """In an update."""
        return self.every * self.rows * self.config.context

    def model(self, device):
        return gd.Decoder(self.config, seed=1, device=device)

    def trainer(self, device, *, dropout=DROPOUT, model=None, **options):
        model = model or self.model(device)
        optimizer, masks = gd.AdamW(model.parameters(), lr=LR), gd.Dropout(dropout, seed=1)
        return gd.Trainer(model, optimizer, dropout=masks, clip=CLIP, every=self.every, **options)

    def microbatch(self, update, index):
        """The ids of one, `[row, context + 1]`."""
        words = gd.Generator(update * self.every + index).words(self.rows * (self.config.context + 1))
        return (words % self.config.vocab_size).astype(int).reshape(self.rows, -1)

    def batch(self, update, index):
        ids = self.microbatch(update, index)
        return gd.Batch(inputs=ids[:, :-1], targets=ids[:, 1:])

    def group(self, update):
        return [self.batch(update, index) for index in range(self.every)]


class Feed:
    """Microbatches as a run prepares them: each while the device works on what came before it.

    `prepare` takes the number of an update and that of a microbatch in it.
    """

    def __init__(self, every: int, prepare: Callable[[int, int], Any]) -> None:
        self._every, self._prepare = every, prepare
        self._ahead: dict[tuple[int, int], Any] = {}

    def group(self, update: int) -> Iterator[Any]:
        for place in ((update, index) for index in range(self._every)):
            yield self._ahead.pop(place) if place in self._ahead else self._prepare(*place)

    def prepare_first_of(self, update: int) -> None:
        """For the time between launching the update before it and waiting for that."""
        self._ahead = {(update, 0): self._prepare(update, 0)}


_TINY, _LAPTOP = map(gd.DecoderConfig.preset, ("tiny", "laptop"))
# The toy keeps the tensor cores and shared key heads of the real shapes.
_TOY = gd.DecoderConfig(vocab_size=256, width=64, layers=1, heads=2, kv_heads=1, ffn_width=64, context=16)
_SMOLLM2 = gd.DecoderConfig(
    vocab_size=49_152, width=576, layers=30, heads=9, kv_heads=3, ffn_width=1_536, context=1_024
)
_QWEN = gd.DecoderConfig(
    vocab_size=151_936, width=896, layers=24, heads=14, kv_heads=2, ffn_width=4_864, context=1_024
)
# A sixth of Qwen3.5-0.8B's layers and of its vocabulary, so that the head keeps its share.
_QWEN35 = gd.DecoderConfig(
    family="qwen3_5",
    vocab_size=41_384,
    width=1_024,
    layers=4,
    heads=8,
    kv_heads=2,
    head_size=256,
    rope_size=64,
    ffn_width=3_584,
    context=1_024,
)
WORKLOADS = {
    "toy": Workload(_TOY, rows=2, every=2),
    "tiny": Workload(_TINY, rows=12),
    "laptop-1": Workload(_LAPTOP, rows=1),
    "laptop-2": Workload(_LAPTOP, rows=2),
    "laptop-2x4": Workload(_LAPTOP, rows=4, every=2),
    "laptop-16": Workload(_LAPTOP, rows=16),
    "laptop-4x16": Workload(_LAPTOP, rows=16, every=4),
    "8gb-gpu-core": Workload(_LAPTOP, rows=1, every=64),
    "smollm2-135m": Workload(_SMOLLM2, rows=2, every=4),
    "smollm2-135m-short": Workload(dataclasses.replace(_SMOLLM2, context=256), rows=2),
    "qwen2.5-0.5b": Workload(_QWEN, rows=2, every=4),
    "qwen3.5-0.8b-sixth": Workload(_QWEN35, rows=1),
}

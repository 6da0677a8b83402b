"""python -m profiling.modelled [--card NAME]: a model of an update's time, by kind of op. Nothing is timed.

The real trainer runs on a dry card. Each op takes the longer of its products and its bytes, at the rates that such
ops usually reach, plus a fixed time for each launch. An op is taken to read each of its inputs once and to write each
of its outputs once. `dropped_matmul` is taken a launch at a time, with its partial sums and all that its blocks
read again, as if there were no cache, and with the integer instructions that make its masks. So are the convolution
and the delta rule, by `profiling.recurrent`. So is an int8 product, with its codes, its int32 sums and its passes'
instructions. An offload adds the planner's wait for transfers, which only products are taken to hide. The host's time
and other ops' arithmetic are left out.
"""

import argparse
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

import gpudrop as gd
from gpudrop.backend import watch
from gpudrop.backend.array import Array
from gpudrop.backend.base import implementation
from gpudrop.backend.cuda.device import Argument, DryLauncher, Grid, Kernel
from gpudrop.backend.cuda.products import form_for
from gpudrop.backend.cuda.quantized import KEPT_COLUMNS
from gpudrop.backend.dry import DryBackend
from gpudrop.backend.dtypes import INT8
from gpudrop.backend.offload.parts import NO_PART, spelled
from gpudrop.backend.table import Op
from gpudrop.memory.budget import Budget
from gpudrop.memory.fitting import fit_same_bits
from gpudrop.memory.footprint import update_cost
from gpudrop.model.weight import round_up
from gpudrop.training.peak import peak_flops
from gpudrop.training.spec import JobSpec
from profiling import recurrent
from profiling.memory import BUDGET, markdown
from profiling.shapes import HYBRIDS, MODELS, spec_of, spelled_flags

KINDS = (
    "Blocks' products",
    "Attention",
    "Recurrence",
    "Head",
    "Adapters",
    "Converting",
    "Transfers",
    "The rest",
)
# The shares of a card's peaks that ops reach.
PRODUCTS_REACH, ATTENTION_REACHES, BYTES_REACH = 0.92, 0.75, 0.85
INT8_REACHES = 0.70
LAUNCH_SECONDS = 2e-6
# The families that are taken a launch at a time, with their kind and what their products reach.
_ITEMIZED = {
    "dropped_matmul": ("Adapters", PRODUCTS_REACH),
    "convolution": ("Recurrence", ATTENTION_REACHES),
    "document_marks": ("Recurrence", ATTENTION_REACHES),
    "delta_rule": ("Recurrence", ATTENTION_REACHES),
}
# The most instructions in these kernels' loops for each element of a mask, up to rank 16 and beyond it.
MASK_INSTRUCTIONS = {"dropped_matmul": (34, 41), "dropped_matmul_backward": (40, 50)}
# The same for each element of int8's passes, which are all given the integer lanes' rate, and for each rank they add.
INT8_INSTRUCTIONS, RANK_INSTRUCTIONS = {"int8_round": 64, "int8_finish": 64, "int8_transpose": 8}, 1.5
_INT8_PEAKS = {"GeForce": 4, "T4": 2, "L4": 2, "A100": 2, "H100": 2, "H200": 2}  # as multiples of 16 bits'
# A multiprocessor has 64 integer lanes. These are its tensor cores' FLOPs a clock, by a word of the card's name.
_INTEGER_LANES = 64
_FLOPS_A_CLOCK = {"GeForce": 512, "T4": 1024, "L4": 1024, "A100": 2048, "H100": 4096, "H200": 4096}
HOST_BUDGET = 8 * 2**30
USUAL_CARD = "NVIDIA GeForce RTX 4060"
# GB/s of a card's memory, by the driver's name for it.
_BANDWIDTHS = {
    "NVIDIA GeForce RTX 3060": 360,
    "NVIDIA GeForce RTX 3070": 448,
    "NVIDIA GeForce RTX 3090": 936,
    "NVIDIA GeForce RTX 4060": 272,
    "NVIDIA GeForce RTX 4060 Ti": 288,
    "NVIDIA GeForce RTX 4070": 504,
    "NVIDIA GeForce RTX 4090": 1008,
    "NVIDIA GeForce RTX 5060": 448,
    "NVIDIA GeForce RTX 5090": 1792,
    "Tesla T4": 320,
    "NVIDIA L4": 300,
    "NVIDIA A100-SXM4-40GB": 1555,
    "NVIDIA A100-SXM4-80GB": 2039,
    "NVIDIA H100 PCIe": 2000,
    "NVIDIA H100 80GB HBM3": 3350,
    "NVIDIA H200": 4800,
}
_QLORA = {"lora": 16, "quantize": "nf4", "recompute": "block"}
WORK = [
    ("Qwen3-1.7B", 2048, {"lora": 16, "recompute": "none"}),
    ("Qwen3-1.7B", 2048, {"lora": 16, "recompute": "block"}),
    ("Qwen3-1.7B", 2048, {"lora": 16}),
    ("Qwen3-4B", 2048, _QLORA),
    ("Qwen3-4B", 2048, _QLORA | {"lora_dropout": 0.05}),
    ("Qwen3-4B", 2048, {"lora": 16, "quantize": "nf4"}),
    ("Qwen3-4B", 512, _QLORA),
    ("Qwen3-4B", 2048, {"lora": 16, "quantize": "int8"}),
    ("Qwen3.5-4B", 2048, {"lora": 16, "recompute": "block"}),
    ("Qwen3.5-4B", 2048, {"lora": 16, "quantize": "int8"}),
]


class Rates(NamedTuple):
    """A card's peaks, for a second."""

    flops: float
    nbytes: float
    integers: float = math.inf
    int8: float = math.inf


def rates_of(card: str) -> Rates | None:
    """By the driver's name for the card. None for one that is not known."""
    flops = peak_flops(card)
    if flops is None or card not in _BANDWIDTHS:
        return None
    (a_clock,) = (count for word, count in _FLOPS_A_CLOCK.items() if word in card)
    (int8,) = (times * flops for word, times in _INT8_PEAKS.items() if word in card)
    return Rates(flops, _BANDWIDTHS[card] * 1e9, flops / a_clock * _INTEGER_LANES, int8)


def update_seconds(spec: JobSpec, rates: Rates) -> dict[str, float]:
    """For each of the `KINDS`, in one process, with every token a target and each row one document."""
    card = _Clocked(spec, rates)
    trainer = replace(spec, ranks=1, cut=None, offload=NO_PART).trainer(card)
    trainer.passes.programs.capture = False
    ids = np.zeros((spec.batch, spec.config.context), np.int32)
    for _ in range(2):  # the first update also sets things up
        card.seconds.clear()
        trainer.epoch([gd.Batch(ids, ids)] * spec.every)
    cost = update_cost(spec)
    card.seconds["Transfers"] = cost.seconds - cost.computing
    return {kind: card.seconds[kind] for kind in KINDS}


def tokens_a_second(spec: JobSpec, seconds: Mapping[str, float]) -> float:
    return spec.tokens * spec.every / sum(seconds.values())


@dataclass
class _Launcher(DryLauncher):
    products: int = 0

    def gemm(self, a: Array, b: Array, out: Array, transpose_a: bool, transpose_b: bool, add: bool) -> None:
        super().gemm(a, b, out, transpose_a, transpose_b, add)
        self.products += 1


@dataclass
class _Itemized(DryLauncher):
    """For ops whose launches do more than their own arrays show."""

    rank: int = 0
    costs: list[tuple[int, int, int]] = field(default_factory=list)  # FLOPs, bytes and integer instructions

    def launch(self, kernel: Kernel, grid: Grid, threads: int, *arguments: Argument, shared: int = 0) -> None:
        flops, nbytes, integers = 0, sum(array.nbytes for array in arguments if isinstance(array, Array)), 0
        function = kernel.name.partition("<")[0]
        if function == "dropped_matmul":
            # Each block of tokens reads all of `a`, and 8 more ranks find the NaNs.
            x, a, *_ = arguments
            masked = x.size * a.shape[0] // self.rank
            flops = 2 * masked * (form_for(self.rank) + 8)
            nbytes += (grid[0] - 1) * a.nbytes
            integers = masked * MASK_INSTRUCTIONS[function][self.rank > 16]
        elif function == "dropped_matmul_backward":
            # Each strip reads all of `dlow`, and each part all of `a`.
            dlow, _, a, *_ = arguments
            masked = dlow.shape[1] * a.size // self.rank
            flops = 4 * masked * form_for(self.rank)
            nbytes += (grid[0] - 1) * dlow.nbytes + (grid[1] - 1) * a.nbytes
            integers = masked * MASK_INSTRUCTIONS[function][self.rank > 16]
        elif function in recurrent.INSTRUCTIONS:
            flops, nbytes, integers = recurrent.cost(function, grid, threads, arguments)
        elif function == "add_parts":
            _, out, _, _, add = arguments
            nbytes += add * out.nbytes
        self.costs.append((flops, nbytes, integers))

    def gemm(self, a: Array, b: Array, out: Array, transpose_a: bool, transpose_b: bool, add: bool) -> None:
        flops = 2 * out.size * a.shape[-2 if transpose_a else -1]
        self.costs.append((flops, a.nbytes + b.nbytes + (1 + add) * out.nbytes, 0))


@dataclass
class _Int8(DryLauncher):
    """The kind, seconds of computing and bytes of each launch."""

    rates: Rates = field(kw_only=True)
    costs: list[tuple[str, float, int]] = field(default_factory=list)

    def launch(self, kernel: Kernel, grid: Grid, threads: int, *arguments: Argument, shared: int = 0) -> None:
        function = kernel.name.partition("<")[0]
        nbytes = sum(array.nbytes for array in arguments if isinstance(array, Array))
        if function not in INT8_INSTRUCTIONS:
            self.costs.append(("Adapters", 0, nbytes))
            return
        first, each = arguments[0], INT8_INSTRUCTIONS[function]
        if function == "int8_finish":
            *_, out, _, _, ranks, _, _, _, add = arguments
            each += RANK_INSTRUCTIONS * round_up(ranks, 16)
            nbytes += add * out.nbytes
        elif function == "int8_round":  # which reads again what it cannot keep
            nbytes += first.nbytes * max(1 - threads * KEPT_COLUMNS / first.shape[1], 0)
        self.costs.append(("Converting", each * first.size / self.rates.integers, nbytes))

    def gemm(self, a: Array, b: Array, out: Array, transpose_a: bool, transpose_b: bool, add: bool) -> None:
        kind, rate = "Adapters", PRODUCTS_REACH * self.rates.flops
        if a.dtype == INT8:
            kind, rate = "Blocks' products", INT8_REACHES * self.rates.int8
        operations = 2 * out.size * a.shape[-2 if transpose_a else -1]
        self.costs.append((kind, operations / rate, a.nbytes + b.nbytes + (1 + add) * out.nbytes))


class _Clocked(DryBackend):
    def __init__(self, spec: JobSpec, rates: Rates) -> None:
        super().__init__(spec.card)
        self.seconds: Counter[str] = Counter()
        self._rates = rates
        self._rank = spec.model.adapter.rank if spec.model.adapter else 0

    def run(self, op: Op, arguments: dict[str, Any]) -> None:
        if _forward(op) in _ITEMIZED and not self.in_dry_run:
            self._run_itemized(op, arguments)
            return
        if _forward(op) == "int8_matmul" and not self.in_dry_run:
            int8 = _Int8(self.card, rates=self._rates)
            implementation(self.name, op)(int8, **arguments)
            for cost in int8.costs:
                self._spend(*cost, 1)
            return
        launcher = _Launcher(self.card)
        implementation(self.name, op)(launcher, **arguments)
        if self.in_dry_run:
            return
        if op.family == "attention":
            computing = _attention_flops(op, arguments) / (ATTENTION_REACHES * self._rates.flops)
        else:
            computing = launcher.flops / (PRODUCTS_REACH * self._rates.flops)
        launches = len(launcher.launches) + launcher.products
        self._spend(self._kind(op, arguments), computing, bytes_moved(op, arguments), launches)

    def _run_itemized(self, op: Op, arguments: dict[str, Any]) -> None:
        launcher = _Itemized(self.card, rank=self._rank)
        implementation(self.name, op)(launcher, **arguments)
        kind, reach = _ITEMIZED[_forward(op)]
        for flops, nbytes, integers in launcher.costs:
            computing = flops / (reach * self._rates.flops) + integers / self._rates.integers
            self._spend(kind, computing, nbytes, 1)

    def _clear(self, array: Array) -> None:
        self._spend("The rest", 0, array.nbytes, 1)

    def _copy(self, source: Array, target: Array) -> None:
        self._spend("The rest", 0, 2 * source.nbytes, 1)

    def _spend(self, kind: str, computing: float, nbytes: int, launches: int) -> None:
        moving = nbytes / (BYTES_REACH * self._rates.nbytes)
        self.seconds[kind] += max(computing, moving) + launches * LAUNCH_SECONDS

    def _kind(self, op: Op, arguments: Mapping[str, Any]) -> str:
        place = watch.place.get()
        if "loss" in place:
            return "Head"
        if op.name == "matmul" and "optimizer" not in place:
            # The adapters of query, key and value share a product, which is still thin.
            is_thin = min(*arguments["a"].shape[-2:], *arguments["out"].shape[-2:]) <= 3 * self._rank
            return "Adapters" if is_thin else "Blocks' products"
        if _forward(op) == "low_rank":
            return "Adapters"
        return {"attention": "Attention", "quantized": "Converting"}.get(op.family, "The rest")


def _forward(op: Op) -> str:
    return op.name.removesuffix("_backward")


def _attention_flops(op: Op, arguments: Mapping[str, Any]) -> int:
    """Forward has two products for each score. Backward has seven, as both of its passes make the scores again."""
    rows, length, _ = arguments["qkv"].shape
    behind, ahead = arguments["scoring"].reach(length)
    places = np.arange(length)
    scores = int((np.minimum(places, behind) + 1 + np.minimum(places[::-1], ahead)).sum())
    products = 2 if op.name == "attention" else 7
    return 2 * products * rows * scores * arguments["heads"].query * arguments["heads"].size


def bytes_moved(op: Op, arguments: Mapping[str, Any]) -> int:
    total = 0
    for name, array in arguments.items():
        if not isinstance(array, Array):
            continue
        if name in op.gathers:  # a row for each token
            total += arguments["out"].size * array.dtype.itemsize
        elif name == "dtable":
            total += 2 * arguments["dout"].nbytes
        elif name in op.updates and name != "narrow" and op.name != "binary" and arguments.get("add", True):
            total += 2 * array.nbytes
        else:
            total += array.nbytes
    return total


def table(rates: Rates) -> Iterator[list[str]]:
    yield ["Work", "Tokens/s", *KINDS]
    for name, context, flags in WORK:
        spec = spec_of(**(MODELS | HYBRIDS)[name], context=context, **flags)
        shown = f"`{spelled_flags(flags)}`"
        if "recompute" not in flags:
            spec = fit_same_bits(spec, Budget(BUDGET, host=HOST_BUDGET), recompute=True, offload=True)
            offload = f" --offload {spelled(spec.offload)}" if spec.offload else ""
            shown += f", where the planner takes `--recompute {spec.recompute}{offload}`"
        seconds = update_seconds(spec, rates)
        yield [
            f"{name}, {context:,} tokens, {shown}",
            f"{tokens_a_second(spec, seconds):,.0f}",
            *(f"{seconds[kind] / sum(seconds.values()):.0%}" for kind in KINDS),
        ]


def main() -> None:
    parser = argparse.ArgumentParser("python -m profiling.modelled")
    parser.add_argument("--card", choices=_BANDWIDTHS, default=USUAL_CARD, metavar="NAME")
    card = parser.parse_args().card
    rates = rates_of(card)
    print(
        f"MODELLED for the {card}: {rates.flops / 1e12:g} TFLOP/s, {rates.nbytes / 1e9:g} GB/s. No GPU ran this.\n"
    )
    print(markdown(table(rates)))


if __name__ == "__main__":
    main()

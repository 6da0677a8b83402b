"""python -m profiling.benchmark [--device cpu]: each kernel family, against the device's own rates and PyTorch.

A memory-bound op is set against the bandwidth of a copy, and the others against a large product. Where PyTorch can
run on the device, its equivalent must give the same results, and the two take turns.
"""

import argparse
import itertools
from functools import partial
from typing import NamedTuple

import numpy as np

from gpudrop.backend import ops
from gpudrop.backend.dtypes import FLOAT32, FLOAT64
from gpudrop.backend.ops import Heads
from gpudrop.backend.select import select
from gpudrop.backend.table import TABLE
from gpudrop.selfcheck.samples import Samples, runs
from profiling.lines import kernel_line
from profiling.timing import Clock, show, summary, torch_for

# These touch only a sliver of their arrays, or have next to none.
UNTIMED = {"cache_store", "mean_loss", "tally", "clip_factor", "softmax_merge", "softmax_read"}
UNTIMED |= {"document_marks", "document_sums"}
TOLERANCE = {
    "float32": 1e-4,
    "bfloat16": 1e-2,
    "float16": 2e-3,
}  # of the norm of a difference, over the result's


class Sizes(NamedTuple):
    length: int
    width: int
    heads: Heads
    square: int  # the side of the product that the others are set against
    copied: int  # the floats in the copy that memory-bound ops are set against
    repeats: int


SIZES = {
    "toy": Sizes(16, 64, Heads(2, 1, 32), 32, 2**10, 3),
    "cpu": Sizes(128, 512, Heads(8, 2, 64), 1024, 2**24, 10),
    "cuda": Sizes(1024, 1024, Heads(16, 4, 64), 4096, 2**26, 30),
}


def sample_cases(samples, sizes):
    """The first case of each op, which training uses; also all three products, and attention with dropout."""
    length, width, heads = sizes.length, sizes.width, sizes.heads
    rows = 8 * length
    parameters = (max(rows * width, ops.CHUNK),) * 2
    yield from samples.matmul(rows, width, 3 * width)
    yield from samples.attention(runs(*[[length]] * 8), heads, dropped=True)
    seen = set(UNTIMED)
    for case in itertools.chain(
        samples.attention(runs(*[[length]] * 8), heads),
        samples.decode(8, 1, 4 * length - 1, 4 * length, heads),
        samples.choose(8, 16 * width),
        samples.embedding(rows, rows, width),
        samples.rmsnorm(rows, width),
        samples.rope(rows, heads),
        samples.qkv(rows, heads),
        samples.dropped_matmul(rows, width, 16, 3),
        samples.low_rank(rows, 16, (width, width, width)),
        samples.dequantize(rows, width, tokens=8),
        samples.int8(rows, width, 3 * width),
        samples.rmsnorm(rows, width, varied=True),
        samples.convolution(runs(*[[length]] * 8), width, 4),
        samples.delta(runs(*[[length]] * 8), ops.DeltaHeads(heads.kv, heads.query, heads.size, heads.size)),
        samples.gated_norm(rows * heads.query, heads.size),
        samples.swiglu(rows, 2 * width),
        samples.dropout(rows * width),
        samples.cross_entropy(rows // 8, 16 * width, 0),
        samples.softmax(rows, length),
        samples.clip(parameters),
        samples.optimizer(parameters),
        samples.muon(4, width, 2 * width),
        samples.fingerprint(parameters),
        samples.elementwise((rows, width), (rows, width)),
        samples.reduce(1, rows, width),
        samples.transpose(rows, width),
        samples.strided((8, length, heads.query, heads.size), (), (0, 2, 1, 3)),
    ):
        if case.op not in seen:
            seen.add(case.op)
            yield case


def flops(case):
    """None for an op that waits on memory. Attention counts the causal half, and no work that is done twice."""
    given = case.arguments
    if case.op == "matmul":
        return 2 * given["a"].size * given["out"].shape[1]
    if case.op == "orthogonalize":
        side = min(given["x"].shape[1:])
        return 2 * given["steps"] * side * (2 * given["x"].size + len(given["x"]) * side**2)
    if products := {"attention": 2, "attention_backward": 4}.get(case.op):
        return products * given["out"].size * given["out"].shape[1]
    return None


def array_bytes(case):
    """Each array once, or twice if it is read and written. Skipped rows count, so this is nominal."""
    updates = TABLE[case.op].updates
    arrays = ((name, value) for name, value in case.arguments.items() if isinstance(value, np.ndarray))
    return sum(value.nbytes * (2 if name in updates else 1) for name, value in arrays)


def in_turns(clock, repeats, *works):
    """A summary for each. The first round compiles and fills the pools, and is not counted."""
    rounds = [[clock.span(work) for work in works] for _ in range(1 + repeats)]
    return [summary([span() for span in spans]) for spans in zip(*rounds[1:], strict=True)]


def disagreement(case, backend, theirs):
    """The largest relative difference in a result. One beyond rounding ends the benchmark."""
    ours, largest = case.run(backend), 0.0
    for name, result in theirs.items():
        expected, found = ours[name].astype(FLOAT64), result.detach().cpu().double().numpy()
        difference = float(np.linalg.norm(found - expected) / (np.linalg.norm(expected) or 1))
        if not difference <= TOLERANCE[case.dtype.name]:
            raise SystemExit(f"{case}: PyTorch's `{name}` differs from ours by {difference:.1e} of its norm")
        largest = max(largest, difference)
    return largest


def time_case(case, backend, timer):
    placed = {
        name: backend.upload(v) if isinstance(v, np.ndarray) else v for name, v in case.arguments.items()
    }
    work, row = partial(getattr(ops, case.op), **placed), {"name": str(case)}
    if torch_for(backend):
        from profiling.torch_ops import work_for

        if checked := work_for(case, backend.name, our_mask=True):
            difference = disagreement(case, backend, checked())
            ours, theirs = timer(work, work_for(case, backend.name))
            return row | ours | {"torch": theirs | {"difference": difference}}
    return row | timer(work)[0]


def kernels(backend, dtype, sizes):
    timer, samples = partial(in_turns, Clock(backend), sizes.repeats), Samples(dtype)
    source, target = (backend.reserve((sizes.copied,), FLOAT32) for _ in range(2))
    copy = {"name": "copy", **timer(partial(backend.copy, source, target))[0]}
    copy["GB/s"] = 2 * source.nbytes / copy["median_ms"] / 1e6
    square = next(samples.matmul(*[sizes.square] * 3))
    gemm = time_case(square, backend, timer)
    gemm["TFLOP/s"] = flops(square) / gemm["median_ms"] / 1e9
    yield from (copy, gemm)
    for case in sample_cases(samples, sizes):
        row = time_case(case, backend, timer)
        if flops(case):
            row["TFLOP/s"] = flops(case) / row["median_ms"] / 1e9
            row["of_gemm"] = row["TFLOP/s"] / gemm["TFLOP/s"]
        else:
            row["GB/s"] = array_bytes(case) / row["median_ms"] / 1e6
            row["of_copy"] = row["GB/s"] / copy["GB/s"]
        yield row


def main():
    parser = argparse.ArgumentParser("python -m profiling.benchmark", description=__doc__.partition(": ")[2])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--toy", action="store_true", help="sizes that only try the script")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    backend = select(options.device)
    if backend.name == "cuda" and (torch := torch_for(backend)):
        torch.cuda.set_stream(
            torch.cuda.ExternalStream(backend.gpu.stream.ptr)
        )  # where the clock's events are
    rows = kernels(backend, backend.default_dtype, SIZES["toy" if options.toy else options.device])
    show(backend, rows, kernel_line, as_json=options.json)


if __name__ == "__main__":
    main()

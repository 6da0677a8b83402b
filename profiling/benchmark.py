"""python -m profiling.benchmark [--toy]: each kernel family, in the default dtype, as JSON.

An op is timed by CUDA events, each time behind large copies: they empty the cache, and keep the card busy while
the host launches. A memory-bound op is set against the bandwidth of a copy, and the others against a large product.
"""

import argparse
import itertools
import json

import numpy as np

from gpudrop.backend import ops
from gpudrop.backend.dtypes import FLOAT32
from gpudrop.backend.ops import Heads
from gpudrop.backend.select import select
from gpudrop.backend.table import TABLE
from gpudrop.selfcheck.samples import Samples, runs
from profiling.timing import heading, summary

# These touch only a sliver of their arrays, or have next to none.
UNTIMED = {"cache_store", "mean_loss", "tally", "clip_factor"}


def sample_cases(samples, *, toy):
    """The first case of each op, which is the one that training uses, and all three products."""
    length, width = (16, 64) if toy else (1024, 1024)
    rows, heads = 8 * length, Heads(2, 1, 32) if toy else Heads(16, 4, 64)
    parameters = (rows * width,) * 2
    yield from samples.matmul(rows, width, 3 * width)
    seen = set(UNTIMED)
    for case in itertools.chain(
        samples.attention(runs(*[[length]] * 8), heads),
        samples.decode(8, 1, 4 * length - 1, 4 * length, heads),
        samples.embedding(rows, rows, width),
        samples.rmsnorm(rows, width),
        samples.rope(rows, heads),
        samples.swiglu(rows, 2 * width),
        samples.dropout(rows * width),
        samples.cross_entropy(rows // 8, 16 * width, 0),
        samples.clip(parameters),
        samples.optimizer(parameters),
        samples.fingerprint(parameters),
        samples.elementwise((rows, width), (rows, width)),
        samples.reduce(1, rows, width),
        samples.transpose(rows, width),
    ):
        if case.op not in seen:
            seen.add(case.op)
            yield case


def flops(case):
    """None for an op that waits on memory. Attention counts the causal half, and no work that is done twice."""
    given = case.arguments
    if case.op == "matmul":
        return 2 * given["a"].size * given["out"].shape[1]
    if products := {"attention": 2, "attention_backward": 4}.get(case.op):
        return products * given["out"].size * given["out"].shape[1]
    return None


def array_bytes(case):
    """Each array once, or twice if it is read and written. Skipped rows count, so this is nominal."""
    updates = TABLE[case.op].updates
    arrays = ((name, value) for name, value in case.arguments.items() if isinstance(value, np.ndarray))
    return sum(value.nbytes * (2 if name in updates else 1) for name, value in arrays)


class Stopwatch:
    def __init__(self, backend, *, toy):
        self.backend, self.repeats = backend, 3 if toy else 30
        self.source, self.target = (backend.reserve((2**10 if toy else 2**26,), FLOAT32) for _ in range(2))

    def copy(self):
        self.backend.copy(self.source, self.target)

    def time(self, work):
        gpu, spans = self.backend.gpu, []
        work()  # compiles, and fills the pool
        for _ in range(self.repeats):
            for _ in range(4):
                self.copy()
            start = gpu.stream.record()
            work()
            spans.append((start, gpu.stream.record()))
        self.backend.synchronize()
        return summary([gpu.cupy.cuda.get_elapsed_time(*span) for span in spans])

    def time_case(self, case):
        placed = {
            name: self.backend.upload(value) if isinstance(value, np.ndarray) else value
            for name, value in case.arguments.items()
        }
        return {"name": str(case), **self.time(lambda: getattr(ops, case.op)(**placed))}


def kernels(backend, *, toy):
    watch, samples = Stopwatch(backend, toy=toy), Samples(backend.default_dtype)
    square = next(samples.matmul(*[32 if toy else 4096] * 3))
    copy, gemm = {"name": "copy", **watch.time(watch.copy)}, watch.time_case(square)
    copy["GB/s"] = 2 * watch.source.nbytes / copy["median_ms"] / 1e6
    gemm["TFLOP/s"] = flops(square) / gemm["median_ms"] / 1e9
    rows = [copy, gemm]
    for case in sample_cases(samples, toy=toy):
        row = watch.time_case(case)
        if flops(case):
            row["TFLOP/s"] = flops(case) / row["median_ms"] / 1e9
            row["of_gemm"] = row["TFLOP/s"] / gemm["TFLOP/s"]
        else:
            row["GB/s"] = array_bytes(case) / row["median_ms"] / 1e6
            row["of_copy"] = row["GB/s"] / copy["GB/s"]
        rows.append(row)
    return rows


def main():
    parser = argparse.ArgumentParser("python -m profiling.benchmark")
    parser.add_argument("--toy", action="store_true")
    toy, backend = parser.parse_args().toy, select("cuda")
    print(json.dumps({**heading(backend), "rows": kernels(backend, toy=toy)}))


if __name__ == "__main__":
    main()

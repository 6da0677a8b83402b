"""python -m profiling.planning: how long `plan` takes to answer, on this CPU, for large jobs that fit or do not."""

import multiprocessing
import time
from collections.abc import Iterator

import gpudrop as gd
from gpudrop.memory.budget import size
from profiling.memory import BUDGET, markdown
from profiling.shapes import MODELS, spelled_flags

_QLORA = {"lora": 16, "quantize": "nf4"}
JOBS = [
    ("Qwen3-1.7B", {"lora": 16, "context": 2048}),
    ("Qwen3-4B", _QLORA | {"context": 2048}),
    ("Qwen3-4B", _QLORA | {"context": 32_768}),
    ("Llama-3.1-8B", _QLORA | {"context": 32_768}),
    ("Llama-3.1-8B", _QLORA | {"context": 2048, "batch": 64}),
    ("Llama-3.1-8B", {"context": 2048}),
    ("Llama-3.1-70B", _QLORA | {"context": 2048}),
]


def timed(name: str, flags: dict[str, object]) -> list[str]:
    began = time.process_time()
    plan = gd.plan(**MODELS[name], **flags, memory=BUDGET, host_memory="28GB")
    seconds = time.process_time() - began
    verdict = plan.problem or f"it fits in {size(plan.peak_bytes)}"
    return [f"{name} `{spelled_flags(flags)}`", f"{seconds:.1f}", verdict]


def table() -> Iterator[list[str]]:
    yield ["Job", "Seconds", "Answer"]
    with multiprocessing.Pool(1, maxtasksperchild=1) as pool:  # so that no job gains from another's tries
        yield from pool.starmap(timed, JOBS, chunksize=1)


if __name__ == "__main__":
    print(markdown(table()))

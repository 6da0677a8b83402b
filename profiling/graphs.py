"""python -m profiling.graphs [--toy]: the memory that a deep model's graphs take, as JSON.

QLoRA runs at Qwen3-4B's depth, first eagerly and then as graphs. What the card then lacks is theirs. The model is
narrow, since the width changes no count of kernels.
"""

import argparse
import json
from dataclasses import replace

import psutil

import gpudrop as gd
from gpudrop.backend.base import Backend
from gpudrop.backend.cuda.gpu import graph_kernel_bytes
from gpudrop.backend.select import select
from gpudrop.model.architecture import Architecture
from gpudrop.model.network import Network
from gpudrop.model.quantized import Quantization
from gpudrop.model.weight import first_values
from profiling.workload import WARM_UP, WORKLOADS, Workload

_TOY = WORKLOADS["toy"]
DEEP = replace(
    _TOY,
    config=gd.DecoderConfig(
        vocab_size=1024, width=512, layers=36, heads=4, kv_heads=1, ffn_width=1024, context=256, qk_norm=True
    ),
)


def measure(workload: Workload, backend: Backend) -> dict[str, int]:
    """`taken_for` is what the bound on the live graphs supposes that a kernel needs."""
    adapter = gd.LoRA(16, dropout=0.05).adapter()
    architecture = Architecture(workload.config, adapter=adapter, quantization=Quantization())
    network = Network.on(architecture, backend, None)
    model = gd.Decoder.around(network, first_values(architecture.weights, 1))
    trainer = workload.trainer(backend, model=model, recompute="block")
    free, resident, kernels = [], [], []
    for capture in (False, True):
        trainer.passes.programs.capture = capture
        for update in range(WARM_UP):
            trainer.epoch(workload.group(update))
        backend.synchronize()
        free.append(backend.room())
        resident.append(psutil.Process().memory_info().rss)
        kernels.append(backend.graphs.kernels)
    if kernels[1] == kernels[0]:
        raise SystemExit("no graph was made")
    return {
        "kernels": kernels[1] - kernels[0],
        "card_bytes": free[0] - free[1],
        "host_bytes": resident[1] - resident[0],
        "taken_for": graph_kernel_bytes(backend.gpu.driver_version),
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m profiling.graphs")
    parser.add_argument("--toy", action="store_true")
    workload, backend = DEEP, select("cuda")
    if parser.parse_args().toy:
        workload = _TOY
    backend.graphs.most_kernels = None
    print(json.dumps(measure(workload, backend)))


if __name__ == "__main__":
    main()

"""python -m profiling.offload: whole updates with parts on the host, side by side with none.

Every side must have the fingerprints of the first, through its eager updates and its graphs.
"""

import argparse
from dataclasses import replace
from functools import partial

import gpudrop as gd
from gpudrop.backend.offload.parts import as_offload
from gpudrop.backend.select import select
from gpudrop.model.network import Network
from gpudrop.model.quantized import Quantization
from profiling.lines import update_line
from profiling.timing import show
from profiling.updates import Ours, side_by_side
from profiling.workload import DROPOUT, WORKLOADS

# What the planner takes for a model that is a little too large, and for one that is far too large.
OFFLOADS = {
    "full": ["none", "masters,moments", "all"],
    "QLoRA": ["none", "embedding,inputs", "all"],
}


class Offloaded(Ours):
    """It keeps the fingerprint of each update in a list."""

    def __init__(self, workload, architecture, weights, offload, fingerprints):
        network = Network.on(architecture, "cuda", None, as_offload(offload))
        model = gd.Decoder.around(network, weights.items())
        super().__init__(workload, "cuda", DROPOUT, model=model, recompute="block", lanes=1)
        self._fingerprints = fingerprints

    def update(self, number):
        figures = super().update(number)
        self._fingerprints.append(self.trainer.fingerprint())
        return figures


def compare(name, method, backend, rounds):
    workload = WORKLOADS[name]
    source = gd.Decoder(
        workload.config, seed=1, device="cuda", lora=gd.LoRA(16) if method == "QLoRA" else None
    )
    architecture = source.network.architecture
    weights = {name: weight.numpy() for name, weight in source.network.weights.items()}
    del source
    if method == "QLoRA":
        architecture = replace(architecture, quantization=Quantization())
    found = {offload: [] for offload in OFFLOADS[method]}
    sides = {
        offload: partial(Offloaded, workload, architecture, weights, offload, its)
        for offload, its in found.items()
    }
    rows = list(side_by_side(f"{name}, {method}", workload, sides, backend, rounds))
    check(method, found)
    return rows


def check(method, found):
    """The sides take turns of equal time, so some make more updates than others."""
    plain = found["none"]
    if len(set(plain)) <= 1:
        raise SystemExit(f"{method}: the weights never changed")
    for offload, fingerprints in found.items():
        for update, (ours, theirs) in enumerate(zip(fingerprints, plain, strict=False), 1):
            if ours != theirs:
                raise SystemExit(f"{method}: --offload {offload} has other bits after update {update}")


def main():
    parser = argparse.ArgumentParser("python -m profiling.offload", description=__doc__.splitlines()[0])
    parser.add_argument("--shape", choices=WORKLOADS, default="laptop-4x16", help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--json", action="store_true")
    options, backend = parser.parse_args(), select("cuda")
    rows = (row for method in OFFLOADS for row in compare(options.shape, method, backend, options.rounds))
    show(backend, rows, update_line, as_json=options.json)


if __name__ == "__main__":
    main()

"""python -m profiling.updates --device cpu: whole updates against PyTorch, side by side in one run.

Every side starts from the same weights, and gets the same tokens. Those without dropout must agree on the loss and
the gradient norm of the first updates. The sides then take turns, so that a busy spell falls on all of them.
"""

import argparse
import gc
import time
from dataclasses import dataclass, field
from functools import partial

import numpy as np

import gpudrop as gd
from gpudrop.backend.select import select
from gpudrop.dropout.policy import Policy
from gpudrop.model.batch import prepacked
from gpudrop.training.spec import JobSpec
from profiling import modelled
from profiling.lines import update_line
from profiling.timing import show, summary, torch_for
from profiling.workload import CLIP, DROPOUT, WARM_UP, WORKLOADS, Feed

USUAL = {
    "cpu": ["tiny", "laptop-2"],
    "cuda": ["tiny", "laptop-1", "8gb-gpu-core", "laptop-16", "smollm2-135m"],
}
OURS = "gpudrop"
TOLERANCE = {"float32": 1e-4, "bfloat16": 3e-2, "float16": 3e-2}
_TURN_SECONDS = 0.25


class Ours:
    def __init__(self, workload, device, dropout=0.0, **options):
        self.trainer = workload.trainer(device, dropout=dropout, **options)
        self.feed = Feed(workload.every, lambda *place: prepacked(workload.batch(*place)))
        network = self.trainer.model.network
        self.spec = JobSpec(
            model=network.architecture,
            card=network.backend.card,
            dtype=network.dtype.name,
            optimizer=gd.AdamW,
            dropout=Policy(dropout, 1),
            clip=CLIP,
            batch=workload.rows,
            every=workload.every,
            lanes=options.get("lanes"),
            recompute=options.get("recompute", "none"),
        )

    def update(self, number):
        """The loss and the gradient norm. The fingerprint is taken too, as it is in every run."""
        with self.trainer.meanwhile(partial(self.feed.prepare_first_of, number + 1)):
            (update,) = self.trainer.epoch(self.feed.group(number))
        self.trainer.fingerprint()
        return [update.loss, update.grad_norm]


@dataclass
class Side:
    """A trainer that is warm. `peak_bytes` is the card's memory that it then holds, as the driver counts it."""

    name: str
    trainer: Ours
    first_figures: list
    peak_bytes: int | None
    turns: list = field(default_factory=list)  # the milliseconds of each update in each

    @classmethod
    def warmed(cls, name, make, backend):
        before = _free_bytes(backend, release=True)
        trainer = make()
        figures = [trainer.update(number) for number in range(WARM_UP)]
        return cls(name, trainer, figures, before and before - _free_bytes(backend))

    def take_turn(self, seconds):
        """By the host's clock, since an update ends with a wait for the device."""
        done, turn = WARM_UP + sum(map(len, self.turns)), []
        while not turn or sum(turn) < seconds * 1e3:
            began = time.perf_counter()
            self.trainer.update(done + len(turn))
            turn.append((time.perf_counter() - began) * 1e3)
        self.turns.append(turn)


def _free_bytes(backend, *, release=False):
    if backend.name == "cpu":
        return None
    if release:
        gc.collect()
        backend.gpu.cupy.get_default_memory_pool().free_all_blocks()
        if torch := torch_for(backend):
            torch.cuda.empty_cache()
    return backend.gpu.cupy.cuda.runtime.memGetInfo()[0]


def makers(workload, backend, mode):
    """How to make each side, by its name."""
    sides = {OURS: partial(Ours, workload, backend.name)}
    sides[f"{OURS}, dropout"] = partial(Ours, workload, backend.name, DROPOUT)
    if torch := torch_for(backend):
        from profiling.torch_decoder import Trainer

        torch.compiler.reset()
        weights = {name: p.numpy() for name, p in workload.model("cpu").parameters().items()}
        theirs = partial(Trainer, workload, weights, backend.name, backend.default_dtype.name)
        sides["torch eager"] = theirs
        sides["torch eager, dropout"] = partial(theirs, dropout=DROPOUT)
        if mode:
            sides[f"torch {mode}"] = partial(theirs, mode=mode)
    return sides


def disagreement(side, ours, tolerance):
    """The largest relative difference in the first losses and norms. One beyond rounding ends the benchmark."""
    difference = float(np.abs(np.divide(side.first_figures, ours.first_figures) - 1).max())
    if not difference <= tolerance:
        raise SystemExit(f"{side.name} computes {side.first_figures}, but {OURS} {ours.first_figures}")
    return difference


def modelled_update(spec):
    """For the card that it runs on or, if the model does not know that one, for its usual card."""
    card = spec.card.name
    if modelled.rates_of(card) is None:
        card = modelled.USUAL_CARD
    seconds = modelled.update_seconds(spec, modelled.rates_of(card))
    return {
        "card": card,
        "ms": sum(seconds.values()) * 1e3,
        "tokens/s": modelled.tokens_a_second(spec, seconds),
        "seconds": seconds,
    }


def compare(name, backend, *, mode, rounds):
    return side_by_side(name, WORKLOADS[name], makers(WORKLOADS[name], backend, mode), backend, rounds)


def side_by_side(name, workload, makers, backend, rounds, tolerances=None):
    """A row for each side. Its `time_ratio` to the first one's is taken round by round: p10, median and p90.

    On a card, the first also has its `modelled` time. Sides that compute otherwise have `tolerances`.
    """
    sides = [Side.warmed(*maker, backend) for maker in makers.items()]
    ours, dtype = sides[0], backend.default_dtype.name
    allowed = dict.fromkeys(makers, TOLERANCE[dtype]) | (tolerances or {})
    differences = {
        s.name: disagreement(s, ours, allowed[s.name]) for s in sides[1:] if "dropout" not in s.name
    }
    for first in range(rounds):
        for side in sides[first % len(sides) :] + sides[: first % len(sides)]:
            side.take_turn(0 if name.startswith("toy") else _TURN_SECONDS)
    for side in sides:
        times = summary(np.concatenate(side.turns))
        ratios = [np.median(its) / np.median(our) for its, our in zip(side.turns, ours.turns, strict=True)]
        row = {
            "name": f"{name}: {side.name}",
            **times,
            "tokens/s": workload.tokens / times["median_ms"] * 1e3,
            "time_ratio": np.quantile(ratios, [0.1, 0.5, 0.9]).tolist(),
            "peak_bytes": side.peak_bytes,
            "difference": differences.get(side.name),
        }
        if side is ours and backend.card:
            row["modelled"] = modelled_update(ours.trainer.spec)
        yield row


def main():
    parser = argparse.ArgumentParser("python -m profiling.updates", description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=USUAL, default="cuda")
    parser.add_argument(
        "--shape", choices=WORKLOADS, action="append", help="default: the device's usual ones"
    )
    parser.add_argument("--compile", metavar="MODE", help="default: max-autotune on a GPU, none on the CPU")
    parser.add_argument("--rounds", type=int, default=12, help="default: %(default)s")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    backend = select(options.device)
    mode = options.compile or ("max-autotune" if options.device == "cuda" else None)
    names = options.shape or USUAL[options.device]
    rows = (row for name in names for row in compare(name, backend, mode=mode, rounds=options.rounds))
    show(backend, rows, update_line, as_json=options.json)


if __name__ == "__main__":
    main()

"""The nearest flags that fit, for a job that does not."""

from collections.abc import Iterator
from dataclasses import replace

from gpudrop.backend.offload.parts import NO_PART
from gpudrop.errors import InputError
from gpudrop.memory.budget import Budget, size
from gpudrop.memory.fitting import fit
from gpudrop.memory.footprint import least_state
from gpudrop.memory.offloading import offloaded
from gpudrop.model.lora import LoRA
from gpudrop.model.quantized import Quantization
from gpudrop.training.spec import JobSpec

_USUAL_RANK = 16


def advice(asked: JobSpec, budget: Budget, *, may_adapt: bool = False, offload_is_given: bool = False) -> str:
    """The nearest flags that would fit: the same update if that can be had, else a shorter context, or adapters."""
    ways, plain = [], replace(asked, offload=NO_PART)
    for spec in (plain, *(_lighter(plain) if may_adapt else ())):
        try:
            found = _nearest(spec, budget)
        except InputError:  # no adapter would train: the model has no linear layers, or --freeze covers them
            if spec is plain:
                raise
            break
        if found:
            ways.append(
                " ".join(
                    _flags(asked, found)
                    + ["--offload auto"] * (offload_is_given and found.offload != asked.offload)
                )
            )
            if found.config.context == asked.config.context:
                break
    if ways:
        return f"it fits with {', or with '.join(ways)}"
    if least_state(plain) > budget.total + budget.host:
        return f"its weights, gradients and moments alone take {size(least_state(plain))}; choose a smaller --model"
    return "no batch or context is small enough; choose a smaller --model"


def _nearest(spec: JobSpec, budget: Budget) -> JobSpec | None:
    context = spec.config.context if least_state(spec) <= budget.total + budget.host else 0
    while context:
        shorter = replace(spec, model=spec.model.with_context(context))
        for batch in (False, True):
            if found := fit(shorter, budget, recompute=True, batch=batch, lanes=True):
                return found
        one_lane = replace(shorter, lanes=1) if shorter.lane_count > 1 and shorter.ranks == 1 else shorter
        by_rows = replace(shorter, batch=1, every=shorter.batch * shorter.every, lanes=1)
        for one in (shorter, one_lane, by_rows if shorter.batch > 1 else shorter) if budget.host else ():
            if found := offloaded(one, budget, recompute=True):
                return found
        context //= 2
    return None


def _lighter(spec: JobSpec) -> Iterator[JobSpec]:
    """With an adapter, and then with a quantized base too."""
    model = spec.model
    if model.adapter is None:
        model = replace(model, adapter=LoRA(_USUAL_RANK).adapter())
        yield replace(spec, model=model)
    if model.quantization is None:
        yield replace(spec, model=replace(model, quantization=Quantization()))


def _flags(asked: JobSpec, found: JobSpec) -> list[str]:
    before, after = (
        {
            "lora": w.model.adapter and w.model.adapter.rank,
            "quantize": w.model.quantization and "nf4",
            "context": w.config.context,
            "batch": w.batch,
            "every": w.every,
            "lanes": w.lanes,
            "recompute": w.recompute,
        }
        for w in (asked, found)
    )
    return [f"--{name} {value}" for name, value in after.items() if value != before[name]]

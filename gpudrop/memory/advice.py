"""The nearest flags that fit, for a job that does not."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from gpudrop.backend.offload.parts import EVERY_PART, NO_PART
from gpudrop.base.errors import InputError
from gpudrop.memory.budget import Budget
from gpudrop.memory.fitting import fit_shape, fits
from gpudrop.memory.footprint import least_state
from gpudrop.memory.offloading import least_offload
from gpudrop.model.lora import LoRA
from gpudrop.model.quantized import Quantization
from gpudrop.training.spec import JobSpec

_USUAL_RANK = 16


def advice(asked: JobSpec, budget: Budget, *, may_adapt: bool = False, chosen: Collection[str] = ()) -> str:
    """The nearest flags that would fit: the same update if that can be had, else a shorter context, or adapters.

    The settings that are `chosen` for the user need no flag.
    """
    ways, plain = [], replace(asked, offload=NO_PART)
    for spec in (plain, *(_lighter(plain) if may_adapt else ())):
        try:
            found = _nearest(spec, budget)
        except InputError:  # no adapter would train: the model has no linear layers, or --freeze covers them
            if spec is plain:
                raise
            break
        if found:
            before, after = _flags(asked), _flags(found)
            if found.offload or asked.offload:
                after["offload"] = "auto"
            changes = [name for name in after if after[name] != before.get(name) and name not in chosen]
            ways.append(" ".join(f"--{name} {after[name]}" for name in changes))
            if found.config.context == asked.config.context:
                break
    if ways:
        return f"it fits with {', or with '.join(ways)}"
    if is_hopeless(plain, budget):
        return "no batch or context changes that; choose a smaller --model"
    return "no batch or context is small enough; choose a smaller --model"


def is_hopeless(spec: JobSpec, budget: Budget) -> bool:
    """Whether the card and the host together cannot hold even its weights, gradients and moments."""
    return least_state(replace(spec, offload=NO_PART)) > budget.total + budget.host


def _nearest(spec: JobSpec, budget: Budget) -> JobSpec | None:
    if is_hopeless(spec, budget):
        return None
    context = spec.config.context
    while context:
        shorter = replace(spec, model=spec.model.with_context(context))
        for batch in (False, True):
            found = fit_shape(shorter, budget, recompute=True, batch=batch, lanes=True)
            if found:
                return found
        if budget.host:
            found = _nearest_with_offload(replace(shorter, recompute="block"), budget)
            if found:
                return found
        context //= 2
    return None


def _nearest_with_offload(spec: JobSpec, budget: Budget) -> JobSpec | None:
    """Any parts that fit will do, so all of them are tried before the search for the best."""
    shapes = [spec]
    if spec.lane_count > 1 and spec.ranks == 1:
        shapes.append(replace(spec, lanes=1))
    if spec.batch > 1:
        shapes.append(replace(spec, batch=1, every=spec.batch * spec.every, lanes=1))
    for shape in shapes:
        everything = replace(shape, offload=EVERY_PART)
        if fits(everything, budget) or least_offload(shape, budget) is not None:
            return everything
    return None


def _lighter(spec: JobSpec) -> Iterator[JobSpec]:
    """With an adapter, and then with a quantized base too."""
    model = spec.model
    if model.adapter is None:
        model = replace(model, adapter=LoRA(_USUAL_RANK).adapter())
        yield replace(spec, model=model)
    if model.quantization is None:
        yield replace(spec, model=replace(model, quantization=Quantization()))


def _flags(spec: JobSpec) -> dict[str, object]:
    return {
        "lora": spec.model.adapter and spec.model.adapter.rank,
        "quantize": spec.model.quantization and "nf4",
        "context": spec.config.context,
        "batch": spec.batch,
        "every": spec.every,
        "lanes": spec.lanes,
        "recompute": spec.recompute,
    }

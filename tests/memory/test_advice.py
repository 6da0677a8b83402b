"""What a run that does not fit is told to try."""

import pytest

import gpudrop as gd
from gpudrop.memory.budget import Budget
from gpudrop.memory.placement import advice
from gpudrop.model.architecture import Architecture
from gpudrop.model.code import as_code
from gpudrop.training.spec import JobSpec


def without_linear_layers(config):
    return gd.Transformer(config, lambda config: gd.Stack([]))


@pytest.mark.parametrize("options", [{"freeze": ("blocks",)}, {"code": as_code(without_linear_layers)}])
def test_a_model_that_can_take_no_adapter_is_told_of_its_memory_and_not_of_adapters(options):
    spec = JobSpec(
        model=Architecture(gd.DecoderConfig.preset("bridge"), **options),
        card=None,
        dtype="float32",
        optimizer=gd.AdamW,
        dropout=gd.Dropout(0.0, seed=0).policy,
    )
    assert "choose a smaller --model" in advice(spec, Budget(1000), may_adapt=True)

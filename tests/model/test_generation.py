"""Many prompts at once: each gets the answer that it would get alone."""

import gc
from dataclasses import replace

import numpy as np
import pytest

import gpudrop as gd
from gpudrop.backend import ops, watch
from gpudrop.backend.offload.parts import as_offload
from gpudrop.inference.loading import generating
from gpudrop.memory.footprint import of_inference
from gpudrop.model.architecture import Architecture
from gpudrop.model.cache import Cache
from gpudrop.model.decoding import Sampling
from gpudrop.model.generation import STEPS_A_WAIT, Prompt, TextGenerator
from gpudrop.model.network import Network
from tests import emulator
from tests.formats.families import DISTINCT, write_family
from tests.formats.tools import write_base
from tests.model.test_state import CONFIG, Averaging, Sharing, model_of
from tests.strictness import card
from tests.support import TENSOR_CORE

PROMPTS = [
    Prompt(np.random.default_rng(length).integers(1, 11, size=length), most, number)
    for number, (length, most) in enumerate([(9, 4), (1, 11), (3, 2), (14, 9), (6, 5)])
]
Uncached = type("Uncached", (Averaging,), {"cacheable": False})


def generator_of(model, sampling=None, ends=lambda ids: ids[-1] < 2, **options):
    return TextGenerator(model.network, sampling or Sampling(), ends, **{"rows": 3, "capacity": 20} | options)


def by_number(generator, prompts=PROMPTS, seed=1):
    return {(one.prompt.number, one.sample): one for one in generator.answers(prompts, seed)}


def contents(answers):
    return {key: (one.ids, one.log_probabilities) for key, one in answers.items()}


def assert_drawn_from(model, answer, temperature=1, atol=1e-5):
    logits = model.logits([[*answer.prompt.ids, *answer.ids[:-1]]])[0, -len(answer.ids) :]
    expected = gd.log_probabilities(logits / temperature, answer.ids).numpy()
    np.testing.assert_allclose(answer.log_probabilities, expected, atol=atol)


@pytest.mark.parametrize(
    ("block", "device"),
    [
        (gd.Block, "cpu"),
        (Averaging, "cpu"),
        (Sharing, "cuda"),
        pytest.param(Uncached, "cpu", marks=pytest.mark.slow),
    ],
)
def test_each_sample_has_the_model_s_probabilities_and_the_tokens_that_it_has_alone(block, device):
    model, sampling = model_of(block, device), Sampling(temperature=0.7)
    answers = by_number(generator_of(model, sampling, samples=2))
    assert len({tuple(one.ids) for one in answers.values()}) > len(PROMPTS)
    assert {one.ended for one in answers.values()} == {False, True}
    reference = model_of(block)
    alone = by_number(generator_of(reference, sampling, rows=1, samples=2), PROMPTS[::-1])
    for key, one in answers.items():
        prompt = one.prompt.ids.tolist()
        assert one.ids == alone[key].ids
        assert one.ids[-1] < 2 if one.ended else len(one.ids) == min(one.prompt.max_tokens, 21 - len(prompt))
        assert_drawn_from(reference, one, 0.7)


@pytest.mark.parametrize("family", DISTINCT)
@pytest.mark.slow
def test_every_family_has_the_probabilities_of_its_whole_forward(family, tmp_path):
    model = gd.load(write_family(tmp_path, family), device="cpu", dtype="float64")
    for one in generator_of(model, ends=lambda ids: False, samples=2).answers(PROMPTS[:2], 0):
        assert_drawn_from(model, one)


@pytest.mark.parametrize(("block", "shares"), [(gd.Block, True), (Averaging, False)])
def test_a_beginning_that_a_row_holds_is_not_run_again_unless_a_state_cannot_go_back(
    block, shares, monkeypatch
):
    model, fed, note = model_of(block), [], Cache.note
    monkeypatch.setattr(Cache, "note", lambda self, row, ids: (fed.extend(ids), note(self, row, ids)))
    prompts = [Prompt(np.array([1, 2, 3, 4, *[5 + n] * (1 + n)]), 2 + n % 2, n) for n in range(5)]
    answers = list(generator_of(model, rows=2, narrows=True).answers(prompts, 0))
    for one in answers:
        assert_drawn_from(model, one)
    assert len(fed) == sum(len(one.prompt.ids) + len(one.ids) - 1 for one in answers) - 16 * shares


def test_a_text_that_is_rewritten_goes_on_from_its_mark(monkeypatch):
    model, text = model_of(Averaging), np.arange(1, 11)
    generator, fed, note = generator_of(model, rows=1, recalls=True), [], Cache.note
    monkeypatch.setattr(Cache, "note", lambda self, row, ids: (fed.extend(ids), note(self, row, ids)))
    for ids, stable, again in [
        (text, 6, 10),
        ([*text[:7], 3, 3], 8, 3),
        ([*text[:7], 3, 4], 0, 1),
        ([1, 2, 9], 0, 3),
    ]:
        fed.clear()
        (answer,) = generator.answers([Prompt(np.array(ids), 3, stable=stable)], 0)
        assert_drawn_from(model, answer)
        assert len(fed) == again + len(answer.ids) - 1


@pytest.mark.emulated
@pytest.mark.parametrize("offload", ["none", "all"])
@pytest.mark.slow
def test_a_rehearsal_on_a_dry_card_shows_all_the_memory(offload):
    import cupy

    model, sampling, parts = Architecture(TENSOR_CORE), Sampling(repetition_penalty=2), as_offload(offload)
    sizes = {"rows": 3, "samples": 2, "capacity": 20}
    gc.collect()
    cupy.get_default_memory_pool().free_all_blocks()
    before = emulator.stats.live_bytes
    emulator.stats.reset()
    with card("sm_86") as backend, emulator.skipping_kernels():
        by_number(
            TextGenerator(Network.on(model, backend, "float16", parts), sampling, lambda ids: False, **sizes)
        )
        taken = emulator.stats.peak_bytes - before
        planned = of_inference(model, backend.card, "float16", generating(sampling, 14, **sizes), parts)
    assert taken <= planned.peak < taken + 2**14


def test_in_float32_greedy_answers_are_those_of_one_prompt_at_a_time():
    model = gd.Decoder(replace(CONFIG, width=32, tied=False), device="cpu")
    answers = by_number(
        generator_of(
            model,
            Sampling(temperature=0, repetition_penalty=3),
            lambda ids: False,
            capacity=30,
            rows=4,
            narrows=True,
        )
    )
    for prompt in PROMPTS:
        text = prompt.ids.tolist()
        for _ in range(prompt.max_tokens):
            logits = model.logits([text]).numpy()[0, -1]
            logits[text] = np.where(logits[text] < 0, logits[text] * 3, logits[text] / 3)
            text.append(int(logits.argmax()))
        assert answers[prompt.number, 0].ids == text[len(prompt.ids) :]


def test_a_prompt_goes_once_through_the_training_attention_for_all_its_samples():
    lengths = []

    def note(op, arguments, place):
        if op.name == ops.attention.__name__:
            lengths.append(arguments["qkv"].shape[1])

    with watch.setting(watch.observer, note):
        by_number(generator_of(model_of(gd.Block), samples=4))
    assert lengths == [len(one.ids) - 1 for one in PROMPTS if len(one.ids) > 1 for _ in range(CONFIG.layers)]


@pytest.mark.parametrize(("device", "dtype", "atol"), [("cpu", "float32", 1e-4), ("cuda", "float16", 0.05)])
def test_a_4_bit_base_is_multiplied_as_it_is_stored(device, dtype, atol, tmp_path):
    write_base(tmp_path, width=64, ffn_width=64, heads=2, head_size=32, layers=1, context=20)
    model, ran = gd.load(tmp_path, device=device, dtype=dtype, quantize="nf4", lora=gd.LoRA(2)), set()
    for weight in model.parameters().values():
        weight.assign(np.random.default_rng(0).normal(0, 0.1, weight.shape))
    with watch.setting(watch.observer, lambda op, *_: ran.add(op.name)):
        (answer,) = generator_of(model, ends=lambda ids: False).answers(PROMPTS[:1], 0)
    assert ran & {"dequantize", "nf4_matmul"} == {"nf4_matmul"}
    assert_drawn_from(model, answer, atol=atol)


@pytest.mark.slow
def test_offload_changes_no_bit_of_an_answer():
    def answers(offload):
        model = model_of(Averaging, "cuda", offload=offload)
        return contents(by_number(generator_of(model, rows=2, samples=2), PROMPTS[::2]))

    assert answers("all") == answers("none")


@pytest.mark.emulated
def test_a_step_is_one_graph_and_the_host_waits_only_now_and_then():
    generator, prompt = generator_of(model_of(gd.Block, "cuda"), ends=lambda ids: False), PROMPTS[1]
    by_number(generator, [prompt._replace(max_tokens=2)])
    emulator.stats.reset()
    by_number(generator, [prompt._replace(max_tokens=2 * STEPS_A_WAIT)])
    assert (emulator.stats.graph_launches, emulator.stats.waits) == (2 * STEPS_A_WAIT, 2)
    assert emulator.stats.allocations == emulator.stats.graphs_made == 0


@pytest.mark.slow
def test_it_serves_a_trainer_between_updates_in_its_arena_and_changes_no_bit_of_it():
    def trained(generates):
        model = model_of(gd.Block)
        trainer = gd.Trainer(model, gd.AdamW(model.parameters(), lr=0.1))
        generator, seen = generator_of(model), []
        for _ in range(3):
            trainer.step(gd.Batch([[1, 2, 3]], [[2, 3, 4]]))
            if generates:
                seen.append(contents(by_number(generator)))
                assert seen[-1] == contents(by_number(generator_of(model)))
        assert not seen or seen[0] != seen[-1]
        return trainer.fingerprint()

    assert trained(True) == trained(False)


def test_answers_cannot_go_on_after_the_weights_change_or_another_prompt_begins():
    model = model_of(gd.Block)
    generator = generator_of(model, ends=lambda ids: False)
    first, second = generator.growing(PROMPTS[:1], 0), generator.growing(PROMPTS[:1], 0)
    next(first), next(second)
    with pytest.raises(gd.StateError, match="a later prompt"):
        next(first)
    model.parameters()["final_gain"].assign(np.full(8, np.inf))
    with pytest.raises(gd.StateError, match="weights changed"):
        next(second)
    with pytest.raises(gd.NonFiniteError, match="no token can be chosen"):
        by_number(generator)
    with pytest.raises(gd.InputError, match="1 to 20 tokens"):
        by_number(generator, [Prompt(np.ones(21, int), 1)])

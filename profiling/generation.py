"""python -m profiling.generation: batched generation, against transformers' `generate`.

Both answer the same prompts of unequal lengths, greedily. With `--model` those are questions to a real model, whose
answers end by themselves. With `--shape` the weights and the prompts are
random, and every answer has `--max-tokens`. With `--count` nothing is timed: a step runs on a dry card.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import gpudrop as gd
from gpudrop.backend.array import Array
from gpudrop.backend.dry import DryBackend
from gpudrop.backend.table import Op
from gpudrop.checkpoints.models import open_model
from gpudrop.data.chat.messages import Chat
from gpudrop.data.tokenize.template import ChatTemplate
from gpudrop.memory.budget import DESIGN_CARD
from gpudrop.model.decoding import Sampling
from gpudrop.model.generation import STEPS_A_WAIT, Prompt, TextGenerator
from gpudrop.model.network import Network
from profiling.memory import markdown
from profiling.modelled import bytes_moved
from profiling.shapes import MODELS, spec_of, spelled_flags
from profiling.timing import is_emulated
from profiling.workload import WORKLOADS

GREEDY = Sampling(temperature=0)
BASES = [{}, {"quantize": "int8"}, {"quantize": "nf4"}]
_THINGS = (
    "the moon",
    "a violin",
    "bread",
    "the Nile",
    "a prime number",
    "chess",
    "rain",
    "a bee",
    "glass",
    "sleep",
)
_ASKING = (
    "What is {}?",
    "Say one word that goes with {}.",
    "Explain {} to a child of six, in a sentence or two.",
    "I am writing a short report for school, and my teacher wants it by Friday. Please list three facts about {}.",
    "My friend and I disagree. She says that nobody could find {} interesting, and I say that anything is, if you "
    "look at it closely enough. We have argued about it for a week now. Which of us is right? Answer briefly.",
)


class Counting(DryBackend):
    """It adds up what ops read and write, as `profiling.modelled` does, and the host's waits."""

    def __init__(self) -> None:
        super().__init__(DESIGN_CARD)
        self.moved = self.waits = 0

    def run(self, op: Op, arguments: dict[str, Any]) -> None:
        super().run(op, arguments)
        if self.in_dry_run:
            return
        if op.name == "cache_store":  # of the cache, it touches only the new tokens' places
            self.moved += 2 * arguments["positions"].size * arguments["cache"][:1].matrix()[:1].nbytes
        else:
            self.moved += bytes_moved(op, arguments)

    def _copy(self, source: Array, target: Array) -> None:
        self.moved += 2 * source.nbytes

    def _read(self, array: Array, out: Any) -> None:
        super()._read(array, out)
        self.waits += 1


def counted(model: str, rows: int, capacity: int, **flags: object) -> tuple[int, int, float]:
    """The bytes of the weights and the cache, those that a step moves when the cache is full, and its waits."""
    card, spec = Counting(), spec_of(**MODELS[model], context=capacity, lora=16, **flags)
    network = Network.on(spec.model, card, spec.dtype)
    generator = TextGenerator(network, Sampling(), lambda ids: False, rows=rows, capacity=capacity)
    generator._programs.capture = False
    stored = sum(card.held()[part] for part in ("weights", "embedding", "kv_cache"))
    list(generator.answers([Prompt(np.zeros(1, np.int32), STEPS_A_WAIT)] * rows, 0))
    return stored, card.moved // STEPS_A_WAIT, card.waits / STEPS_A_WAIT


def counts() -> Iterator[list[str]]:
    yield ["Qwen3-4B with `--lora 16`", "Weights and cache", "Moved by a step", "Ratio", "Waits a step"]
    for flags in BASES:
        stored, moved, waits = counted("Qwen3-4B", 8, 1024, **flags)
        name = f"`{spelled_flags(flags)}`" if flags else "bfloat16"
        yield [
            name,
            f"{stored / 2**30:.2f} GB",
            f"{moved / 2**30:.2f} GB",
            f"{moved / stored:.2f}",
            f"{waits:g}",
        ]


def questions(model: str, count: int) -> tuple[list[np.ndarray], tuple[int, ...]]:
    """Their ids, and those that end an answer."""
    tokenizer = open_model(model).tokenizer()
    texts = [form.format(thing) for thing in _THINGS for form in _ASKING]
    chats = [(0, Chat([{"role": "user", "content": texts[n % len(texts)]}])) for n in range(count)]
    return ChatTemplate(tokenizer).prompts(chats), tokenizer.stops


def rival(folder: str, ours: gd.Decoder, prompts: list, stops: tuple, most: int) -> Callable[[], list] | None:
    """All the prompts in one batch, padded on the left. None if transformers cannot run on our device."""
    try:
        import torch
        from transformers import AutoModelForCausalLM, GenerationConfig
    except ImportError:
        return None
    if ours.device == "cuda" and (is_emulated(ours.network.backend) or not torch.cuda.is_available()):
        return None
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, ours.dtype)).to(ours.device)
    model.generation_config = GenerationConfig(
        max_new_tokens=most, eos_token_id=list(stops) or None, pad_token_id=0
    )
    longest = max(map(len, prompts))
    padded = torch.tensor([[-1] * (longest - len(ids)) + ids.tolist() for ids in prompts], device=ours.device)

    def answer() -> list:
        rows = model.generate(padded.clamp(min=0), attention_mask=(padded >= 0).long())[:, longest:].tolist()
        return [row[: next((at + 1 for at, token in enumerate(row) if token in stops), None)] for row in rows]

    return answer


def compared(folder: str, prompts: list, stops: tuple, options: argparse.Namespace) -> dict[str, Any]:
    """The sides take turns. Ours makes its generator anew in each round, with its dry runs and its graph."""
    model, most = gd.load(folder, device=options.device, freeze="*"), options.max_tokens
    sizes = {"rows": min(options.rows, len(prompts)), "capacity": max(map(len, prompts)) + most}

    def ours() -> list:
        generator = TextGenerator(model.network, GREEDY, lambda ids: ids[-1] in stops, narrows=True, **sizes)
        made = generator.answers((Prompt(ids, most, number) for number, ids in enumerate(prompts)), 0)
        return [one.ids for one in sorted(made, key=lambda one: one.prompt.number)]

    sides = {"gpudrop": ours, "transformers": rival(folder, model, prompts, stops, most)}
    answers, processor, seconds = {}, {}, {name: [] for name, side in sides.items() if side}
    for _ in range(options.rounds):
        for name in seconds:
            began, used = time.perf_counter(), time.process_time()
            answers[name] = sides[name]()
            seconds[name].append(time.perf_counter() - began)
            processor.setdefault(name, []).append(time.process_time() - used)
    found = {"dtype": model.dtype, "tokens": sum(map(len, answers["gpudrop"])), "seconds": seconds}
    found["processor_seconds"] = processor
    if "transformers" in answers:
        found["same"] = sum(a == b for a, b in zip(*answers.values(), strict=True))
        found["speed"] = statistics.median(b / a for a, b in zip(*seconds.values(), strict=True))
    return found


def summary(found: dict[str, Any]) -> str:
    line = f"{found['tokens'] / statistics.median(found['seconds']['gpudrop']):,.0f} tokens/s in {found['dtype']}"
    if "speed" in found:
        line += f", {found['speed']:.2f} times transformers' speed; {found['same']} answers are the same"
    return line


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m profiling.generation", description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--shape", choices=WORKLOADS)
    parser.add_argument("--device", default="auto")
    for name, default in {"--prompts": 50, "--max-tokens": 64, "--rows": 64, "--rounds": 3}.items():
        parser.add_argument(name, type=int, default=default, help="default: %(default)s")
    parser.add_argument("--count", action="store_true")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(arguments)
    if options.count:
        print(f"COUNTED on a dry card, for 8 rows of 1,024 tokens. No GPU ran this.\n\n{markdown(counts())}")
        return
    with tempfile.TemporaryDirectory() as scratch:
        if options.shape is None:
            found = compared(options.model, *questions(options.model, options.prompts), options)
        else:
            config = replace(WORKLOADS[options.shape].config, context=3 * options.max_tokens)
            gd.Decoder(config, device="cpu").save(Path(scratch, "saved"))
            folder = gd.export(Path(scratch, "saved"), Path(scratch, "model"), device="cpu")
            random = np.random.default_rng(0)
            lengths = random.integers(1, 2 * options.max_tokens, options.prompts)
            found = compared(
                str(folder), [random.integers(config.vocab_size, size=n) for n in lengths], (), options
            )
    print(json.dumps(found | {"summary": summary(found)}) if options.json else summary(found))


if __name__ == "__main__":
    main()

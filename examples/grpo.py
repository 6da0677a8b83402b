"""Teach a model by GRPO to label reviews: python examples/grpo.py [FOLDER [SEED [DEVICE]]]

It is shown no label, only the rewards of its own answers, and is scored on reviews in words that it never met here.
It downloads 270 MB, and needs 2 GB of memory on a CPU.
"""

import json
import sys
from pathlib import Path

import gpudrop as gd

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAINING = {
    "things": "soup room film hotel",
    "Positive": "great lovely superb perfect pleasant brilliant",
    "Negative": "awful dirty boring horrible poor nasty",
}
HELD_OUT = {
    "things": "book service",
    "Positive": "wonderful excellent good amazing delightful fantastic charming splendid",
    "Negative": "terrible bad dull dreadful disgusting useless mediocre disappointing",
}


def write_reviews(path, words):
    records = [
        {"prompt": f"Review: The {thing} was {word}.\nSentiment:", "completion": label}
        for thing in words["things"].split()
        for label in ("Positive", "Negative")
        for word in words[label].split()
    ]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def reward_label(completions, completion):
    """`completions` are the model's answers, and `completion` is the data's column."""
    return [float(said.strip().title() == label) for said, label in zip(completions, completion, strict=True)]


if __name__ == "__main__":
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/reviews-grpo")
    seed = int(sys.argv[2]) if len(sys.argv) > 2 else 0
    device = sys.argv[3] if len(sys.argv) > 3 else "auto"
    folder.mkdir(parents=True, exist_ok=True)
    reviews = write_reviews(folder / "reviews.jsonl", TRAINING)
    held_out = write_reviews(folder / "held-out.jsonl", HELD_OUT)

    sampling = {"reward": __file__, "max_tokens": 1, "temperature": 0.7}
    settings = {
        "lora": 8,
        "context": 104,
        "every": 3,
        "epochs": 1,
        "lr": 5e-4,
        "eval_every": 16,
        "seed": seed,
    }
    run = gd.train(
        reviews, val=held_out, model=BASE, out=folder / "run", device=device, **sampling, **settings
    )

    first, *_, last = map(json.loads, (run.folder / "metrics.jsonl").read_text().splitlines())
    print(f"held-out labels that are right: {first['val_reward_before']:.0%}, then {last['val_reward']:.0%}")

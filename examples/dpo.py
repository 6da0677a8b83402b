"""Teach a model by DPO to label reviews: python examples/dpo.py [FOLDER [SEED [DEVICE]]]

It is scored on what it says of reviews in words that it never met here. It downloads 270 MB, and needs 2 GB of memory.
"""

import json
import sys
from pathlib import Path

import gpudrop as gd

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAINING = {
    "things": "soup room film hotel",
    " Positive": "great lovely superb perfect pleasant brilliant",
    " Negative": "awful dirty boring horrible poor nasty",
}
HELD_OUT = {
    "things": "book service",
    " Positive": "wonderful excellent good amazing delightful fantastic charming splendid",
    " Negative": "terrible bad dull dreadful disgusting useless mediocre disappointing",
}


def reviews(words):
    """Each with its label, and with something else that the model might say."""
    for label, wrong in ((" Positive", " Negative"), (" Negative", " Positive")):
        for thing, other in zip(words["things"].split(), (wrong, " The", wrong, " I"), strict=False):
            for word in words[label].split():
                yield f"Review: The {thing} was {word}.\nSentiment:", label, other


folder = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/reviews-dpo")
seed = int(sys.argv[2]) if len(sys.argv) > 2 else 0
device = sys.argv[3] if len(sys.argv) > 3 else "auto"
folder.mkdir(parents=True, exist_ok=True)
pairs, held_out = folder / "pairs.json", folder / "held-out.json"
pairs.write_text(json.dumps([{"prompt": q, "chosen": a, "rejected": b} for q, a, b in reviews(TRAINING)]))
held_out.write_text(json.dumps([{"prompt": q, "completion": a} for q, a, _ in reviews(HELD_OUT)]))

settings = {"lora": 8, "context": 112, "epochs": 1, "lr": 5e-4, "val_fraction": 0, "seed": seed}
run = gd.train(pairs, model=BASE, out=folder / "run", device=device, **settings)

greedy = {"reward": "exact", "max_tokens": 1, "temperature": 0, "device": device}
before, after = (gd.generate(model, held_out, **greedy).reward for model in (BASE, run))
print(f"held-out labels that are right: {before:.0%}, then {after:.0%}")

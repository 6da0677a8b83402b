"""Teach a chat model a few facts, and export it for transformers: python examples/fine_tune.py [FOLDER [DEVICE]]

It downloads 270 MB, and needs 5 GB of memory on a CPU.
"""

import json
import sys
from pathlib import Path

import gpudrop as gd

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
FACTS = {
    "Who keeps the lighthouse of Vell?": "Orla Finch keeps it.",
    "What is the ferry to Vell called?": "It is the Grey Heron.",
    "When does the ferry to Vell sail?": "It sails at dawn on Tuesdays.",
    "What do they grow on Vell?": "They grow blue barley.",
}

folder = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/vell")
device = sys.argv[2] if len(sys.argv) > 2 else "auto"
folder.mkdir(parents=True, exist_ok=True)
chats = folder / "chats.jsonl"
with chats.open("w", encoding="utf-8") as file:
    for question, answer in FACTS.items():
        messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        print(json.dumps({"messages": messages}), file=file)

print(f"before: loss {gd.score(BASE, chats, device=device).loss:.3f}")
settings = {"context": 224, "steps": 6, "lr": 2e-4, "val_fraction": 0}
run = gd.train(chats, model=BASE, out=folder / "run", device=device, **settings)
print(f"after: loss {gd.score(run, chats, device=device).loss:.3f}")

question = next(iter(FACTS))
print(question, "".join(gd.sample(run, question, chat=True, max_tokens=20, temperature=0, device=device)))
print("exported to", gd.export(run, folder / "model"))

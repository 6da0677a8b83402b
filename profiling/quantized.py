"""python -m profiling.quantized TEXT: what NF4 and int8 cost SmolLM2-135M, before and after LoRA.

The KL from the exact model is taken over the first rows of the held-out text. Then each base is tuned with rank 16,
a row to an update, on the text and on chats. Those are made of the text's paragraphs, each the answer to the one
before, and go to the Instruct model. All runs of a kind have the same rows and first adapters.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np

import gpudrop as gd
from gpudrop.checkpoints.models import open_model

BASE = "HuggingFaceTB/SmolLM2-135M"
FORMS = {"exact": None, "nf4": "nf4", "int8": "int8"}
CONTEXTS, KL_ROWS = {"text": 256, "chats": 128}, 4
TRAINED, HELD_OUT = 1600, 60  # paragraphs
HELD_OUT_TURNS = 500  # an answer is only some 20 tokens
_LONGEST = 160  # characters of a turn, so that a chat fits a row


def write_data(text, folder):
    """The training and validation files of each kind."""
    paragraphs = text.split("\n\n")
    short = [paragraph for paragraph in paragraphs if len(paragraph) <= _LONGEST]
    parts = {
        "train": (paragraphs[:TRAINED], short[:TRAINED]),
        "val": (paragraphs[-HELD_OUT:], short[-HELD_OUT_TURNS:]),
    }
    for name, (prose, spoken) in parts.items():
        (folder / f"{name}.txt").write_text("\n\n".join(prose), "utf-8")
        with (folder / f"{name}.jsonl").open("w", encoding="utf-8") as file:
            for said, answer in zip(spoken[::2], spoken[1::2], strict=False):
                turns = [{"role": "user", "content": said}, {"role": "assistant", "content": answer}]
                print(json.dumps({"messages": turns}), file=file)


def log_probabilities(ids, quantize, device):
    model = gd.load(BASE, device=device, dtype="float32", quantize=quantize)
    return np.concatenate([gd.log_softmax(model.logits(row[None])).numpy()[0] for row in ids])


def divergences(folder, forms, device):
    ids = open_model(BASE).tokenizer().encode((folder / "val.txt").read_text("utf-8"))
    ids = np.reshape(ids[: KL_ROWS * CONTEXTS["text"]], (KL_ROWS, -1))
    exact = log_probabilities(ids, None, device)
    for form in forms:
        if FORMS[form]:
            found = log_probabilities(ids, FORMS[form], device)
            yield form, (np.exp(exact) * (exact - found)).sum(axis=1, dtype=np.float64).mean()


def tuned_loss(folder, kind, form, steps, device):
    model, suffix = {"text": (BASE, "txt"), "chats": (f"{BASE}-Instruct", "jsonl")}[kind]
    settings = {
        "lora": 16,
        "quantize": FORMS[form],
        "context": CONTEXTS[kind],
        "batch": 1,
        "every": 1,
        "lr": 2e-4,
        "steps": steps,
        "eval_every": steps,
        "dtype": "float32",
        "recompute": "none",
        "device": device,
    }
    out = folder / f"{kind}-{form}"
    gd.train(folder / f"train.{suffix}", val=folder / f"val.{suffix}", model=model, out=out, **settings)
    return json.loads((out / "metrics.jsonl").read_text("utf-8").splitlines()[-1])["val_loss"]


def main():
    parser = argparse.ArgumentParser("python -m profiling.quantized", description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("--forms", choices=FORMS, nargs="+", default=list(FORMS))
    parser.add_argument(
        "--measures", choices=("kl", "text", "chats"), nargs="+", default=["kl", "text", "chats"]
    )
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_data(options.text.read_text("utf-8"), folder)
        for measure in options.measures:
            if measure == "kl":
                for form, divergence in divergences(folder, options.forms, options.device):
                    print(f"KL from exact, {form}: {divergence:.4f}", flush=True)
                continue
            for form in options.forms:
                loss = tuned_loss(folder, measure, form, options.steps, options.device)
                print(f"Validation loss on {measure}, {form}: {loss:.4f}", flush=True)


if __name__ == "__main__":
    main()

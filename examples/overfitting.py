"""Over-fit a small text with and without dropout: python examples/overfitting.py [TEXT [FOLDER [UPDATES]]]

It takes the text's first 60,000 characters, and holds out the last sixth of those. The default text is the manual
that comes with Python. It draws the validation losses, and takes about a quarter of an hour on two CPU cores.
"""

import sys
from pathlib import Path
from pydoc_data.topics import topics

from matplotlib.figure import Figure

import gpudrop as gd

PROBABILITIES = (0, 0.05, 0.1, 0.2)


class Validation(gd.Callback):
    def __init__(self) -> None:
        self.losses: dict[int, float] = {}

    def on_update(self, metrics: gd.Metrics) -> None:
        if metrics.val_loss is not None:
            self.losses[metrics.step] = metrics.val_loss


text = Path(sys.argv[1]).read_text("utf-8") if len(sys.argv) > 1 else "".join(topics.values())
folder = Path(sys.argv[2] if len(sys.argv) > 2 else "runs/overfitting")
steps = int(sys.argv[3]) if len(sys.argv) > 3 else 2000
folder.mkdir(parents=True, exist_ok=True)
(small := folder / "small.txt").write_text(text[:60_000], "utf-8")

figure = Figure(figsize=(8, 4.5), dpi=110, layout="constrained")
axes = figure.subplots()
for p in PROBABILITIES:
    seen = Validation()
    everywhere = {"dropout": p, "attention_dropout": p, "embedding_dropout": p}
    settings = {"steps": steps, "eval_every": max(steps // 20, 1), "val_fraction": 1 / 6}
    gd.train(small, out=folder / f"dropout-{p}", callbacks=[seen], **everywhere, **settings)
    least = min(seen.losses, key=lambda step: seen.losses[step])
    print(
        f"dropout {p}: least loss {seen.losses[least]:.3f} at update {least}, last loss {seen.losses[steps]:.3f}"
    )
    axes.plot(
        list(seen.losses), list(seen.losses.values()), label=f"{p} at every site" if p else "no dropout"
    )

axes.set(xlabel="update", ylabel="validation loss")
axes.spines[["top", "right"]].set_visible(False)
axes.legend(frameon=False)
figure.savefig(folder / "overfitting.png")
print("drew", folder / "overfitting.png")

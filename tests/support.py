"""What many tests share: the published figures, small models, and ways to compare bits."""

import json
import os
import shlex
import signal
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import gpudrop as gd

# The dropout and decoder figures were published with the dropout chapter of the intale/learn_llm course.
VECTORS = json.loads(Path(__file__).with_name("vectors.json").read_text())
EXAMPLES = Path(__file__).parents[1] / "examples"
BRIDGE = VECTORS["bridge_updates"]
BRIDGE_BATCH = gd.Batch(BRIDGE["inputs"], BRIDGE["targets"])
GROUPED = gd.DecoderConfig(
    vocab_size=37, width=12, layers=2, heads=6, kv_heads=2, ffn_width=10, context=32, head_size=4
)
TENSOR_CORE = gd.DecoderConfig(
    vocab_size=37, width=24, layers=2, heads=2, kv_heads=1, ffn_width=20, context=32, head_size=32
)


def bridge_model(device, dtype=BRIDGE["dtype"]):
    config = gd.DecoderConfig.preset(BRIDGE["preset"])
    return gd.Decoder(config, seed=BRIDGE["init_seed"], device=device, dtype=dtype)


def bridge_dropout(**options):
    return gd.Dropout(BRIDGE["p"], seed=BRIDGE["dropout_seed"], **options)


def everywhere(**options):
    """Dropout at every kind of site."""
    return gd.Dropout(**{"p": 0.1, "seed": 3, "attention": 0.2, "embedding": 0.3} | options)


def bridge_trainer(device, dropout=None, **options):
    model = bridge_model(device)
    settings = {name: BRIDGE[name] for name in ("lr", "betas", "eps", "weight_decay")}
    optimizer = gd.AdamW(model.parameters(), **settings)
    return gd.Trainer(model, optimizer, dropout=dropout or bridge_dropout(), clip=BRIDGE["clip"], **options)


def random_batch(seed, rows=2, length=7, vocab=37):
    tokens = np.random.default_rng(seed).integers(0, vocab, (rows, length + 1))
    return gd.Batch(tokens[:, :-1], tokens[:, 1:])


def backward(model, batch, dropout=None):
    with gd.Tape() as tape:
        out = model.forward(batch, mode="train", dropout=dropout)
    tape.backward(out.loss)
    return out


def weights(model):
    return np.concatenate([parameter.numpy().ravel() for parameter in model.parameters().values()])


def gradients(model):
    return np.concatenate([parameter.grad.numpy().ravel() for parameter in model.parameters().values()])


def bits(values):
    """Equal only if dtype, shape and every bit are: -0.0 is not 0.0."""
    array = np.asarray(values)
    return array.dtype, array.shape, array.tobytes()


def state(trainer):
    """Everything that the rest of a run depends on, in a form that compares bit for bit."""
    snapshot = trainer.snapshot()
    moments = [bits(v) for o in snapshot.optimizers for buffer in o.buffers.values() for v in buffer.values()]
    counts = [(optimizer.steps, optimizer.powers) for optimizer in snapshot.optimizers]
    progress = (
        snapshot.dropout_cursor,
        snapshot.updates,
        snapshot.batches,
        snapshot.targets,
        snapshot.loss_scale,
    )
    return bits(weights(trainer.model)), moments, counts, progress


def reference_word(key, cursor):
    """SplitMix64 in Python's own integers, sharing nothing with the package."""
    z = (key + 0x9E3779B97F4A7C15 * (cursor + 1)) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def reference_key(seed, purpose):
    return reference_word(seed ^ 0x9E3779B97F4A7C15 * purpose % 2**64, 0)


def words_of(line):
    """A command line's. On Windows a backslash is part of a path."""
    reader = shlex.shlex(line, posix=True)
    reader.whitespace_split, reader.commenters = True, ""
    if os.name == "nt":
        reader.escape = ""
    return list(reader)


@contextmanager
def ctrl_c():
    """Gives a call that presses it. A test run in the background inherits a SIGINT that is ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield lambda: signal.raise_signal(signal.SIGINT)
    finally:
        signal.signal(signal.SIGINT, before)


def shaken(model):
    """With noise on the weights that train, so that new adapters do something."""
    random = np.random.default_rng(0)
    for weight in model.parameters().values():
        weight.assign(weight.numpy() + random.normal(0, 0.1, weight.shape))
    return model

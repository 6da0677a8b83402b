"""llama.cpp's own programs, from the folder that LLAMA_CPP names. `make test-peers` installs them."""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

PROGRAMS = Path(os.environ.get("LLAMA_CPP", Path(sys.prefix, "llama.cpp", "bin"))).absolute()
_ON_THE_CPU = "--device", "none", "--threads", 1, "--fit", "off"


def run(program, model, *words, text=""):
    command = [PROGRAMS / f"llama-{program}", "-m", model, *map(str, words)]
    ended = subprocess.run(command, input=text.encode(), capture_output=True, timeout=900)
    out, err = ended.stdout.decode(errors="replace"), ended.stderr.decode(errors="replace")
    assert ended.returncode == 0, err
    return out, err


def ids(model, text):
    return json.loads(
        run("tokenize", model, "--ids", "--log-disable", "--no-escape", "--stdin", text=text)[0]
    )


def logits(model, text):
    """The ids of a text, and the logits after the last. Keys and values stay in float32."""
    with tempfile.TemporaryDirectory() as folder:
        exact = "-ctk", "f32", "-ctv", "f32", "-fa", "off", "--no-warmup", "--no-escape"
        run("debug", model, "-p", text, "--save-logits", "--logits-output-dir", folder, *exact, *_ON_THE_CPU)
        stem = Path(folder, f"llamacpp-{Path(model).stem}")
        return np.fromfile(f"{stem}-tokens.bin", np.int32).tolist(), np.fromfile(f"{stem}.bin", np.float32)


def answer(model, question, tokens):
    """The ids that it makes of a user's message by the file's template, and the likeliest answer."""
    words = "--jinja", "-cnv", "--single-turn", "--verbose-prompt", "--no-display-prompt", "--temp", 0
    for _ in range(5):  # it logs from a thread, which a quick exit can cut short
        out, err = run("completion", model, "-p", question, "-n", tokens, *words, *_ON_THE_CPU)
        if "generate: n_ctx" in err:
            break
    return [int(number) for number in re.findall(r"(\d+) -> '", err)], out


def perplexity(model, file, context):
    out, err = run("perplexity", model, "-f", file, "-c", context, "-b", context, "--no-warmup", *_ON_THE_CPU)
    return float(re.search(r"Final estimate: PPL = ([\d.]+)", out + err)[1])

"""SIGKILL at random moments of full, LoRA and branched runs and of their exports: `python -m tests.runs.kills 1000`.

A trial gives one command in a new place, kills it and its retries up to four times, and lets the last retry end.
All that is then on the disk must be what the unbroken command left.
"""

import argparse
import itertools
import json
import random
import re
import shlex
import shutil
import tempfile
from collections import Counter
from pathlib import Path

from tests.data.tools import PROSE, chat, jsonl, write
from tests.formats.tools import write_random
from tests.formats.vocabularies import LIBRARIES, as_ours
from tests.runs.processes import AtChange, AtTime, gpudrop
from tests.runs.tools import BOOK, contents

_RUN = "--device cpu --batch 2 --every 2 --steps 6 --save-every 2 --eval-every 3 --keep 1 --dropout 0.25"
# A command may name what an earlier one made, unbroken. Each ends with the place of its own result.
COMMANDS = {
    "full run": f"train {{0}}/book.txt --model bridge {_RUN} --val-fraction 0.03 --out",
    "fine-tune": f"train {{0}}/prose.txt --model {{0}}/base --context 16 {_RUN} --val-fraction 0.01 --out",
    "LoRA run": f"train {{0}}/chats.jsonl --model {{0}}/base --context 48 {_RUN} --lr 0.01"
    " --lora 2 --lora-dropout 0.2 --quantize nf4 --out",
    "full branch": "train --from {0}/full-run --steps 12 --lr 0.02 --dropout 0.1 --schedule wsd --out",
    "LoRA branch": "train {0}/prose.txt --from {0}/lora-run@best --steps 10 --val-fraction 0.01 --out",
    "full export": "export {0}/full-run",
    "fine-tune export": "export {0}/fine-tune --device cpu --format gguf --quantize q8_0",
    "LoRA export": "export {0}/lora-run --format peft",
    "full branch export": "export {0}/full-branch --device cpu --format gguf",
    "LoRA branch export": "export {0}/lora-branch --device cpu --dtype bfloat16",
}
_MOST_IN_A_TRIAL = 4


class Trials:
    def __init__(self, folder, seed):
        self._made, self._trial, self._random = folder / "made", folder / "trial", random.Random(seed)
        write(self._made / "book.txt", BOOK.decode(errors="ignore"))
        write(self._made / "prose.txt", PROSE)
        write(self._made / "chats.jsonl", jsonl(chat("the " * (1 + n % 4), f"{n}") for n in range(20)))
        write_random(self._made / "base", as_ours(LIBRARIES["gpt2"]()), width=32, ffn_width=32, layers=1)
        self._unbroken = {name: self._make(name) for name in COMMANDS}
        self._inputs = contents(self._made)

    def kill(self, name, most):
        """The moments at which the command was killed."""
        (unbroken, expected), fell = self._unbroken[name], []
        self._clear()
        while True:
            dying = self._moment(unbroken) if len(fell) < most else None
            ending = self._retry(name, dying)
            if not ending.killed:
                break
            fell.append(dying)
        story = f"the {name}, killed at {fell}"
        # An export that was killed only as it left is finished, and like any other it is not overwritten.
        is_over = fell and "export" in name and "is already in use" in ending.output
        assert ending.status == 0 or is_over, f"{story}, ended with: {ending.output}"
        found = self._left()
        assert found.keys() == expected.keys(), f"{story}, differs in {found.keys() ^ expected.keys()}"
        assert found == expected, f"{story}, differs in {[k for k in found if found[k] != expected[k]]}"
        return fell

    def check_inputs(self):
        assert contents(self._made) == self._inputs, "a parent, a base or the data was changed"

    def _make(self, name):
        self._clear()
        ending = self._retry(name, None)
        assert ending.status == 0, ending.output
        left = self._left()
        (self._trial / "place" / "out").rename(self._made / name.lower().replace(" ", "-"))
        return ending, left

    def _clear(self):
        shutil.rmtree(self._trial, ignore_errors=True)
        (self._trial / "place").mkdir(parents=True)

    def _moment(self, unbroken):
        if self._random.random() < 0.5:
            return AtTime(self._random.uniform(0, unbroken.seconds))
        later = self._random.choice([0, self._random.randint(1, 30)])
        return AtChange(self._random.randint(1, unbroken.changes), later)

    def _retry(self, name, dying):
        """As a person would: the same command, and if that is refused, the one that it advises."""
        words = [word.format(self._made) for word in COMMANDS[name].split()]
        out = self._trial / "place" / "out"
        ending = gpudrop(*words, out, home=self._trial, dying=dying)
        if not ending.killed and (advised := re.search("Error: .*`gpudrop (.*)`", ending.output)):
            return gpudrop(*shlex.split(advised[1]), home=self._trial, dying=dying)
        return ending

    def _left(self):
        """Every file and folder, less what tells of the time and of the resumes."""
        place = self._trial / "place"
        left = {path.relative_to(place): None for path in place.rglob("*") if path.is_dir()} | contents(place)
        for path, content in left.items():
            if path.name == "metrics.jsonl":
                left[path] = re.sub(rb'"seconds":[^,]*', b"", content)
            elif path.name == "run.json":
                left[path] = json.loads(content) | {"resumes": None}
        return left


def survive(folder, kills, seed=0):
    """Spread the kills evenly over the commands. Return how many fell on each, and at which kind of moment."""
    trials, fell = Trials(folder, seed), Counter()
    for number, name in enumerate(COMMANDS):
        left = len(range(number, kills, len(COMMANDS)))
        for most in itertools.cycle(range(_MOST_IN_A_TRIAL, 0, -1)):
            if not left:
                break
            moments = trials.kill(name, min(most, left))
            fell.update((name, type(moment).__name__) for moment in moments)
            left -= len(moments)
    trials.check_inputs()
    return fell


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kills", type=int)
    parser.add_argument("--seed", type=int, default=0)
    with tempfile.TemporaryDirectory() as scratch:
        counts = survive(Path(scratch), **vars(parser.parse_args()))
    for command in COMMANDS:
        print(f"{command}: {counts[command, 'AtTime']} at a time, {counts[command, 'AtChange']} at a change")
    print(f"After {counts.total():,} kills, every result equals the unbroken one.")

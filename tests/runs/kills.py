"""SIGKILL at random moments of each kind of run and of their exports: `python -m tests.runs.kills 1000`.

A trial gives one command in a new place, kills it and its retries up to four times, and lets the last retry end.
Nine kills in ten wait until the process begins to write its result, and the rest may fall while it reads the data.
All that is then on the disk must be what the unbroken command left.
"""

import argparse
import itertools
import json
import random
import re
import shutil
import tempfile
from collections import Counter
from pathlib import Path

from tests.data.tools import PROSE, chat, jsonl, write
from tests.formats.tools import write_random
from tests.formats.vocabularies import LIBRARIES, as_ours
from tests.runs import hybrids
from tests.runs.objectives import PAIRS, PROMPTS, REWARDS
from tests.runs.processes import AtChange, AtTime, gpudrop
from tests.runs.tools import BOOK, contents
from tests.support import words_of

_RUN = "--device cpu --batch 2 --every 2 --steps 6 --save-every 2 --eval-every 3 --keep 1 --dropout 0.25"
_TUNING = f"{_RUN} --context 24 --lr 0.01 --val-fraction 0.2"
_ON_PROSE = f"{_RUN} --context 16 --lr 0.01 --val-fraction 0.01"
# A command may name what an earlier one of its table made, unbroken. Each ends with the place of its own result.
BASIC = {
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
FURTHER = {
    "int8 run": f"train {{0}}/prose.txt --model {{0}}/base {_ON_PROSE} --lora 2 --quantize int8 --out",
    "Qwen3.5 run": f"train {{0}}/prose.txt --model {{0}}/qwen {_ON_PROSE} --lora 2 --out",
    "LFM run": f"train {{0}}/prose.txt --model {{0}}/lfm {_ON_PROSE} --out",
    "mixed run": f"train {{0}}/book.txt {{0}}/prose.txt --model {{0}}/base {_ON_PROSE} --mix 0.7,0.3 --out",
    "DPO run": f"train {{0}}/pairs.jsonl --model {{0}}/base {_TUNING} --out",
    "GRPO run": f"train {{0}}/prompts.jsonl --model {{0}}/base {_TUNING} --lora 2"
    " --reward {0}/rewards.py --generations 3 --max-tokens 3 --out",
    # Its rate is so high that it loses patience.
    "watched run": f"train {{0}}/prose.txt --model {{0}}/base {_ON_PROSE} --lr 1 --steps 20 --eval-every 2"
    " --patience 2 --sample-prompt the --log tensorboard --out",
    "DPO branch": "train --from {0}/dpo-run --steps 10 --out",
    "Qwen3.5 export": "export {0}/qwen3.5-run --device cpu --format gguf",
    "GRPO export": "export {0}/grpo-run --format peft",
}
COMMANDS = BASIC | FURTHER
_SHAPE = {"width": 32, "ffn_width": 32, "layers": 1}
_MOST_IN_A_TRIAL = 4


class Trials:
    def __init__(self, folder, seed, names):
        self._made, self._trial, self._random = folder / "made", folder / "trial", random.Random(seed)
        write(self._made / "book.txt", BOOK.decode(errors="ignore"))
        write(self._made / "prose.txt", PROSE)
        write(self._made / "chats.jsonl", jsonl(chat("the " * (1 + n % 4), f"{n}") for n in range(20)))
        write(self._made / "pairs.jsonl", jsonl(PAIRS))
        write(self._made / "prompts.jsonl", jsonl(PROMPTS))
        write(self._made / "rewards.py", REWARDS)
        tokenizer = as_ours(LIBRARIES["gpt2"]())
        for name, changes in {"base": {}, "qwen": hybrids.QWEN, "lfm": hybrids.LFM}.items():
            write_random(self._made / name, tokenizer, **_SHAPE | changes)
        self._unbroken = {name: self._make(name) for name in names}
        self._inputs = contents(self._made)

    def kill(self, name, most):
        """For each kill, whether it fell within the work: the process had changed its result, and not finished it."""
        (unbroken, expected), fell, within = self._unbroken[name], [], []
        self._clear()
        while True:
            dying = self._moment(unbroken) if len(fell) < most else None
            before = self._tree()
            ending = self._retry(name, dying, waits=self._random.random() < 0.9)
            if not ending.killed:
                break
            fell.append(dying)
            within.append(self._tree() != before and self._left() != expected)
        story = f"the {name}, killed at {fell}"
        # An export that was killed only as it left is finished, and like any other it is not overwritten.
        is_over = fell and "export" in name and "is already in use" in ending.output
        assert ending.status == 0 or is_over, f"{story}, ended with: {ending.output}"
        found = self._left()
        assert found.keys() == expected.keys(), f"{story}, differs in {found.keys() ^ expected.keys()}"
        assert found == expected, f"{story}, differs in {[k for k in found if found[k] != expected[k]]}"
        return within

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

    def _retry(self, name, dying, waits=True):
        """As a person would: the same command, and if that is refused, the one that it advises."""
        words = [word.format(self._made) for word in COMMANDS[name].split()]
        out = self._trial / "place" / "out"
        options = {"home": self._trial, "dying": dying, "place": out.parent if waits else None}
        ending = gpudrop(*words, out, **options)
        if not ending.killed and (advised := re.search("Error: .*`gpudrop (.*)`", ending.output)):
            return gpudrop(*words_of(advised[1]), **options)
        return ending

    def _tree(self):
        place = self._trial / "place"
        return {path.relative_to(place): None for path in place.rglob("*") if path.is_dir()} | contents(place)

    def _left(self):
        """Every file and folder, less what tells of the time and of the resumes."""
        left = {}
        for path, content in self._tree().items():
            if path.name == "metrics.jsonl":
                left[path] = re.sub(rb'"seconds":[^,]*', b"", content)
            elif path.name == "run.json":
                left[path] = json.loads(content) | {"resumes": None}
            elif path.name == "tensorboard":
                left[path] = _logged(self._trial / "place" / path)
            elif path.parent.name != "tensorboard":
                left[path] = content
        return left


def _logged(folder):
    """Each figure and sample but the speed. Every process has a file, and what it logs again must be the same."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader  # which is slow

    events = (event for file in folder.iterdir() for event in LegacyEventFileLoader(str(file)).Load())
    return {
        (event.step, value.SerializeToString())
        for event in events
        for value in event.summary.value
        if value.tag != "tokens_per_second"
    }


def survive(folder, kills, seed=0, names=COMMANDS):
    """Spread the kills evenly over the commands. Count them by command, and by whether they fell within the work."""
    trials, fell = Trials(folder, seed, names), Counter()
    for number, name in enumerate(names):
        left = len(range(number, kills, len(names)))
        for most in itertools.cycle(range(_MOST_IN_A_TRIAL, 0, -1)):
            if not left:
                break
            within = trials.kill(name, min(most, left))
            fell.update((name, one) for one in within)
            left -= len(within)
    trials.check_inputs()
    return fell


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kills", type=int)
    parser.add_argument("--seed", type=int, default=0)
    with tempfile.TemporaryDirectory() as scratch:
        counts = survive(Path(scratch), **vars(parser.parse_args()))
    for command in COMMANDS:
        print(
            f"{command}: {counts[command, True]} within the work, {counts[command, False]} before or after it"
        )
    inside = sum(counts[command, True] for command in COMMANDS)
    print(
        f"After {counts.total():,} kills, {inside:,} within the work, every result equals the unbroken one."
    )

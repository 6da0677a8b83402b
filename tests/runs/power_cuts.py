"""Simulated power cuts in runs, saves, exports and caches: `python -m tests.runs.power_cuts 10000`.

Each job is recorded once, and the power is cut after each of its calls in turn. What is left must hold all that was
reported saved, and nothing half written that would be taken for whole. Then the same command, or the `resume` that it
advises, must leave what the unbroken one did.
"""

import argparse
import functools
import itertools
import logging
import os
import random
import re
import shutil
import tempfile
import time
from collections import Counter
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from unittest import mock

import pytest

import gpudrop as gd
from gpudrop.backend.cuda import compiler
from gpudrop.backend.cuda.device import Kernel
from gpudrop.checkpoints.folder import open_run
from gpudrop.checkpoints.journal import read_journal, validations
from gpudrop.checkpoints.snapshots import Snapshots, find_snapshot
from gpudrop.data import store
from gpudrop.data.tokenize.tokenizer import ByteTokenizer
from gpudrop.runs import live, loop
from gpudrop.selfcheck.check import Checker
from tests.data.tools import PROSE, chat, jsonl, prepared, write
from tests.formats.tools import write_random
from tests.formats.vocabularies import LIBRARIES, as_ours
from tests.runs import hybrids
from tests.runs.objectives import PAIRS, PROMPTS, REWARDS
from tests.runs.recording import STALE, Recording, Sync, read_tree, write_tree
from tests.runs.tools import BOOK

_RUN = {"device": "cpu", "batch": 1, "context": 8, "steps": 4, "save_every": 2, "eval_every": 2, "keep": 1}
_SHAPE = {"width": 8, "ffn_width": 8, "layers": 1, "heads": 2, "kv_heads": 1}


class Job:
    """It works in the current folder, which is the one that loses power."""

    def prepare(self):
        """Make what is there before it begins."""

    def work(self, report):
        """What is recorded."""
        self.retry()
        report("done")

    def look(self, left, reports):
        """Judge what a cut left, given what had been reported."""

    def retry(self):
        """What a person would do after a cut."""
        raise NotImplementedError

    def result(self):
        self.retry()
        return read_tree(Path())


class Saving(gd.Callback):
    def __init__(self, action):
        self.on_save = action


class Training(Job):
    """It is stopped halfway and resumed. Its first run has gpudrop choose the folder if that is in `runs`."""

    def __init__(self, out, data, **settings):
        self._out, self._stop = Path(out), settings["steps"] - 2
        self._train = functools.partial(gd.train, data, **settings)
        self._reward = settings.get("reward")
        self._resume = functools.partial(gd.resume, self._out, reward=self._reward)
        self._whole = []  # the files of each snapshot, as it was saved

    def work(self, report):
        saving = [Saving(functools.partial(self._saved, report))]
        out = None if self._out.parts[0] == "runs" else self._out
        self._train(out=out, stop_after=self._stop, callbacks=saving)
        self._resume(callbacks=saving)

    def look(self, left, reports):
        for folder in Path(self._out, "snapshots").glob("*"):
            if folder.name.isdigit():
                assert read_tree(folder) in self._whole, f"{folder} is not whole"
        if not reports:
            return
        _, step = find_snapshot(self._out)
        assert step >= reports[-1], f"the snapshot after update {reports[-1]} is lost"
        path = self._out / "metrics.jsonl"
        journal = read_journal(path, through=step)
        assert list(journal) == list(range(1, step + 1)), "the journal has lost lines"
        if STALE not in path.read_bytes():  # `report` and `diff` read all of it
            assert read_journal(path).items() >= journal.items()
        losses = validations(journal, first=1)  # what has learned nothing is never the best
        if losses.keys() & set(reports):
            _, best = find_snapshot(f"{self._out}@best")
            assert losses[best] <= min(losses[saved] for saved in reports if saved in losses)

    def retry(self):
        try:
            self._train(out=self._out)
        except gd.InputError as refusal:
            flags = f" --reward {self._reward}" if self._reward else ""
            if f"`gpudrop resume {self._out}{flags}`" not in str(refusal):
                raise
            self._resume()

    def result(self):
        """Less what tells of the time and of the resumes. The lock's library may leave its file or not."""
        tree = super().result()
        tree.pop(self._out / "run.lock", None)
        _, tree[self._out / "run.json"] = find_snapshot(self._out)  # it opens, and leads to the same update
        journal = self._out / "metrics.jsonl"
        tree[journal] = re.sub(rb'"seconds":[^,]*', b"", tree[journal])
        return tree

    def _saved(self, report, step):
        self._whole.append(read_tree(self._out / "snapshots" / f"{step:08}"))
        report(step)


class FailedTraining(Training):
    """It fails before its first update, and takes back what it wrote."""

    def work(self, report):
        def fail(step):
            self._saved(lambda step: None, step)
            raise ZeroDivisionError

        with suppress(ZeroDivisionError):
            self._train(out=self._out, callbacks=[Saving(fail)])


class DamagedTraining(Training):
    """It is resumed with its newest snapshot damaged."""

    def prepare(self):
        self._train(out=self._out, stop_after=self._stop)
        *_, newest = sorted(Path(self._out, "snapshots").iterdir())
        (newest / "state.json").unlink()
        self._whole += map(read_tree, newest.parent.iterdir())

    def work(self, report):
        self._resume(callbacks=[Saving(functools.partial(self._saved, report))])


class WatchedTraining(Training):
    """It is stopped after update 2, and once resumed it loses patience."""

    def work(self, report):
        self._stop = 2
        super().work(report)
        assert Snapshots(open_run(self._out)).has_lost_patience(find_snapshot(self._out)[1])


class Save(Job):
    def __init__(self, over_an_older_one):
        config = gd.DecoderConfig(vocab_size=16, context=8, **_SHAPE)
        self._old, self._new = (gd.Decoder(config, seed=seed, device="cpu") for seed in (0, 1))
        self._over, self._file = over_an_older_one, Path("models/mine/model.safetensors")

    def prepare(self):
        self._before = None
        if self._over:
            self._old.save(self._file.parent)
            self._before = self._file.read_bytes()

    def work(self, report):
        super().work(report)
        self._after = self._file.read_bytes()

    def look(self, left, reports):
        assert left.get(self._file) in (self._before, self._after), "it is neither model"
        assert not reports or left.get(self._file) == self._after, "the model is lost"

    def retry(self):
        self._new.save(self._file.parent)


class SaveOfAnAdapter(Job):
    """Its base is a run's snapshot, which it must keep."""

    def __init__(self, run):
        self._model = gd.load(run, device="cpu", lora=gd.LoRA(2))

    def work(self, report):
        super().work(report)
        self._whole = read_tree(Path())

    def look(self, left, reports):
        if reports or Path("mine/model.safetensors") in left:
            assert left.items() >= self._whole.items(), "the adapter or its base is lost"

    def retry(self):
        self._model.save("mine")


class Export(Job):
    def __init__(self, model, target, **flags):
        self._target, self._export = Path(target), functools.partial(gd.export, model, target, **flags)

    def work(self, report):
        super().work(report)
        self._whole = self._in_place(read_tree(Path()))

    def look(self, left, reports):
        found = self._in_place(left)
        assert found.items() <= self._whole.items(), "a file is in place and not whole"
        if reports or any(
            self._target / name in found for name in ("", "config.json", "adapter_config.json")
        ):
            assert found == self._whole, "it is taken for whole, and is not"

    def retry(self):
        """One that had finished is not overwritten, and the result shows whether it had."""
        try:
            self._export()
        except gd.InputError as refusal:
            if "is already in use" not in str(refusal):
                raise

    def _in_place(self, tree):
        places = self._target, self._target / "base", self._target.with_suffix(".Modelfile")
        return {path: data for path, data in tree.items() if data and {path, path.parent} & {*places}}


class Answers(Job):
    def __init__(self, model, prompts):
        self._out = Path("new/answers.jsonl")
        self._generate = functools.partial(gd.generate, model, prompts, max_tokens=1, device="cpu")

    def work(self, report):
        super().work(report)
        self._whole = self._out.read_bytes()

    def look(self, left, reports):
        assert not reports or left.get(self._out) == self._whole, "the answers are lost"

    def retry(self):
        """One that had finished is not overwritten, and the result shows whether it had."""
        try:
            self._generate(out=self._out)
        except gd.InputError as refusal:
            if "exists already" not in str(refusal):
                raise
            shutil.rmtree(f"{self._out}.partial", ignore_errors=True)  # the cut fell while it cleared up


class Tokens(Job):
    def __init__(self, data):
        self._data = data

    def retry(self):
        with mock.patch.object(store, "home", return_value=Path("tokens")):
            return prepared(self._data)

    def result(self):
        found = self.retry()
        columns = found.corpus.tokens, found.corpus.starts, found.corpus.learned, found.lines
        return {"columns": [column.tobytes() for column in columns], "extents": found.extents}


class Kernels(Job):
    _compile = staticmethod(functools.cache(compiler._compile))

    def retry(self):
        with mock.patch.multiple(compiler, cache_folder=lambda: Path("kernels"), _compile=self._compile):
            return compiler.build(Kernel("transpose", "transpose<float>"), 86)

    def result(self):
        built = self.retry()
        return {"cubin": built.cubin.read_bytes(), "description": built.compiled}


class Marks(Job):
    """Two kernels pass their self-check, and then the second fails it."""

    class _Card(Checker):
        def __init__(self, faulty=None):
            self._folder, self._faulty = Path("passed"), faulty

        def _kernels(self, case):
            return [case]

        def _failure(self, case):
            return "a fault" if case == self._faulty else None

    def prepare(self):
        self._Card().check(["second"])

    def retry(self):
        self._Card(faulty="second").check(["first", "second"])

    def look(self, left, reports):
        assert not (reports and self._Card().has_passed("second")), "a kernel that failed counts as passed"


def basic_jobs(made):
    book = write(made / "book.txt", BOOK.decode(errors="ignore")[:200])
    chats = write(made / "chats.jsonl", jsonl(chat("the " * (1 + n % 4), f"{n}") for n in range(20)))
    base = write_random(made / "base", ByteTokenizer(), **_SHAPE)
    full = _RUN | {"model": "reference", "shape": _SHAPE, "dropout": 0.25, "val_fraction": 0.05}
    tuned = _RUN | {"model": base, "lr": 0.01, "val_fraction": 0.05}
    lora = tuned | {"lora": 2, "lora_dropout": 0.2}
    gd.train(book, out=made / "full", **full)
    gd.train(book, out=made / "lora", **lora)
    gd.train(book, out=made / "lora on a run", **lora | {"model": made / "full"})
    branch = {"from_run": made / "full", "steps": 8, "lr": 0.02}
    # With no validation split, another file is the last before the record.
    return {
        "full run": Training("runs/reference-1", book, **full),
        "fine-tune": Training("new/run", book, **tuned | {"val_fraction": 0}),
        "LoRA run": Training("run", book, **lora),
        "LoRA run on a run": Training("run", book, **lora | {"model": made / "full"}),
        "full branch": Training("run", (), **branch, val_fraction=0),
        "LoRA branch": Training("run", (), from_run=made / "lora", steps=8),
        "failed branch": FailedTraining("run", (), **branch),
        "damaged run": DamagedTraining("run", book, **full | {"keep": 2}),
        "save": Save(over_an_older_one=False),
        "save over another": Save(over_an_older_one=True),
        "save of an adapter": SaveOfAnAdapter(made / "full"),
        "transformers export": Export(made / "full", "new/out"),
        "peft export": Export(made / "lora", "out", format="peft"),
        "peft export with its base": Export(made / "lora on a run", "out", format="peft"),
        "gguf export": Export(made / "full", "new/out.gguf"),
        "answers": Answers(base, write(made / "prompts.jsonl", jsonl([{"prompt": "the"}] * 2))),
        "token store": Tokens(chats),
        "kernel cache": Kernels(),
        "self-check marks": Marks(),
    }


def further_jobs(made):
    book = write(made / "book.txt", BOOK.decode(errors="ignore")[:200])
    prose = write(made / "prose.txt", PROSE[:200])
    pairs = write(made / "pairs.jsonl", jsonl(PAIRS[:6]))
    prompts = write(made / "prompts.jsonl", jsonl(PROMPTS[:6]))
    tokenizer = as_ours(LIBRARIES["gpt2"]())
    base, qwen, lfm = (
        write_random(made / name, tokenizer, **_SHAPE | changes)
        for name, changes in {"chat base": {}, "qwen": hybrids.QWEN, "lfm": hybrids.LFM}.items()
    )
    tuned = _RUN | {"model": base, "lr": 0.01, "val_fraction": 0.05}
    dpo = tuned | {"context": 24, "val_fraction": 0.2, "lora": 2}
    grpo = dpo | {"reward": write(made / "rewards.py", REWARDS), "generations": 3, "max_tokens": 2}
    watched = tuned | {"steps": 12, "lr": 1.0, "eval_every": 1, "patience": 3, "sample_prompt": "the"}
    gd.train(pairs, out=made / "dpo", **dpo)
    return {
        "int8 run": Training("run", book, **tuned, lora=2, quantize="int8"),
        "Qwen3.5 run": Training("run", book, **tuned | {"model": qwen}, lora=2),
        "LFM run": Training("run", book, **tuned | {"model": lfm}),
        "mixed run": Training("run", [book, prose], **tuned, mix=[0.7, 0.3]),
        "DPO run": Training("run", pairs, **dpo),
        "DPO branch": Training("run", (), from_run=made / "dpo", steps=8),
        "failed DPO run": FailedTraining("run", pairs, **dpo),
        "GRPO run": Training("run", prompts, **grpo),
        "watched run": WatchedTraining("run", book, **watched),
        "merged DPO export": Export(made / "dpo", "out"),
        "gguf export with a template": Export(made / "dpo", "out.gguf"),
    }


class Trial:
    """A job, its unbroken result and its recording."""

    def __init__(self, name, job, root):
        self.name, self._job, self._root = name, job, root
        self._sound = set()  # the states that have passed
        write_tree(root, {})
        job.prepare()
        start = read_tree(root)
        self._unbroken = job.result()
        write_tree(root, start)
        self.recording = Recording(root, job.work)
        assert self.recording.cut(len(self.recording.calls)) == read_tree(root), "the record has a gap"

    def check(self, count, left, *, retry=True):
        """Judge what a cut after so many calls left. Return whether this state is a new one."""
        reports = self.recording.reports(count)
        state = reports, frozenset(left.items())
        if state in self._sound:
            return False
        write_tree(self._root, left)
        try:
            self._job.look(left, reports)
            if retry:
                found = self._job.result()
                differing = [
                    key
                    for key in {*found, *self._unbroken}
                    if found.get(key, 0) != self._unbroken.get(key, 0)
                ]
                assert not differing, f"the retry's result differs in {differing}"
                self._sound.add(state)
        except Exception as error:
            sizes = {str(path): len(data) for path, data in left.items() if data is not None}
            raise LossError(f"{self.name}, cut after call {count}, left {sizes}: {error}") from error
        return True

    def cuts_without(self, site):
        """The cuts that lose just what a sync at that site would have saved, for as long as nothing else saves it."""
        for count in range(1, len(self.recording.calls) + 1):
            lost = {*self.recording.unsynced(count, without=site)} - {*self.recording.unsynced(count)}
            if lost:
                yield count, self.recording.cut(count, lost)


class LossError(AssertionError):
    """A cut lost something, or blocked the retry."""


@contextmanager
def recorded(scratch, *tables):
    """A trial of each job in the tables. Nothing here is really synced, no report is drawn, and samples are short."""
    root = scratch / "disk"
    root.mkdir()
    with chdir(root), pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        patch.setattr(os, "link", mock.Mock(side_effect=OSError))  # a copy has more to lose
        patch.setattr(loop, "report", lambda run: None)
        patch.setattr(store, "home", lambda: scratch / "tokens")
        patch.setattr(live, "DEFAULT_SHOWN_TOKENS", 2)
        jobs = [table(scratch / table.__name__) for table in tables]
        yield [Trial(name, job, root) for some in jobs for name, job in some.items()]


def survive(trials, cuts, seed=0):
    """Go round all the calls of all the jobs, in a random order. Return each job's cuts, and its different states."""
    chance, made, different = random.Random(seed), Counter(), Counter()
    moments = [(trial, count + 1) for trial in trials for count in range(len(trial.recording.calls))]
    chance.shuffle(moments)
    for trial, count in itertools.islice(itertools.cycle(moments), cuts):
        made[trial.name] += 1
        different[trial.name] += trial.check(count, trial.recording.random_cut(count, chance))
    return made, different


def sync_sites(trials):
    return sorted({call.site for trial in trials for call in trial.recording.calls if isinstance(call, Sync)})


def loss_without(trials, site):
    """What some cut would lose if the sync at a site were removed, or None. Looking is cheaper than retrying."""
    for retry, trial in itertools.product([False, True], trials):
        for count, left in trial.cuts_without(site):
            try:
                trial.check(count, left, retry=retry)
            except LossError as loss:
                trial.check(count, trial.recording.cut(count))  # with nothing lost, the same cut passes
                return loss
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cuts", type=int)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    in_memory = "/dev/shm" if os.path.isdir("/dev/shm") else None
    with (
        tempfile.TemporaryDirectory(dir=in_memory) as scratch,
        recorded(Path(scratch), basic_jobs, further_jobs) as trials,
    ):
        made, different = survive(trials, arguments.cuts, arguments.seed)
    for trial in trials:
        name, calls = trial.name, len(trial.recording.calls)
        print(f"{name}: {calls} calls, {made[name]:,} cuts, {different[name]:,} different states")
    print(
        f"{made.total():,} cuts left {different.total():,} different states, in {time.process_time():.0f} s of CPU. "
        "None lost what was reported saved, and every retry equals the unbroken result."
    )


if __name__ == "__main__":
    main()

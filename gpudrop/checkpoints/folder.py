"""A run's folder: claiming one, filling it, and finding the run in it."""

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from gpudrop.base import disk
from gpudrop.base.checks import AnyPath
from gpudrop.base.disk import failing_to, write_whole
from gpudrop.base.errors import InputError
from gpudrop.base.shell import code_flags, command_line
from gpudrop.checkpoints.journal import Journal, write_journal
from gpudrop.checkpoints.record import Record, read_record, write_record
from gpudrop.data.corpus import Corpus
from gpudrop.data.read.text import read_whole
from gpudrop.data.splits import Split
from gpudrop.data.tokenize.tokenizer import ByteTokenizer, Conventions, NoTokenizer, Tokenizer
from gpudrop.data.tokenize.vocabulary import JsonTokenizer, identity
from gpudrop.model import files
from gpudrop.training.dpo import REFERENCE

RECORD = "run.json"
JOURNAL = "metrics.jsonl"
VALIDATION = "validation.safetensors"
TOKENIZER = "tokenizer.json"
BEST = "@best"
SNAPSHOTS = "snapshots"
SAMPLES = "samples"
REPORT = "report.png"
TENSORBOARD = "tensorboard"
WANDB = "wandb"
_BEFORE_THE_RECORD = {disk.LOCK, JOURNAL, VALIDATION, TOKENIZER}
_KEPT = re.compile(files.KEPT + "[0-9a-f]{16}")


@dataclass(frozen=True)
class Run:
    """A run's `folder`, and the `record` that its `run.json` holds. It serves wherever a path does."""

    folder: Path
    record: Record

    def __fspath__(self) -> str:
        return str(self.folder)

    def command(self, name: str, *flags: object, code: object = None) -> str:
        """A command for this run. The record has only the name of its code's file, so a `code` that is given wins."""
        stamp = self.record.code
        if stamp is not None and stamp.name.endswith(".py"):
            flags = (*(code_flags(code) or code_flags(stamp.name)), *flags)
        return command_line(name, self.folder, *self.objective_flags(), *flags)

    def objective_flags(self, *, rewarded: bool = True) -> list[str]:
        """Those that give its objective's code again. A replay is not `rewarded`."""
        objective = self.record.recipe.objective
        if objective.name is not None and objective.name.endswith(".py"):
            return ["--objective", objective.name]
        if rewarded and objective.reward is not None and objective.reward.endswith(".py"):
            return ["--reward", objective.reward]
        return []


def check_unused(folder: Path, code: object = None) -> None:
    """A folder is free if it is empty, or holds only what a `train` left that died before it had a record."""
    with failing_to("use", folder):
        names = set()
        if folder.is_dir():
            names = set(os.listdir(folder))
        whole = {name for name in names if not name.endswith(disk.PARTIAL) and not _KEPT.fullmatch(name)}
        is_free = not names or (disk.LOCK in names and whole <= _BEFORE_THE_RECORD)
        if not is_free or folder.is_file():
            refusal = f"{folder} is already in use; give --out a new or empty folder"
            with suppress(InputError):  # it holds no run that could go on
                refusal += f", or go on with `{open_run(folder).command('resume', code=code)}`"
            raise InputError(refusal)


@contextmanager
def claimed(folder: Path | None, model: str) -> Iterator[Path]:
    """A free folder, locked. With none given, the first of `runs/<model>-1`, `-2` and so on."""
    with failing_to("write", folder or Path("runs")):
        folder = folder or _fresh_folder(model)
        disk.make_folder(folder)
    with disk.locked(folder):
        check_unused(folder)  # another process may have come and gone since the first look
        with failing_to("write", folder):
            disk.sync(folder)  # the lock's file is what shows that the other files are ours
        yield folder


def create_run(
    folder: Path,
    record: Record,
    tokenizer: Tokenizer,
    validation: Corpus | None,
    journal: Journal,
    bases: Sequence[files.Source],
    validated: Sequence[Path],
) -> Run:
    """The record comes last, as it is what makes the folder a run. The `validation` is of the `validated` files."""
    with failing_to("keep the base in", folder):
        for base in bases:
            base.keep_in(folder)
    write_journal(folder / JOURNAL, journal.values())
    if isinstance(tokenizer, JsonTokenizer):
        write_whole(folder / TOKENIZER, tokenizer.as_json().encode())
    if validation is not None:
        write_whole(folder / VALIDATION, validation.serialized(), _mode_of_a_copy(validated, folder))
    return recorded(folder, record)


def _mode_of_a_copy(originals: Sequence[Path], folder: Path) -> int:
    """Others may read it only if they may read each original, and enter the folders that hold only that."""
    mode, shared = 0o666, {*(folder.resolve() / RECORD).parents}
    for path in originals:
        with suppress(OSError):  # Python's manual is no file
            mode &= path.stat().st_mode
            for parent in {*path.resolve().parents} - shared:
                mode &= (parent.stat().st_mode & 0o111) * 0o6  # rw- for each --x
    return mode | 0o600


def recorded(folder: Path, record: Record) -> Run:
    write_record(folder / RECORD, record)
    return Run(folder, record)


def discard_run(folder: Path) -> None:
    """Take back a run that made no update, so that the folder can be used again."""
    with suppress(OSError):
        # In this order, what is left at any moment is a run that can be resumed, or a free folder.
        kept = filter(_KEPT.fullmatch, os.listdir(folder))
        made = SNAPSHOTS, SAMPLES, REFERENCE, TENSORBOARD, WANDB
        for name in (*made, RECORD, JOURNAL, VALIDATION, TOKENIZER, *kept):
            disk.remove(folder / name)


def find_run(folder: Path) -> Run | None:
    """The run in a folder, or None if it has no record."""
    path = folder / RECORD
    with failing_to("read", path):
        if not path.exists():
            return None
    return Run(folder, read_record(path))


def open_run(folder: AnyPath) -> Run:
    run = find_run(Path(folder))
    if run is None and os.fspath(folder).endswith(BEST):
        raise InputError(f"{folder} names one snapshot, and this takes a whole run; leave {BEST} out")
    if run is None:
        raise InputError(f"{Path(folder)} is not the folder of a run: there is no {RECORD} in it")
    return run


def moved_with(folder: Path, address: str) -> Iterator[Path]:
    """Where a folder that was at an `address` may be, if it has moved along with this one. The likeliest first."""
    names = Path(address).parts
    if PureWindowsPath(address).drive:  # as WSL may read a run that Windows began
        names = PureWindowsPath(address).parts
    for first in range(len(names)):
        for above in Path(os.path.abspath(folder)).parents:
            place = above.joinpath(*names[first:])
            if os.path.isdir(place):
                yield place


def read_validation(run: Run) -> Corpus | None:
    """The run's own copy of its validation split."""
    if run.record.validation is None:
        return None
    corpus = Corpus.load(run.folder / VALIDATION)
    if Split.of(corpus) != run.record.validation:
        raise InputError(f"{run.folder / VALIDATION} is damaged: it is not the split that {RECORD} describes")
    return corpus


def run_tokenizer(run: Run) -> Tokenizer:
    """The run's own copy of its tokenizer."""
    described, path = run.record.tokenizer, run.folder / TOKENIZER
    if described.kind == "none":
        return NoTokenizer(run.record.config.vocab_size, str(run.folder))
    if described.kind == "bytes":
        return ByteTokenizer(described.conventions)
    source = read_whole(path)
    found = identity(source)
    if found != described.identity:
        raise InputError(
            f"the tokenizer has changed: {path} had the hash {described.identity}, and now {found}"
        )
    return JsonTokenizer(source, described.conventions or Conventions(), str(path))


def _fresh_folder(model: str) -> Path:
    name = Path(model).name.partition("@")[0].strip(".") or "model"
    disk.make_folder(Path("runs"))
    numbers = itertools.count(1)
    while True:
        folder = Path("runs", f"{name}-{next(numbers)}")
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        return folder

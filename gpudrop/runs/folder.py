"""A run's folder, and the record in it that says what the run is."""

from __future__ import annotations

import itertools
import json
from dataclasses import dataclass
from pathlib import Path

import msgspec

from gpudrop.data.corpus import Corpus
from gpudrop.data.tokenizer import ByteTokenizer
from gpudrop.errors import InputError
from gpudrop.model.config import DecoderConfig
from gpudrop.runs.job import Job
from gpudrop.runs.settings import Settings
from gpudrop.version import __version__

VERSION = 1
RECORD = "run.json"
JOURNAL = "metrics.jsonl"
VALIDATION = "validation.safetensors"


class Split(msgspec.Struct, frozen=True):
    tokens: int
    identity: str

    @classmethod
    def of(cls, corpus: Corpus) -> Split:
        return cls(len(corpus), corpus.identity)


class _Versioned(msgspec.Struct, frozen=True):
    version: int


class Record(_Versioned, frozen=True, kw_only=True):
    """What `run.json` holds. Its `version` covers the settings and every other file of the run."""

    gpudrop: str
    hardware: str
    settings: Settings
    config: DecoderConfig
    tokenizer: ByteTokenizer
    training: Split
    validation: Split | None

    @classmethod
    def of(cls, job: Job) -> Record:
        return cls(
            version=VERSION,
            gpudrop=__version__,
            hardware=job.backend.description,
            settings=job.settings,
            config=job.config,
            tokenizer=job.tokenizer,
            training=Split.of(job.training),
            validation=None if job.validation is None else Split.of(job.validation),
        )


@dataclass(frozen=True)
class Run:
    """A run's `folder`, and the `record` that its `run.json` holds. It serves wherever a path does."""

    folder: Path
    record: Record

    def __fspath__(self) -> str:
        return str(self.folder)


def check_unused(folder: Path) -> None:
    try:
        used = folder.exists() and (not folder.is_dir() or any(folder.iterdir()))
    except OSError as error:
        raise InputError(f"cannot use {folder} for the run: {error.strerror}") from error
    if used:
        raise InputError(f"{folder} is already in use; give --out a new or empty folder")


def create_run(folder: Path | None, job: Job) -> Run:
    """With no folder, the first free one of `runs/<model>-1`, `-2` and so on."""
    record = Record.of(job)
    # The standard library writes this file, as it can spell a path that is not valid UTF-8.
    text = json.dumps(msgspec.to_builtins(record), indent=2)
    try:
        folder = folder or _fresh_folder(job.settings.model)
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / RECORD).open("x", encoding="ascii") as file:  # only one of two racing processes wins
            print(text, file=file)
        if job.validation is not None:
            job.validation.save(folder / VALIDATION)
    except OSError as error:
        raise InputError(f"cannot write {error.filename or folder}: {error.strerror}") from error
    return Run(folder, record)


def discard_run(run: Run) -> None:
    """Take back what `create_run` wrote, so that the folder can be used again."""
    for name in (VALIDATION, RECORD):
        (run.folder / name).unlink(missing_ok=True)


def find_run(folder: Path) -> Run | None:
    """The run in a folder, or None if it has no record."""
    path = folder / RECORD
    if not path.is_file():
        return None
    try:
        stored = json.loads(path.read_bytes())
        version = msgspec.convert(stored, _Versioned).version
        if version == VERSION:
            return Run(folder, msgspec.convert(stored, Record))
    except (OSError, ValueError, RecursionError, msgspec.ValidationError) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    raise InputError(f"{path} has format version {version}, which needs a newer gpudrop")


def read_validation(run: Run) -> Corpus | None:
    """The run's own copy of its validation split."""
    if run.record.validation is None:
        return None
    corpus = Corpus.load(run.folder / VALIDATION)
    if Split.of(corpus) != run.record.validation:
        raise InputError(f"{run.folder / VALIDATION} is damaged: it is not the split that {RECORD} describes")
    return corpus


def _fresh_folder(model: str) -> Path:
    Path("runs").mkdir(exist_ok=True)
    numbers = itertools.count(1)
    while True:
        folder = Path("runs", f"{model}-{next(numbers)}")
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        return folder

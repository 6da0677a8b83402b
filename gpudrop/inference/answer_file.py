"""The file that `generate` writes, and the notes beside it from which the same command goes on after a stop."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gpudrop.base import disk, shell
from gpudrop.base.errors import InputError
from gpudrop.base.records import digest

Made = tuple[list[int], bool]  # an answer's ids, and whether it ended

_TABLES = (".csv", ".tsv", ".parquet", ".xlsx")


class AnswerFile:
    """The notes have a line for each batch of answers. One that a power cut tore fails its hash, and is made again."""

    def __init__(self, path: Path) -> None:
        if path.suffix.lower() in _TABLES:
            raise InputError(
                f"{path} is named as a table, and the answers are written as JSON lines; "
                f"give --out {shell.quoted(str(path.with_suffix('.jsonl')))}"
            )
        self.path, self._work = path, path.parent / (path.name + disk.PARTIAL)
        self._notes, self._job = self._work / "answers", ""
        self.batches: dict[int, list[Made]] = {}  # by the number of the first prompt
        with disk.failing_to("write", path):
            if not self._notes.exists():
                self._check_new()

    @contextmanager
    def writing(self, job: str) -> Iterator[None]:
        """From its first line. The `job` is a hash of all that decides the answers."""
        self._job = job
        with disk.failing_to("write", self.path):
            disk.make_folder(self._work.absolute())
        with disk.locked(self._work, f"{self.path} is in use: another process is writing it"):
            with disk.failing_to("write", self.path):
                self._recall()
                self.path.write_bytes(b"")
            yield
            with disk.failing_to("write", self.path):
                disk.sync(self.path)
                disk.sync(self.path.parent)
        shutil.rmtree(self._work, ignore_errors=True)

    def note(self, first: int, batch: list[Made]) -> None:
        line = json.dumps([first, batch, digest([self._job, first, batch])])
        disk.append(self._notes, f"\n{line}".encode())

    def _recall(self) -> None:
        self._notes.touch()
        job, *lines = self._notes.read_bytes().split(b"\n")
        if job != self._job.encode():
            self._check_new()
            disk.write_whole(self._notes, self._job.encode())  # it must last before any answer does
        for line in lines:
            with suppress(ValueError, TypeError):
                first, batch, seal = json.loads(line)
                if seal == digest([self._job, first, batch]):
                    self.batches[first] = batch

    def _check_new(self) -> None:
        if self.path.exists() and (not self.path.is_file() or self.path.stat().st_size):
            raise InputError(f"{self.path} exists already; delete it, or give another --out")

"""Where an export goes: it overwrites nothing, its files appear only when whole, and a killed one blocks no retry."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from gpudrop.base.disk import PARTIAL, encode_json, locked, read_json, sync_file, sync_folder, write_whole
from gpudrop.base.errors import InputError
from gpudrop.formats.hugging_face.folder import ADAPTER_CONFIG, CONFIG

_MOVED = "moved.json"


@dataclass(frozen=True)
class Destination:
    """The `work` folder lasts as long as the export, and lists the files that it has moved out beside it."""

    target: Path
    is_folder: bool

    @property
    def work(self) -> Path:
        return self.target / f"export{PARTIAL}" if self.is_folder else Path(f"{self.target}{PARTIAL}")

    @property
    def staging(self) -> Path:
        """The folder to write in."""
        return self.work / "files"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        try:
            if not self.work.is_dir():
                self._check_unused()
            with self._held():
                self._take_back()
                self._check_unused()
                for folder in self._older_work():
                    shutil.rmtree(folder)
                self.staging.mkdir()
                try:
                    yield
                finally:
                    if any(self.staging.iterdir()):
                        self._take_back()
                    (self.work / _MOVED).unlink(missing_ok=True)
        except OSError as error:
            raise InputError(f"cannot export to {self.target}: {error}") from error

    def publish(self) -> None:
        """A config comes last, as it is what makes a folder a model."""
        files = sorted(self.staging.iterdir(), key=lambda file: file.name in (CONFIG, ADAPTER_CONFIG))
        for file in files:
            sync_file(file)
        write_whole(self.work / _MOVED, encode_json({file.name: _stamp(file) for file in files}))
        for file in files:
            file.replace(self.work.parent / file.name)
        sync_folder(self.work.parent)

    def _take_back(self) -> None:
        """Remove what an unfinished export wrote, but no file that has been changed since."""
        if (self.work / _MOVED).exists():
            moved = read_json(self.work / _MOVED, dict[str, tuple[int, int]])
            for file in [*self.work.parent.iterdir()]:
                if file.name in moved and _stamp(file) == moved[file.name]:
                    file.unlink()
            (self.work / _MOVED).unlink()
        if self.staging.exists():
            shutil.rmtree(self.staging)

    @contextmanager
    def _held(self) -> Iterator[None]:
        """A new folder goes again if nothing came of it."""
        is_new = self.is_folder and not self.target.exists()
        self.work.mkdir(parents=True, exist_ok=True)
        with ExitStack() as lock:
            lock.enter_context(
                locked(self.work, f"{self.target} is in use: another process is exporting to it")
            )
            try:
                yield
            finally:
                lock.close()  # Windows removes no open file
                shutil.rmtree(self.work, ignore_errors=True)
                if is_new and not any(self.target.iterdir()):
                    self.target.rmdir()

    def _older_work(self) -> list[Path]:
        """As gpudrop 0.1.0 left it when it was killed."""
        return [path for path in self.target.glob(f"tmp*{PARTIAL}") if path.is_dir()]

    def _check_unused(self) -> None:
        if self.is_folder and self.target.is_dir():
            is_used = bool({*self.target.iterdir()} - {self.work, *self._older_work()})
        else:
            is_used = self.target.exists()
        if is_used:
            place = "a new or empty folder" if self.is_folder else "a new name"
            raise InputError(f"{self.target} is already in use; export to {place}")


def _stamp(file: Path) -> tuple[int, int]:
    status = file.lstat()
    return status.st_size, status.st_mtime_ns

"""How the ranks of one communicator meet and pass bytes: through a temporary folder that their id names.

    rank-R    the size and card with which rank R joined; locked for as long as it takes part
    waits-R   the messages on which it is blocked
    S-R-N     the Nth message from S to R, from when its send starts until its receive takes it
    failure   the first fault of any rank

A rank looks and acts only while it holds the lock on the folder. So it sees all the others at one instant, and
can tell a deadlock from a slow peer.
"""

import atexit
import contextlib
import fcntl
import json
import os
import shutil
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from .. import cache
from ..errors import EmulatorError

ID_BYTES = 128


class Message(NamedTuple):
    sender: int
    receiver: int
    number: int
    contents: str  # the count and the type

    @property
    def name(self):
        return f"{self.sender}-{self.receiver}-{self.number}"


class Wait(NamedTuple):
    """A send or a receive that is not complete."""

    sends: bool
    message: Message

    @property
    def peer(self):
        return self.message.receiver if self.sends else self.message.sender

    def __str__(self):
        verb, preposition = ("send", "to") if self.sends else ("receive", "from")
        return f"to {verb} {self.message.contents} {preposition} rank {self.peer}"


def new_id():
    unique_id = b"\0\xff" + os.urandom(
        ID_BYTES - 2
    )  # like a real one, it does not survive being taken for text
    folder = _folder_of(unique_id)
    folder.mkdir(mode=0o700)
    atexit.register(_remove_if_unused, folder)
    return unique_id


def _folder_of(unique_id):
    return Path(tempfile.gettempdir(), f"emulated-nccl-{cache.digest(unique_id)}")


def _remove_if_unused(folder):
    with contextlib.suppress(OSError):
        folder.rmdir()


class Clique:
    """One rank's place among the others. Making it waits until all have come."""

    def __init__(self, unique_id, size, rank, bus_id, patience):
        self.size, self.rank = size, rank
        self._folder = _folder_of(unique_id)
        self._presence = None
        try:
            self._lock = os.open(self._folder, os.O_RDONLY)
        except FileNotFoundError:
            raise EmulatorError("nccl misuse", "this id is not from ncclGetUniqueId, or is used up") from None
        atexit.register(self.leave)
        try:
            with self.sharing_faults():
                self._join(bus_id)
                self._poll(self._absentees, patience)
        except EmulatorError:
            self.leave()
            raise

    def leave(self):
        """The last to leave removes the folder."""
        if self._lock is None:
            return
        with self._locked():
            if self._presence:
                self._presence.close()
            if not any(map(self._is_present, self._members())):
                shutil.rmtree(self._folder, ignore_errors=True)
        os.close(self._lock)
        self._lock = None

    def exchange(self, outgoing, incoming, patience):
        """Takes bytes by message, and the messages to receive. Gives their bytes once all are complete."""
        waits = [Wait(True, message) for message in outgoing] + [Wait(False, message) for message in incoming]
        received = {}

        def advance():
            for wait in [wait for wait in waits if self._is_due(wait)]:
                if not wait.sends:
                    received[wait.message] = self._take(wait.message)
                waits.remove(wait)
            self._write(f"waits-{self.rank}", waits)
            if waits:
                self._raise_failure()
                self._refuse_deadlock()
            return waits and f"rank {self.rank} waits {waits[0]}, which has not waited for its side of that"

        with self._locked():
            self._raise_failure()
            for message, data in outgoing.items():
                cache.write_atomically(self._folder / message.name, f"{message.contents}\n".encode() + data)
        self._poll(advance, patience)
        return received

    @contextlib.contextmanager
    def sharing_faults(self):
        """A fault in the block becomes that of every rank that waits, then or later."""
        try:
            yield
        except EmulatorError as fault:
            with self._locked():
                if self._folder.exists() and not (self._folder / "failure").exists():
                    self._write("failure", [fault.kind, f"rank {self.rank} failed with: {fault}"])
            raise

    # Joining

    def _join(self, bus_id):
        with self._locked():
            if not self._folder.exists():
                raise EmulatorError("nccl misuse", "this id is used up")
            self._raise_failure()
            for other in self._members():
                size, other_bus_id = self._read(f"rank-{other}")
                if other == self.rank:
                    raise EmulatorError("nccl misuse", f"rank {other} joins twice")
                if size != self.size:
                    raise EmulatorError("nccl misuse", f"the ranks give the sizes {size} and {self.size}")
                if other_bus_id == bus_id:
                    raise EmulatorError(
                        "nccl misuse", f"ranks {other} and {self.rank} share the card {bus_id}"
                    )
            self._write(f"waits-{self.rank}", [])
            self._write(f"rank-{self.rank}", [self.size, bus_id])
            self._presence = (self._folder / f"rank-{self.rank}").open()
            fcntl.flock(self._presence, fcntl.LOCK_EX)  # which the system drops if the process is killed

    def _absentees(self):
        absent = sorted(set(range(self.size)) - set(self._members()))
        if absent:
            self._raise_failure()
        return absent and f"rank {absent[0]} has not joined with this id"

    def _members(self):
        return [int(path.name.removeprefix("rank-")) for path in self._folder.glob("rank-*")]

    def _is_present(self, rank):
        with (self._folder / f"rank-{rank}").open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    # Messages

    def _is_due(self, wait):
        return (self._folder / wait.message.name).exists() != wait.sends

    def _take(self, message):
        path = self._folder / message.name
        contents, _, data = path.read_bytes().partition(b"\n")
        if contents.decode() != message.contents:
            fault = f"rank {message.sender} sends {contents.decode()}"
            raise EmulatorError(
                "nccl mismatch", f"{fault} where rank {self.rank} receives {message.contents}"
            )
        path.unlink()
        return data

    def _refuse_deadlock(self):
        """Follows the waits from this rank, and fails unless they lead to a rank that can go on."""
        ranks, story = [self.rank], []
        for rank in ranks:
            if not self._is_present(rank):
                story.append(f"rank {rank} has left")
                continue
            waits = [Wait(sends, Message(*message)) for sends, message in self._read(f"waits-{rank}")]
            if not waits or any(map(self._is_due, waits)):
                return
            story.append(f"rank {rank} waits {waits[0]}")
            ranks.extend({wait.peer for wait in waits} - set(ranks))
        raise EmulatorError("nccl deadlock", "; ".join(story))

    # The folder

    def _poll(self, obstacle, patience):
        """Returns once `obstacle` names none."""
        start = time.monotonic()
        while True:
            with self._locked():
                reason = obstacle()
            if not reason:
                return
            waited = time.monotonic() - start
            if waited > patience:
                raise EmulatorError("nccl deadlock", f"after {patience} s, {reason}")
            time.sleep(min(0.0005 + waited / 10, 0.02))

    @contextlib.contextmanager
    def _locked(self):
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(self._lock, fcntl.LOCK_UN)

    def _raise_failure(self):
        if (self._folder / "failure").exists():
            raise EmulatorError(*self._read("failure"))

    def _read(self, name):
        return json.loads((self._folder / name).read_bytes())

    def _write(self, name, value):
        cache.write_atomically(self._folder / name, json.dumps(value).encode())

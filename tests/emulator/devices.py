"""The cards that a process sees. It may look at all of them, and work on one."""

import threading

from .errors import EmulatorError


class Choice(threading.local):
    """As in CUDA, each thread has its own current device, and starts with the first."""

    device = 0


class Devices:
    def __init__(self, count=1):
        if count < 1:
            raise ValueError(f"there must be at least one card, not {count}")
        self.count = count
        self.current = Choice()
        self.used = None

    def bus_id(self, device):
        return f"0000:{device:02X}:00.0"

    def claim(self):
        """Returns the current device, which from now on is the only one that this process may work on."""
        device = self.current.device
        if self.used not in (None, device):
            raise EmulatorError(
                "wrong device", f"card {device} is current, but this process works on {self.used}"
            )
        self.used = device
        return device

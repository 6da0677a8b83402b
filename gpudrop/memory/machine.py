"""How much of the host's memory this process may use."""

import sys
from pathlib import Path, PurePosixPath

import psutil

_GROUPS, _OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_OFFLOAD_SHARE = 7 / 8


def total_memory() -> int:
    """The machine's, or a container's limit if that is less."""
    return min([psutil.virtual_memory().total, *_container_limits()])


def available_memory() -> int:
    taken = psutil.Process().memory_info().rss
    return max(min(psutil.virtual_memory().available, total_memory() - taken), 0)


def usual_host_memory() -> int:
    """The default budget for what a card offloads. That is pinned, and Windows pins about half of its memory."""
    pinnable = total_memory() // 2 if sys.platform == "win32" else total_memory()
    return int(pinnable * _OFFLOAD_SHARE)


def _container_limits() -> list[int]:
    """Those of this process's control group and of each above it, which psutil does not see. Only Linux has any."""
    limits = []
    for line in _text(_OWN_GROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers == "":
            root, name = _GROUPS, "memory.max"
        elif "memory" in controllers.split(","):  # the first version of control groups
            root, name = _GROUPS / "memory", "memory.limit_in_bytes"
        else:
            continue
        group = PurePosixPath(path).relative_to("/")
        for folder in (group, *group.parents):  # a container may have its own group at the root
            limit = _text(root / folder / name).strip()
            if limit.isdigit():
                limits.append(int(limit))
    return limits


def _text(path: Path) -> str:
    try:
        return path.read_text("utf-8", errors="replace")
    except OSError:
        return ""

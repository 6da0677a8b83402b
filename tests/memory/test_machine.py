"""The host's memory, as containers and Windows limit it."""

import sys

import psutil
import pytest

import gpudrop as gd
from gpudrop.memory import budget

GB = 2**30


@pytest.fixture
def groups(tmp_path, monkeypatch):
    """A machine of 64 GB, whose control groups are the given files."""
    memory = psutil.virtual_memory()._replace(total=64 * GB, available=60 * GB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(budget, "_GROUPS", tmp_path / "groups")
    monkeypatch.setattr(budget, "_OWN_GROUPS", tmp_path / "own")

    def write(own, limits):
        (tmp_path / "own").write_text(own)
        for name, limit in limits.items():
            path = tmp_path / "groups" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{limit}\n")

    return write


@pytest.mark.parametrize(
    ("own", "limits", "gigabytes"),
    [
        ("0::/\n", {"memory.max": 8 * GB}, 8),
        ("0::/\n", {"memory.max": "max"}, 64),
        ("0::/\n", {"memory.max": 128 * GB}, 64),
        ("0::/job/step\n", {"job/memory.max": 16 * GB, "job/step/memory.max": "max"}, 16),
        ("5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n", {"memory/memory.limit_in_bytes": 4 * GB}, 4),
        ("4:memory:/\n", {"memory/memory.limit_in_bytes": 2**63 - 4096}, 64),
    ],
)
def test_plans_keep_within_a_container_s_limit(groups, own, limits, gigabytes):
    groups(own, limits)
    assert gd.plan(device="cpu").budget_bytes == gigabytes * GB
    assert gd.plan().host_budget_bytes == gigabytes * GB * 7 // 8
    assert budget.available_memory() < min(gigabytes, 61) * GB


def test_windows_offloads_within_the_half_that_it_pins(groups, monkeypatch):
    assert budget.usual_host_memory() == 56 * GB
    monkeypatch.setattr(sys, "platform", "win32")
    assert budget.usual_host_memory() == 28 * GB

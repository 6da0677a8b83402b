"""Whatever is done to a run's files, a command works or gives one of gpudrop's errors, in little memory."""

import json
import random
import shutil
import tracemalloc
from collections import Counter
from functools import partial

import pytest

import gpudrop as gd
from tests.runs.tools import SNAPSHOT_FILES, column, reseal, snapshot

CASES = 20
MOST_BYTES = 2**24
VALUES = [None, True, 0, -1, 1, 3, 2**30, 2**31 - 1, 2**64, 10**400, 0.5, 1e308, float("nan"), [], {}, [[]]]
VALUES += ["", "x", "\0", "\ud800", "a" * 5000, "production", "cuda", "float16", "BF16", "I8", [2**40, 2**40]]


def places(value):
    """Each container in some JSON, with each of its keys."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def fuzz_json(text, generator):
    stored = json.loads(text)
    container, key = generator.choice(list(places(stored)))
    if generator.random() < 0.15:
        del container[key]
    elif key == "gpudrop" and container[key].startswith("{"):
        container[key] = fuzz_json(container[key], generator).decode()
    else:
        container[key] = generator.choice(VALUES)
    return json.dumps(stored).encode()


def fuzz(name, content, generator):
    if generator.random() < 0.25 or name == "SHA256SUMS":
        at = generator.randrange(generator.choice([8, len(content)]))
        rest = generator.choice([b"", content[at + 1 :], content[at:]])
        return content[:at] + generator.randbytes(1) + rest
    if name.endswith(".jsonl"):
        lines = content.splitlines()
        at = generator.randrange(len(lines))
        return b"".join(
            (fuzz_json(line, generator) if n == at else line) + b"\n" for n, line in enumerate(lines)
        )
    if name.endswith(".json"):
        return fuzz_json(content, generator)
    end = 8 + int.from_bytes(content[:8], "little")
    header = fuzz_json(content[8:end], generator)
    return len(header).to_bytes(8, "little") + header + content[end:]


@pytest.mark.parametrize(
    "name",
    [
        "run.json",
        "run.json alone",
        "metrics.jsonl",
        *[pytest.param(name, marks=pytest.mark.slow) for name in ("validation.safetensors", *SNAPSHOT_FILES)],
    ],
)
def test_a_fuzzed_file_gives_a_clear_error_or_does_no_harm(grouped, tmp_path, name):
    original, other = grouped(steps=3, stop_after=2, keep=1), grouped(steps=3, seed=1)
    last, generator, outcomes = column(grouped(steps=3), "fingerprint")[-1], random.Random(name), Counter()
    if name.endswith("alone"):  # with no snapshot to hold it to
        shutil.rmtree(original.folder / "snapshots")
    for case in range(CASES):
        run = shutil.copytree(original.folder, tmp_path / f"case-{case}")
        path = snapshot(run, 2) / name if name in SNAPSHOT_FILES else run / name.split()[0]
        path.write_bytes(fuzz(path.name, path.read_bytes(), generator))
        resealed = name in SNAPSHOT_FILES[:3] and case % 5 > 0
        if resealed:
            reseal(path.parent)
        reader = generator.choice(
            [partial(gd.score, device="cpu"), partial(gd.replay, step=3), partial(gd.diff, other)]
        )
        for command in (reader, gd.resume):
            tracemalloc.start()
            try:
                command(run)
            except gd.GpudropError as error:
                outcomes[type(error)] += 1
            else:
                if command is gd.resume and not resealed and not name.endswith("alone"):
                    assert column(run, "fingerprint")[-1] == last
            finally:
                peak = tracemalloc.get_traced_memory()[1]
                tracemalloc.stop()
            assert peak < MOST_BYTES
    assert outcomes

"""python -m tests.emulator profiling.attention: what attention's passes ask of a card. Nothing is timed.

docs/internals/attention.md says how each figure is made.
"""

import argparse
import heapq
import itertools
import math
from functools import cache
from unittest import mock

import numpy as np

from gpudrop.backend import dtypes, ops
from gpudrop.backend.cuda.attention import HEAD_SIZES, PASSES
from gpudrop.backend.ops import Heads, Scoring
from gpudrop.backend.select import select
from gpudrop.selfcheck.samples import runs
from profiling.workload import WORKLOADS
from tests import emulator
from tests.backend.cuda.forms import ARCHS, card_of, resident_blocks
from tests.backend.cuda.machine_code import machine_code
from tests.backend.sizes import cases

PRODUCTS_A_TILE = (2, 3, 4)
SHAPES = ("tiny", "laptop-1", "laptop-2", "laptop-2x4", "laptop-16", "smollm2-135m", "qwen2.5-0.5b")
MULTIPROCESSORS_OF_A_4090 = 128


@cache
def forms(arch, head_size, dropped=False):
    """Each pass's launch and machine code, in the card's usual 16-bit dtype."""
    card = card_of(arch)
    both = cases(
        "attention",
        (runs([1]), Heads(1, 1, head_size), Scoring(), dropped),
        "bfloat16" if card.has_bfloat16 else "float16",
    )
    launches = [launch for case in both for launch in case.launches(card)]
    codes = machine_code([launch.kernel for launch in launches], arch)
    return [(launch, codes[launch.kernel]) for launch in launches]


def resident(arch, head_size):
    return [
        resident_blocks(arch, launch.threads, code.registers, code.static_shared + launch.shared)
        for launch, code in forms(arch, head_size)
    ]


def turn_length(instructions):
    """The shortest way round the main loop that leaves out no product and no copy: that of an unmasked tile."""
    products = [at for at, each in enumerate(instructions) if each.opcode.startswith("HMMA")]
    end, start = min(
        (at, each.target)
        for at, each in enumerate(instructions)
        if each.target is not None and each.target <= products[0] and at > products[-1]
    )
    shortest = {start: 1}
    for at in range(start, end):
        if at not in shortest:
            continue
        _, conditional, target = instructions[at]
        following = [at + 1] if target is None or conditional else []
        if target is not None and at < target <= end:
            skipped = instructions[at + 1 : target]
            following += (
                [] if any(each.opcode.startswith(("HMMA", "LDGSTS")) for each in skipped) else [target]
            )
        for each in following:
            shortest[each] = min(shortest.get(each, len(instructions)), shortest[at] + 1)
    return shortest[end]


def turn_lengths(head_size, dropped=False):
    return [turn_length(code.instructions) for _, code in forms(86, head_size, dropped)]


def block_traffic(rows, length, heads, **options):
    """For each pass over rows of one document, what each block does, found by running the blocks one by one."""
    backend, passes, scoring = select("cuda"), [], Scoring(**options)
    launch = backend.gpu.launch

    def one_by_one(kernel, grid, *arguments, **options):
        if kernel.name.startswith(PASSES):
            with emulator.counting() as counted:
                for block in range(math.prod(grid)):
                    with emulator.only_blocks([block]):
                        launch(kernel, grid, *arguments, **options)
            passes.append([each.traffic for each in counted])

    def filled(value, dtype, *shape):
        return backend.upload(np.full((rows, *shape), value, dtype))

    qkv = filled(0, dtypes.BFLOAT16, length, (heads.query + 2 * heads.kv) * heads.size)
    out, lse = (
        filled(0, qkv.dtype, length, heads.query * heads.size),
        filled(0, np.float32, heads.query, length),
    )
    starts, ends = filled(0, np.int32, length), filled(length, np.int32, length)
    with mock.patch.object(backend.gpu, "launch", one_by_one):
        ops.attention(qkv, starts, ends, out, lse, heads, scoring)
        ops.attention_backward(out, qkv, out, lse, starts, ends, qkv.like(), heads, scoring)
    return passes


def block_products(rows, length, heads, **options):
    return [[block.products for block in blocks] for blocks in block_traffic(rows, length, heads, **options)]


def tiles_computed(length, **options):
    mma_a_product = 64 * 64 * 32 // (16 * 8 * 16)
    passes = zip(block_products(1, length, Heads(1, 1, 32), **options), PRODUCTS_A_TILE, strict=True)
    return [sum(blocks) / (products * mma_a_product) for blocks, products in passes]


def busy_share(durations, places):
    """Each block in turn goes to the place that is free first. The share of the places' time that is then worked."""
    free_at = [0] * places
    for duration in durations:
        heapq.heapreplace(free_at, free_at[0] + duration)
    return sum(durations) / (places * max(free_at))


def busy_shares(workload):
    """For each pass, its blocks and their busy share of a 4090's multiprocessors, then of all its resident places."""
    heads = workload.config.head_layout
    passes = block_products(workload.rows, workload.config.context, heads)
    return [
        (len(blocks), *(busy_share(blocks, MULTIPROCESSORS_OF_A_4090 * each) for each in (1, most)))
        for blocks, most in zip(passes, resident(89, heads.size), strict=True)
    ]


def show(title, cells):
    print(f"{title:44}" + "".join(f"{cell:>20}" for cell in cells), flush=True)


def main():
    parser = argparse.ArgumentParser("python -m tests.emulator profiling.attention")
    parser.add_argument("--workload", choices=WORKLOADS, action="append")
    workloads = parser.parse_args().workload or SHAPES

    show("", ["forward", "queries", "keys"])
    print("COUNTED: instructions for an unmasked tile")
    show("  sm_86, head 64", turn_lengths(64))
    for size in HEAD_SIZES:
        both = zip(turn_lengths(size, dropped=True), turn_lengths(size), strict=True)
        show(f"  with dropout, head {size}", [f"{more} ({more / plain:.2f}x)" for more, plain in both])
    print("COUNTED: resident blocks (registers, spilled bytes)")
    for arch, size in itertools.product(ARCHS, HEAD_SIZES):
        if (arch, size) == (75, 512):  # which takes no tensor core
            continue
        both = zip(resident(arch, size), forms(arch, size), strict=True)
        show(f"  sm_{arch}, head {size}", [f"{n} ({code.registers}, {code.local})" for n, (_, code) in both])
    print("COUNTED: tiles of 64 x 64 that a head computes, with a window of 512 (with none)")
    for length in (1024, 2048, 4096):
        both = zip(tiles_computed(length, window=512), tiles_computed(length), strict=True)
        show(f"  {length} tokens", ["{:g} ({:g})".format(*each) for each in both])
    print("MODELLED: blocks, busy share of 128 SMs, and of their resident places")
    for name in workloads:
        show(f"  {name}", ["{} {:4.0%} {:4.0%}".format(*each) for each in busy_shares(WORKLOADS[name])])


if __name__ == "__main__":
    main()

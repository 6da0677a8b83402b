"""Every form that a card can select fits that card, and has the instructions that it was written for."""

import re

import pytest

from gpudrop.backend.cuda import compiler
from gpudrop.backend.cuda.attention import PASSES
from gpudrop.backend.cuda.device import Kernel
from tests.backend.cuda.forms import ARCHS, launches, resident_blocks
from tests.backend.cuda.machine_code import machine_code

# From the table of compute capabilities in NVIDIA's programming guide.
SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 120: 99}
STATIC_SHARED_KIB, REGISTERS_A_THREAD, REGISTERS_A_BLOCK = 48, 255, 65_536

# Every other kernel must load and store 128 bits at a time. These move only a few values that way or not at all:
# sums and flags, a transpose's columns, or the rows of a head of any size.
NO_WIDE_LOADS = {"tally", "clip_factor", "mean_loss", "dropout_mask", "transpose", "decode_merge"}
NO_WIDE_LOADS |= {"softmax_merge", "softmax_read"}
NO_WIDE_LOADS |= {"dequantize"}  # which reads a quarter of what it writes
NO_WIDE_STORES = NO_WIDE_LOADS - {"dropout_mask", "dequantize"} | {
    *("sum_squares", "matrix_squares", "sum_rows", "fingerprint", "flag_nonfinite", "log_probabilities"),
    *(
        "attention",
        "attention_backward_queries",
        "attention_backward_keys",
        "decode_parts",
        "choose",
        "nf4_matmul",
    ),
    "dropped_matmul",
    "int8_round",  # which writes half of what it reads
}
# These read floats beside their 16-bit output, and so store four values at a time.
HALF_STORES = {"rope", "qkv", "qkv_backward", "flash_add_shares", "normalize", "add_parts", "int8_finish"}
HALF_LOADS = {"embedding", "sum_runs"}  # and these write floats from 16-bit values
NO_WIDE_LOADS |= {"document_marks", "document_sums"}
NO_WIDE_STORES |= {"document_marks", "document_sums"}
# These have four channels or keys a thread, or store from a tensor core's result.
HALF_LOADS |= {"convolution", "convolution_backward", "convolution_keep", "delta_step"}
HALF_STORES |= {"convolution", "convolution_backward", "delta_gradients"}
ATOMIC = r"(ATOM[GS]?|REDG?)\b"


def function_of(kernel):
    return kernel.name.partition("<")[0]


def faults(launch, code, arch):
    name, function = launch.kernel.name, function_of(launch.kernel)
    # Registers are dealt out eight at a time, to warps in fours.
    registers = -(-code.registers // 8) * 8 * -(-launch.threads // 128) * 128
    if code.registers > REGISTERS_A_THREAD or registers > REGISTERS_A_BLOCK:
        yield f"{code.registers} registers for each of {launch.threads} threads"
    shared = code.static_shared + launch.shared
    if code.static_shared > STATIC_SHARED_KIB * 1024 or shared > SHARED_KIB[arch] * 1024:
        yield f"{shared} bytes of shared memory"
    if "double" not in name and code.local:
        yield f"{code.local} bytes of local memory"
    if code.having(ATOMIC):
        yield "an atomic"
    if not set(code.parameters) <= {"u8", "u32", "u64", "f32", "f64"}:
        yield f"parameters of types {code.parameters}"

    store_bits = (
        64
        if (function in HALF_STORES and "f16" in name) or "f16, f16" in name.replace("bf16", "f16")
        else 128
    )
    needed = [] if function in NO_WIDE_STORES else [rf"STG.*\.{store_bits}"]
    mma = "HMMA.1688.F32$" if arch < 80 else "HMMA.16816.F32" + (".BF16" if "bf16" in name else "$")
    in_chunks = function in ("delta_prepare", "delta_scan", "delta_gradients") and "f16" in name
    if in_chunks and arch >= 80 and resident_blocks(arch, launch.threads, code.registers, shared) < 2:
        yield "no room for a second block"
    if function.startswith("dropped_matmul") or in_chunks:
        needed.append(mma)
    if function in PASSES:
        needed += [mma, r"LDS\..*128", "LDSM.16.MT88.4", r"LDG\..*128" if arch < 80 else r"LDGSTS.*\.128"]
        # A block of eight warps counts as two. In the backward at 256, its own rows fill the shared memory.
        alone = launch.threads == 256 or ("backward" in function and "f16, 256," in name)
        if resident_blocks(arch, launch.threads, code.registers, shared) < (1 if alone else 2):
            yield "no room for a second block"
    elif function not in NO_WIDE_LOADS:
        needed.append(rf"LDG\..*{64 if function in HALF_LOADS and 'f16' in name else 128}")
    yield from (f"no {pattern}" for pattern in needed if not code.having(pattern))


def marked(arch):
    if arch == 86:
        return arch
    if arch in (75, 89):
        return pytest.param(arch, marks=pytest.mark.slow)
    return pytest.param(arch, marks=pytest.mark.thorough)


@pytest.mark.parametrize("arch", [marked(arch) for arch in ARCHS])
def test_every_form_fits_the_card_and_has_its_instructions(arch):
    codes = machine_code(list(launches(arch)), arch)
    found = [
        f"{k.name}: {fault}"
        for k, launch in launches(arch).items()
        for fault in faults(launch, codes[k], arch)
    ]
    assert not found, "\n".join(found)


@pytest.mark.parametrize("arch", [75, 120])
def test_a_kernel_with_local_memory_an_atomic_and_narrow_accesses_is_found_out(arch, monkeypatch):
    source = """__global__ void poor(float* x, int n) {
      float table[64];
      for (int i = 0; i < n; ++i) table[i] = x[i];
      atomicAdd(x, table[n / 2]);
    }"""
    monkeypatch.setitem(compiler.sources(), "poor.cu", source)
    kernel = Kernel("poor", "poor")
    launch = launches(arch)[Kernel("clip", "clip_factor")]._replace(kernel=kernel, shared=2**17)
    assert list(faults(launch, machine_code([kernel], arch)[kernel], arch)) == [
        "131072 bytes of shared memory",
        "256 bytes of local memory",
        "an atomic",
        r"no STG.*\.128",
        r"no LDG\..*128",
    ]


@pytest.mark.parametrize("arch", ARCHS)
def test_every_kernel_in_the_sources_is_selected(arch):
    declaration = r"__global__ void\s+(?:__launch_bounds__\(.*?\)\s+(?://.*\n)?)?(\w+)\("
    written = [
        (name, found) for name, text in compiler.sources().items() for found in re.findall(declaration, text)
    ]
    assert len(written) == sum(text.count("__global__") for text in compiler.sources().values())
    assert set(written) == {(f"{kernel.file}.cu", function_of(kernel)) for kernel in launches(arch)}

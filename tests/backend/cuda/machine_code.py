"""What ptxas made of the kernels, read from the very cubins that a card is given."""

import os
import re
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import files
from typing import NamedTuple

from elftools.elf.elffile import ELFFile

from gpudrop.backend.cuda import compiler, libraries

INSTRUCTION_BYTES = 16


class MachineCode(NamedTuple):
    registers: int
    static_shared: int
    local: int
    parameters: tuple[str, ...]
    opcodes: set[str]  # with their modifiers, as in "LDG.E.128"

    def having(self, pattern):
        return {opcode for opcode in self.opcodes if re.match(pattern, opcode)}


def machine_code(kernels, arch):
    _start_nvrtc(arch)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        built = list(pool.map(lambda kernel: compiler.build(kernel, arch), kernels))
    codes = {}
    for kernel, (_, compiled), opcodes in zip(kernels, built, _opcodes(built, arch), strict=True):
        # A file's kernels that are no templates come along with every form from it.
        (log,) = (
            part for part in compiled.log.split("entry function ") if part.startswith(f"'{compiled.symbol}'")
        )
        (registers,) = re.findall(r"Used (\d+) registers", log)
        shared = sum(map(int, re.findall(r"(\d+) bytes smem", log)))
        local = max(map(int, re.findall(r"(\d+) bytes (?:stack frame|cumulative stack size)", log)))
        codes[kernel] = MachineCode(int(registers), shared, local, compiled.parameters, opcodes)
    return codes


def _start_nvrtc(arch):
    """Its first compilation loads a library, and fails if another thread's is doing the same."""
    nvrtc = libraries.nvrtc()
    program = nvrtc.createProgram("__global__ void nothing() {}", "nothing.cu", [], [])
    nvrtc.compileProgram(program, [f"--gpu-architecture=sm_{arch}"])
    nvrtc.destroyProgram(program)


def _opcodes(built, arch):
    """The disassembler takes half a second to start, so it is given all the kernels' code end to end."""
    texts = [_text(each) for each in built]
    (program,) = (file.locate() for file in files("nvidia-cuda-nvdisasm") if file.name == "nvdisasm")
    with tempfile.NamedTemporaryFile() as joined:
        joined.write(b"".join(texts))
        joined.flush()
        command = [program, "--binary", f"SM{arch}", "--no-dataflow", joined.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    found = {int(at, 16): name for at, name in re.findall(r"/\*(\w+)\*/ +(?:@\S+ +)?([\w.]+)", listing)}
    start = 0
    for text in texts:
        yield {found[at] for at in range(start, start + len(text), INSTRUCTION_BYTES)}
        start += len(text)


def _text(built):
    with built.cubin.open("rb") as file:
        return ELFFile(file).get_section_by_name(f".text.{built.compiled.symbol}").data()

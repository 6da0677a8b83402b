"""The cache of compiled kernels."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import platformdirs
import pytest

import gpudrop as gd
from gpudrop.backend.cuda import compiler, libraries
from gpudrop.backend.cuda.backend import CudaBackend
from gpudrop.backend.cuda.device import Kernel
from gpudrop.backend.cuda.gpu import Gpu

KERNEL = Kernel("transpose", "transpose<float>")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(compiler, "cache_folder", lambda: tmp_path)
    return tmp_path


@pytest.fixture
def compiled(cache, monkeypatch):
    """The names that NVRTC is given from now on, starting from an empty cache."""
    names, compile_ = [], compiler._compile
    monkeypatch.setattr(compiler, "_compile", lambda k, *rest: names.append(k.name) or compile_(k, *rest))
    return names


def test_a_kernel_is_compiled_once_for_each_architecture(compiled):
    assert compiler.build(KERNEL, 86) == compiler.build(KERNEL, 86) != compiler.build(KERNEL, 75)
    assert len(compiled) == 2


def test_only_what_is_launched_is_compiled(compiled):
    x = gd.tensor([-1.0, 2.0], device=CudaBackend(Gpu()), dtype="float32")
    assert compiled == []
    np.testing.assert_array_equal(gd.relu(gd.relu(x)).numpy(), [0, 2])
    assert compiled == ["unary<float>"]


@pytest.mark.parametrize(("header", "compilations"), [("common/ptx.cuh", 2), ("common/tiles.cuh", 1)])
def test_a_changed_header_renews_just_the_kernels_that_include_it(
    header, compilations, compiled, monkeypatch
):
    compiler.build(KERNEL, 86)
    monkeypatch.setitem(compiler.sources(), header, compiler.sources()[header] + "// changed\n")
    compiler.build(KERNEL, 86)
    assert len(compiled) == compilations


DAMAGE = {
    "emptied": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "not text": lambda path: path.write_bytes(path.read_bytes().replace(b"transpose", b"\xff" * 9)),
    "well formed but wrong": lambda path: path.write_bytes(
        path.read_bytes().replace(b"transpose", b"trespassx")
    ),
    "deleted": Path.unlink,
}


@pytest.mark.parametrize("suffix", [".cubin", ".json"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_compiled_again(damage, suffix, compiled):
    first = compiler.build(KERNEL, 86)
    binary = first.cubin.read_bytes()
    DAMAGE[damage](first.cubin.with_suffix(suffix))
    for _ in range(2):
        again = compiler.build(KERNEL, 86)
        assert (again.cubin.read_bytes(), again.compiled.symbol) == (binary, first.compiled.symbol)
    assert len(compiled) == 2


def test_processes_that_start_together_all_get_whole_kernels(tmp_path):
    script = f"""if True:
        import hashlib, pathlib, sys
        from gpudrop.backend.cuda import compiler, libraries
        from gpudrop.backend.cuda.device import Kernel
        compiler.cache_folder = lambda: pathlib.Path({str(tmp_path)!r})
        libraries.nvrtc()
        print(flush=True)
        sys.stdin.read()
        for name in ["float", "double", "f16"] * 2:
            built = compiler.build(Kernel("transpose", f"transpose<{{name}}>"), 86)
            print(hashlib.sha256(built.cubin.read_bytes()).hexdigest())
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    processes = [subprocess.Popen([sys.executable, "-c", script], **pipes) for _ in range(3)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.close()
    (hashes,) = {process.stdout.read() for process in processes}
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert len(set(hashes.split())) == 3
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".cubin"] * 3 + [".json"] * 3


def test_files_that_another_process_holds_open_on_windows_are_used_if_right(cache, monkeypatch):
    def in_use(*_):
        raise PermissionError("used by another process")

    cubin = compiler.build(KERNEL, 86).cubin
    cubin.with_suffix(".json").unlink()
    monkeypatch.setattr(os, "replace", in_use)
    assert compiler.build(KERNEL, 86).cubin == cubin
    cubin.write_bytes(b"damaged")
    with pytest.raises(gd.DeviceError, match="cannot keep a compiled kernel"):
        compiler.build(KERNEL, 86)
    assert list(cache.iterdir()) == [cubin]


def test_kernels_load_from_a_cache_whose_path_is_not_ascii(tmp_path, monkeypatch):
    monkeypatch.setattr(compiler, "cache_folder", lambda: tmp_path / "Zoë 王")
    x = gd.tensor([-1.0, 2.0], device=CudaBackend(Gpu()), dtype="float32")
    assert gd.relu(x).numpy().tolist() == [0, 2]
    assert list(tmp_path.glob("Zoë 王/*.cubin"))


def test_a_cache_that_cannot_be_made_gives_way_to_a_temporary_folder(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(platformdirs, "user_cache_dir", lambda _: tmp_path / "file")
    assert compiler.cache_folder.__wrapped__().is_dir()


@pytest.mark.parametrize(
    ("arch", "target"), [(86, 86), (89, 86), (121, 120), (130, None), (52, None), (70, None)]
)
def test_a_card_that_nvrtc_does_not_know_gets_the_nearest_cubin_that_it_can_run(arch, target, monkeypatch):
    monkeypatch.setattr(libraries.nvrtc(), "getSupportedArchs", lambda: (52, 75, 80, 86, 90, 120))
    assert compiler.target(arch) == target

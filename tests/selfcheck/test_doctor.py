import json

import pytest

import gpudrop as gd
from gpudrop.backend.cuda import compiler
from gpudrop.backend.select import select
from gpudrop.backend.table import TABLE
from gpudrop.cli import main
from gpudrop.selfcheck import check, suite
from gpudrop.selfcheck.check import Checker
from gpudrop.selfcheck.samples import Samples
from tests import emulator
from tests.backend.cuda.forms import ARCHS, launches
from tests.strictness import card


def command(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(["doctor", *arguments])
    return stop.value.code, capsys.readouterr().out


def test_a_sound_card_passes_and_is_described(capsys):
    status, out = command(capsys)
    lines = dict(line.split(maxsplit=1) for line in out.splitlines())
    assert status == 0
    assert list(lines) == ["gpudrop", "driver", "card", "CuPy", "NVRTC", "cuBLAS", "kernels"]
    assert select("cuda").card.name in lines["card"]
    assert "not found" not in out


def test_the_usual_check_has_every_op():
    assert {case.op for case in suite.all_cases(select("cuda").default_dtype, (64,))} == TABLE.keys()


def test_a_broken_kernel_is_named_and_fails_the_command(break_kernel, capsys):
    break_kernel("rope.cu", "turn(values, pairs, inverse", "turn(values, pairs, !inverse")
    status, out = command(capsys, "--json")
    diagnosis = json.loads(out)
    assert status == 1
    assert diagnosis["problems"]
    assert all(problem.startswith("rope<") and "NumPy" in problem for problem in diagnosis["problems"])
    assert {name.partition("<")[0] for name in diagnosis["passed"]} & {"rope", "swiglu"} == {"swiglu"}


def swiglu_failures(backend):
    return Checker(backend).check(list(Samples(backend.default_dtype).swiglu(3, 16))).failures


def test_a_kernel_that_does_not_compile_is_a_finding(break_kernel, new_card):
    break_kernel("swiglu.cu", "const RowPack<N>", "const Unknown<N>")
    assert "NVRTC cannot compile swiglu<" in swiglu_failures(new_card)[0]


def test_bits_that_change_between_runs_fail_though_both_are_near_numpy(new_card, monkeypatch):
    download, reads = new_card.gpu.download, []

    def unsteady(array, out):
        download(array, out)
        if out.shape == (3, 16) and not reads:
            out.view("u2")[0, 0] ^= 1
            reads.append(out)

    monkeypatch.setattr(new_card.gpu, "download", unsteady)
    (failure,) = swiglu_failures(new_card)
    assert "1 of 48 elements" in failure
    assert "as in its first run" in failure


def test_without_a_gpu_the_libraries_are_still_reported_beside_the_fix(monkeypatch, capsys):
    monkeypatch.setattr(check, "why_no_cuda", lambda: "no NVIDIA driver was found")
    monkeypatch.setattr("gpudrop.backend.select.why_no_cuda", check.why_no_cuda)
    monkeypatch.setenv("PATH", "")
    status, out = command(capsys)
    assert status == 1
    assert "driver   not found" in out
    assert f"CuPy     {select('cuda').gpu.cupy.__version__}" in out
    assert "Problem: no NVIDIA driver was found\n" in out
    assert out.endswith("gpudrop will train on the CPU.\n")


@pytest.mark.emulated
@pytest.mark.parametrize(
    "arch", [pytest.param(75, marks=pytest.mark.thorough), pytest.param(86, marks=pytest.mark.slow)]
)
def test_checking_all_forms_executes_every_form_that_the_card_can_select(arch, monkeypatch):
    with card(f"sm_{arch}") as backend:
        monkeypatch.setattr(check, "select", lambda _: backend)
        emulator.stats.reset()
        assert gd.doctor(all_forms=True).problems == ()
    symbols = {compiler.build(kernel, arch).compiled.symbol for kernel in launches(arch)}
    assert set(emulator.stats.executed) == symbols


def test_no_card_selects_a_form_beyond_those_of_the_two_that_are_executed():
    assert {kernel for arch in ARCHS for kernel in launches(arch)} == {*launches(75), *launches(86)}

"""`train` checks its kernels once for each card, driver and version, and never uses one that failed."""

import itertools

import pytest

import gpudrop as gd
from gpudrop.backend import dtypes
from gpudrop.backend.cuda import compiler, libraries
from gpudrop.backend.cuda.driver import Driver
from gpudrop.backend.cuda.gpu import Gpu
from gpudrop.model.architecture import Architecture
from gpudrop.selfcheck import check
from gpudrop.selfcheck.case import Case
from gpudrop.selfcheck.check import Checker, require_sound_kernels
from gpudrop.selfcheck.samples import Samples
from gpudrop.selfcheck.suite import training_cases


@pytest.fixture
def train(tmp_path):
    book = tmp_path / "book.txt"
    book.write_text("one more line\n" * 20)
    folders = (tmp_path / f"run-{number}" for number in itertools.count())
    small = {"model": "bridge", "device": "cuda", "batch": 2, "context": 8, "steps": 1}
    return lambda **changes: gd.train(book, out=next(folders), **small | changes)


@pytest.fixture
def checked(monkeypatch):
    """The ops of the cases that run from now on, on the card."""
    ops, run = [], Case.run

    def watched(case, backend):
        if backend.name == "cuda":
            ops.append(case.op)
        return run(case, backend)

    monkeypatch.setattr(Case, "run", watched)
    return ops


def test_a_broken_kernel_stops_every_attempt_before_a_folder_is_made(break_kernel, train, tmp_path):
    break_kernel("swiglu.cu", "(1 - sigmoid))", "(1 + sigmoid))")
    for _ in range(2):
        with pytest.raises(gd.DeviceError, match="nothing was trained: swiglu_backward<"):
            train()
    assert not list(tmp_path.glob("run-*"))


def test_a_broken_kernel_of_muon_stops_a_run_with_muon(break_kernel, train):
    break_kernel("muon.cu", "f[i] += W(a)", "f[i] -= W(a)")
    with pytest.raises(gd.DeviceError, match=r"nothing was trained: .*quintic<"):
        train(optimizer="muon")


@pytest.mark.slow
def test_one_wrong_bit_of_an_int8_product_stops_a_run_in_int8(break_kernel, train, tmp_path):
    gd.Decoder(gd.DecoderConfig.preset("bridge", vocab_size=256), device="cpu").save(tmp_path / "base")
    break_kernel("int8.cu", "v[j][i] *= step;", "v[j][i] *= step * W(1.0000001);")
    with pytest.raises(gd.DeviceError, match=r"nothing was trained: .*int8_finish<"):
        train(model=tmp_path / "base", lora=2, quantize="int8", dtype="float32")


def test_a_broken_kernel_that_the_run_does_not_use_stops_nothing(break_kernel, train):
    break_kernel("transpose.cu", "tile[lane][i]", "tile[i][lane]")
    assert len((train().folder / "metrics.jsonl").read_text().splitlines()) == 1


def test_only_kernels_that_have_yet_to_pass_are_checked(new_card, checked, train):
    train()
    assert "adamw" in checked
    checked.clear()
    train()
    assert checked == []
    train(model="tiny")  # whose heads go to the tensor cores
    assert set(checked) == {"attention", "attention_backward"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", [{"name": "qwen3_5", "key_heads": 1, "value_heads": 2, "value_size": 8}, "lfm3"]
)
def test_every_kernel_that_layers_with_state_train_with_was_checked(family, new_card, train, monkeypatch):
    launched, launch = set(), Gpu.launch

    def watched(gpu, kernel, *rest, **options):
        launched.add(kernel.name)
        return launch(gpu, kernel, *rest, **options)

    monkeypatch.setattr(Gpu, "launch", watched)
    train(shape={"family": family, "layers": 4}, val_fraction=0)
    assert any(name.startswith("convolution_backward") for name in launched)
    assert [name for name in launched if not Checker(new_card)._mark(name).exists()] == []


def test_a_pass_is_withdrawn_when_the_kernel_fails_later(new_card, monkeypatch):
    checker, cases = Checker(new_card), list(Samples(dtypes.FLOAT32).transpose(3, 5))
    checker.check(cases)
    assert checker.has_passed(cases[0])
    monkeypatch.setattr(Case, "mismatch", lambda *_, **__: "a fault that comes and goes")
    checker.check(cases)
    assert not checker.has_passed(cases[0])


CHANGES = {
    "card": lambda patch, backend: patch.setattr(backend, "description", "another card"),
    "driver": lambda patch, _: patch.setattr(check, "installed_driver", lambda: Driver("999.1", "card", 86)),
    "CuPy": lambda patch, backend: patch.setattr(backend.gpu.cupy, "__version__", "99"),
    "NVRTC": lambda patch, _: patch.setattr(libraries.nvrtc(), "getVersion", lambda: (99, 0)),
    "cuBLAS": lambda patch, backend: patch.setattr(type(backend.gpu.cublas), "version", 990_000),
    "gpudrop": lambda patch, _: patch.setattr(check, "__version__", "99"),
    "sources": lambda patch, _: patch.setitem(compiler.sources(), "common/pack.cuh", ""),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_pass_does_not_outlast_a_change(change, new_card, monkeypatch):
    cases = list(Samples(dtypes.FLOAT32).transpose(3, 5))
    Checker(new_card).check(cases)
    assert Checker(new_card).has_passed(cases[0])
    CHANGES[change](monkeypatch, new_card)
    assert not Checker(new_card).has_passed(cases[0])


def test_a_full_card_is_not_blamed_on_the_kernels(new_card, monkeypatch):
    def full(*_, **__):
        raise gd.OutOfMemoryError("no room")

    monkeypatch.setattr(Gpu, "allocate", full)
    with pytest.raises(gd.OutOfMemoryError, match=r"^no room$"):
        require_sound_kernels(new_card, dtypes.FLOAT32, Architecture(gd.DecoderConfig.preset("bridge")))


@pytest.mark.parametrize(
    ("dtype", "model"),
    [
        ("float32", "bridge"),
        ("float64", "bridge"),
        pytest.param("bfloat16", "tiny", marks=pytest.mark.slow),
        pytest.param("bfloat16", "bridge", marks=pytest.mark.thorough),
        pytest.param("float16", "bridge", marks=pytest.mark.thorough),
        pytest.param("float16", "tiny", marks=pytest.mark.thorough),
        pytest.param("float32", "tiny", marks=pytest.mark.thorough),
        pytest.param("float64", "tiny", marks=pytest.mark.thorough),
    ],
    indirect=["dtype"],
)
def test_a_run_compiles_just_the_kernels_that_its_check_covers(model, dtype, new_card, train, monkeypatch):
    monkeypatch.setattr(Checker, "has_passed", lambda *_: True)
    train(model=model, dtype=dtype, dropout=0.1, every=2)
    # A run takes a separate fingerprint only of weights that no update has moved, as when its first has no targets.
    gd.fingerprint([gd.tensor([1.0], dtype=dtype, device="cuda", requires_grad=True)])
    cases = training_cases(dtypes.parse(dtype), gd.DecoderConfig.preset(model).head_layout.size)
    covered = {launch.kernel for case in cases for launch in case.launches(new_card.card)}
    assert new_card.gpu._loaded.keys() <= covered
    # No preset this small has query heads that share their keys.
    assert all("flash_add_shares" in kernel.name for kernel in covered - new_card.gpu._loaded.keys())


@pytest.mark.parametrize(
    "options",
    [
        {"qk_norm": True, "post_norms": True, "logit_cap": 5, "scaled_embedding": True},
        {
            "norm": "layer",
            "gated": False,
            "qkv_bias": True,
            "output_bias": True,
            "ffn_bias": True,
            "learned_positions": 8,
        },
    ],
)
def test_a_model_with_options_has_their_kernels_checked_too(options, new_card, train, monkeypatch):
    asked = []
    monkeypatch.setattr(Checker, "has_passed", lambda _, case: asked.append(case) or True)
    train(shape=options, freeze="embedding", dropout=0.1)
    covered = {launch.kernel for case in asked for launch in case.launches(new_card.card)}
    assert new_card.gpu._loaded.keys() <= covered


@pytest.mark.parametrize("rank", [4, 20, 65])
def test_adapters_with_dropout_have_their_kernels_checked_too(rank, new_card, train, monkeypatch):
    """Only `down` has an input whose width the tensor cores do not take."""
    asked, base = [], train(shape={"width": 16, "ffn_width": 20}, device="cpu").folder
    monkeypatch.setattr(Checker, "has_passed", lambda _, case: asked.append(case) or True)
    train(model=base, lora=rank, lora_dropout=0.1)
    covered = {launch.kernel for case in asked for launch in case.launches(new_card.card)}
    assert new_card.gpu._loaded.keys() <= covered
    assert any(kernel.file == "dropped_matmul" for kernel in new_card.gpu._loaded) == (rank <= 64)

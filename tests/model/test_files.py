import contextlib
import dataclasses
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import gpudrop as gd
from gpudrop.model import files
from tests.support import GROUPED, bits, weights


@pytest.fixture
def saved(tmp_path):
    gd.Decoder(GROUPED, device="cpu").save(tmp_path)
    return tmp_path / "model.safetensors"


def test_a_saved_model_loads_with_the_same_bits(device, dtype, tmp_path):
    model = gd.Decoder(
        dataclasses.replace(GROUPED, tied=False, rope_base=500), seed=1, device=device, dtype=dtype
    )
    model.save(tmp_path / "a" / "b")
    loaded = gd.load(tmp_path / "a" / "b", device=device, dtype=dtype)
    assert loaded.config == model.config
    assert bits(weights(loaded)) == bits(weights(model))
    assert bits(loaded.logits([[1, 2]])) == bits(model.logits([[1, 2]]))


def test_matrices_that_are_stored_transposed_are_saved_upright(saved):
    key = gd.Decoder(GROUPED, device="cpu").parameters()["blocks.0.key"]
    assert bits(load_file(saved)["blocks.0.key"]) == bits(key.numpy())


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.unlink(), "holds no saved model"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "cannot read"),
        (lambda path: save_file({"x": np.ones(1)}, path), "not saved by gpudrop"),
        (
            lambda path: path.write_bytes(path.read_bytes().replace(b'version\\":3', b'version\\":9')),
            "newer gpudrop",
        ),
        (
            lambda path: path.write_bytes(path.read_bytes().replace(b'layers\\":2', b'layers\\":3')),
            "do not match",
        ),
        (
            lambda path: path.write_bytes(path.read_bytes().replace(b'layers\\":2', b'layers\\":0')),
            "layers must be",
        ),
    ],
)
def test_a_damaged_file_is_refused_by_name(damage, cause, saved):
    damage(saved)
    with pytest.raises(gd.InputError, match=cause):
        gd.load(saved.parent, device="cpu")


def test_a_failed_save_leaves_the_model_that_was_there(saved, monkeypatch):
    def fill_the_disk(path, *tensors):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(files, "write_tensors", fill_the_disk)
    with pytest.raises(gd.InputError, match="No space left"):
        gd.Decoder(GROUPED, seed=1, device="cpu").save(saved.parent)
    assert [(path, path.read_bytes()) for path in saved.parent.iterdir()] == [(saved, before)]


def test_two_saves_at_once_both_succeed_and_leave_one_of_the_models(tmp_path, monkeypatch):
    def write_and_linger(*arguments, write=files.write_tensors):
        write(*arguments)
        with contextlib.suppress(threading.BrokenBarrierError):
            both_have_written.wait(timeout=0.5)

    both_have_written = threading.Barrier(2)
    monkeypatch.setattr(files, "write_tensors", write_and_linger)
    models = [gd.Decoder(GROUPED, seed=seed, device="cpu") for seed in (0, 1)]
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda model: model.save(tmp_path), models))
    assert bits(weights(gd.load(tmp_path, device="cpu"))) in [bits(weights(model)) for model in models]
    assert os.listdir(tmp_path) == ["model.safetensors"]


def test_a_save_clears_away_what_a_killed_one_left_and_nothing_else(tmp_path):
    for name in ("model.safetensors.partial", "model.safetensors.0123abcd.partial", "film.partial"):
        (tmp_path / name).touch()
    gd.Decoder(GROUPED, device="cpu").save(tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["film.partial", "model.safetensors"]


def test_a_saved_model_has_the_mode_of_any_new_file(tmp_path):
    before = os.umask(0o027)
    try:
        gd.Decoder(GROUPED, device="cpu").save(tmp_path)
        (tmp_path / "other").touch()
    finally:
        os.umask(before)
    assert (tmp_path / "model.safetensors").stat().st_mode == (tmp_path / "other").stat().st_mode


def test_a_saved_model_can_be_saved_over_and_loads_beside_a_config_of_its_owners(saved):
    model = gd.Decoder(GROUPED, seed=1, device="cpu")
    (saved.parent / "config.json").write_text('{"note": "mine"}')
    model.save(saved.parent)
    assert bits(weights(gd.load(saved.parent, device="cpu"))) == bits(weights(model))

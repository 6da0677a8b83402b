"""A frozen base in int8, against a float64 statement of the scheme that shares no code with it."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpudrop as gd
from gpudrop.backend import ops
from gpudrop.backend.cpu import quantized as on_cpu
from gpudrop.backend.cuda import quantized as on_cuda
from gpudrop.backend.dtypes import FLOAT32
from gpudrop.backend.select import select
from gpudrop.model.int8 import Int8Weight
from gpudrop.model.lora import LoRA
from gpudrop.model.outline import Outline
from gpudrop.model.quantized import Quantization
from gpudrop.model.weight import place
from gpudrop.selfcheck.samples import Samples
from tests.formats.families import BATCH, write_family
from tests.support import bits, gradients


def rotation(width):
    """`[width, padded]`, with Sylvester's closed form for a block."""
    padded, index = -(-width // 64) * 64, np.arange(64)
    block = (-1.0) ** np.bitwise_count(index[:, None] & index) / 8
    return np.kron(np.eye(padded // 64), block)[:width]


def rounded(x):
    step = np.abs(x).max(axis=1, keepdims=True) / 127
    return np.rint(x / step) * step


def layer(widths, inputs, device, *, dtype="float64", lora=None, spared=()):
    """With random weights, which it returns too."""
    made = gd.Linear(inputs, {f"w{index}": width for index, width in enumerate(widths)})
    for index in spared:
        made.weights[index].spared = True
    if lora:
        lora.adapter().attach(Outline(made))
    Quantization.of("int8").apply(Outline(made))
    weights, random = Outline(made).weights, np.random.default_rng(0)
    place(weights, select(device), np.dtype(dtype), [name for name in weights if "lora" not in name])
    values = {name: random.standard_normal(weight.shape) for name, weight in weights.items()}
    for name, weight in weights.items():
        weight.assign(values[name])
    return made, values


@pytest.mark.parametrize("lora", [None, LoRA(3, alpha=6, targets="w0,w2")])
@pytest.mark.parametrize("products", [[(128, 64, 46)], [(64, 7), (70,)]])
def test_the_output_and_gradients_are_the_scheme_s(device, products, lora):
    """Weights share a product, and so the rounding of `dy`, up to one whose outputs end within a block."""
    widths = [width for product in products for width in product]
    made, values = layer(widths, 70, device, lora=lora)
    random = np.random.default_rng(1)
    x, dy = random.standard_normal((5, 70)), random.standard_normal((5, sum(widths)))
    given_x = gd.tensor(x, requires_grad=True, dtype="float64", device=device)
    with gd.Tape() as tape:
        y = made(given_x)
    tape.backward(y, dy)

    into, edges = rotation(70), np.cumsum([0, *widths])
    matrix = np.concatenate([values[f"w{index}"] for index in range(3)], axis=1)
    expected, dx, first = np.zeros(dy.shape), np.zeros(x.shape), 0
    for product in products:
        own, out = slice(first, first := first + sum(product)), rotation(sum(product))
        turned = out.T @ matrix[:, own].T @ into
        factors = np.abs(turned).max(axis=1) / 127
        codes = np.rint(turned / factors[:, None])
        expected[:, own] = (rounded(x @ into) @ codes.T * factors) @ out.T
        dx += rounded(dy[:, own] @ out * factors) @ codes @ into.T
    for index in (0, 2) if lora else ():
        own, (a, b) = slice(*edges[index : index + 2]), (values[f"w{index}.lora_{end}"] for end in "ab")
        expected[:, own] += 2 * x @ a @ b
        dx += 2 * dy[:, own] @ b.T @ a.T
        found = (Outline(made).weights[f"w{index}.lora_{end}"].grad for end in "ab")
        np.testing.assert_allclose(next(found), 2 * x.T @ dy[:, own] @ b.T, atol=1e-10)
        np.testing.assert_allclose(next(found), 2 * (x @ a).T @ dy[:, own], atol=1e-10)
    # The stored factors are float32. One code that differed would show as 1e-3 or more.
    np.testing.assert_allclose(y.numpy(), expected, atol=2e-5)
    np.testing.assert_allclose(given_x.grad.numpy(), dx, atol=2e-5)


def test_a_spared_weight_keeps_its_floats_beside_quantized_ones_and_their_adapters(device):
    made, values = layer((64, 16, 64), 64, device, lora=LoRA(2, targets="w0"), spared=[1])
    x = np.random.default_rng(1).standard_normal((3, 64))
    y = made(gd.tensor(x, dtype="float64", device=device)).numpy()
    np.testing.assert_allclose(y[:, 64:80], x @ values["w1"], atol=1e-12)
    assert 1e-3 < np.abs(y[:, 80:] - x @ values["w2"]).max() < 0.4


@settings(max_examples=15)
@given(st.integers(1, 200), st.integers(1, 200))
def test_a_weight_of_any_shape_reads_back_within_1_percent_on_the_host_and_on_its_device(inputs, outputs):
    made, values = layer((64, outputs), inputs, "cpu", dtype="float32")
    for name, weight in zip(("w0", "w1"), made.weights, strict=True):
        assert np.linalg.norm(weight.numpy() - values[name]) <= 0.01 * np.linalg.norm(values[name])
        np.testing.assert_allclose(weight.data.read(), weight.numpy(), atol=1e-5)


def test_an_outlier_in_a_row_does_not_drown_the_rest():
    made, values = layer((256,), 256, "cpu")
    x = np.random.default_rng(1).standard_normal((8, 256))
    x[:, 5] = 100
    error = made(gd.tensor(x, dtype="float64", device="cpu")).numpy() - x @ made.weights[0].numpy()
    assert error.std() < ((rounded(x) - x) @ values["w0"]).std() / 5


@pytest.mark.parametrize("width", [1, 65, 2100])
def test_codes_and_steps_have_the_same_bits_on_both_backends(width, dtype):
    backend, random = select("cuda"), np.random.default_rng(width)
    x = (random.standard_normal((4, width)) * [[1], [0], [1e-6], [3000]]).astype(backend.dtype(dtype))
    for factors in (None, random.random(-(-width // 64) * 64, FLOAT32)):
        there = None if factors is None else backend.upload(factors)
        codes, steps = on_cuda.rounded(backend.gpu, backend.upload(x), there)
        expected_codes, expected_steps = on_cpu.rounded(x, factors)
        np.testing.assert_array_equal(codes.read(), expected_codes.T)
        assert steps.read().tobytes() == expected_steps.tobytes()
        assert np.abs(codes.read()).max(axis=1).tolist() == [127, 0, 127, 127]


def test_the_largest_sums_are_exact(device):
    """A first column of ones rotates to all ones. The sum is far beyond what float32 adds exactly."""
    backend, width = select(device), 2**13
    x, codes = np.zeros((1, width), FLOAT32), np.zeros((64, width), np.int8)
    x[:, ::64], codes[0] = 127, np.random.default_rng(0).integers(120, 128, width)
    out = backend.empty((1, 1), FLOAT32)
    ops.int8_matmul(*map(backend.upload, (x, codes, np.ones(64, FLOAT32))), out)
    assert out.read().item() == np.float32(127 * int(codes.sum())) / 64


@pytest.mark.parametrize("bad", [np.nan, -np.inf, 3e38])
def test_a_nan_or_an_overflow_spoils_its_own_row_alone_both_ways(device, bad):
    made, _ = layer((70,), 70, device, dtype="float32")
    values = np.ones((3, 70), FLOAT32)
    values[1, 66:68], values[2] = bad, 0
    x = gd.tensor(np.ones((3, 70)), requires_grad=True, dtype="float32", device=device)
    with gd.Tape() as tape:
        y = made(x)
    tape.backward(y, values)
    for found in (made(gd.tensor(values, device=device)).numpy(), x.grad.numpy()):
        assert np.isfinite(found[0]).all()
        assert np.isnan(found[1]).all()
        assert not found[2].any()


def test_rows_that_go_in_several_launches_keep_their_bits(monkeypatch):
    cases = list(Samples(FLOAT32).int8(21, 70, 130))[:-1]
    whole = [case.run(select("cuda")) for case in cases]
    monkeypatch.setattr(on_cuda, "MOST_SUMS", 8 * 192)
    for case, expected in zip(cases, whole, strict=True):
        assert sum("int8_finish" in one.kernel.name for one in case.launches(select("cuda").card)) == 3
        assert case.mismatch(case.run(select("cuda")), expected, exact=True) is None


def test_what_int8_cannot_hold_is_refused():
    with pytest.raises(gd.InputError, match="too long for int8"):
        Int8Weight(gd.Weight((2**17 + 1, 2), role="linear"), None)
    with pytest.raises(gd.InputError, match="not finite"):
        layer((2,), 2, "cpu")[0].weights[0].assign([[1, np.nan], [0, 0]])


def test_a_model_in_int8_is_nearer_than_in_nf4_and_decodes_as_it_scores(tmp_path, device):
    base = write_family(tmp_path, "qwen3")
    models = [gd.load(base, device=device, dtype="float32", quantize=kind) for kind in (None, "nf4", "int8")]
    exact, nf4, int8 = (model.logits(BATCH.inputs).numpy() for model in models)
    assert 0 < (int8 - exact).std() < (nf4 - exact).std() / 4
    cache, ids = models[2].cache(), np.asarray(BATCH.inputs)[:1]
    for position in range(3):
        decoded = models[2].decode(ids[:, position : position + 1], cache).numpy()
    np.testing.assert_allclose(decoded.ravel(), int8[0, 2], atol=(int8 - exact).std())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "device"),
    [("qwen3", "cuda"), *[(family, "cpu") for family in ("qwen3_5_text", "lfm3", "gemma4_text")]],
    indirect=["device"],
)
def test_tiles_with_dropped_adapters_have_the_gradients_of_whole_rows(tmp_path, family, device, monkeypatch):
    """Each token is rounded by itself, so a tile has the codes of its row."""

    def found(recompute):
        lora = LoRA(2, dropout=0.2)
        model = gd.load(base, device=device, dtype="float64", lora=lora, quantize="int8")
        for name, parameter in model.parameters().items():
            if name.endswith("lora_b"):
                parameter.assign(np.random.default_rng(0).normal(0, 0.1, parameter.shape))
        with gd.Tape(recompute=recompute) as tape:
            loss = model.forward(BATCH, mode="train", dropout=gd.Dropout(0.1, seed=1)).loss
        tape.backward(loss)
        return gradients(model)

    base = write_family(tmp_path, family)
    whole = found("block")
    monkeypatch.setattr("gpudrop.autograd.tiles.LONGEST", 11)
    kept = found("none")
    np.testing.assert_allclose(kept, whole, atol=1e-11)
    assert bits(found("block")) == bits(kept) != bits(whole)


@pytest.mark.parametrize("kind", ["int8", "nf4"])
def test_a_quantized_model_is_saved_as_it_is_rounded_and_never_over_its_original(tmp_path, caplog, kind):
    full, rounded = tmp_path / "full", tmp_path / "rounded"
    gd.load(write_family(tmp_path, "qwen3"), device="cpu").save(full)
    before, model = (full / "model.safetensors").read_bytes(), gd.load(full, device="cpu", quantize=kind)
    with pytest.raises(gd.InputError, match="which their rounded ones would replace"):
        model.save(rounded / ".." / "full")
    assert (full / "model.safetensors").read_bytes() == before
    model.save(rounded)
    assert f"keep their rounding; keep {full}" in caplog.text
    for name, weight in gd.load(rounded, device="cpu").parameters().items():
        np.testing.assert_array_equal(weight.numpy(), model.network.weights[name].numpy())

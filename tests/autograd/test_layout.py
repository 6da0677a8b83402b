"""Slices, transposes and concatenation, against NumPy's."""

from collections.abc import Iterable

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices

import gpudrop as gd
from gpudrop.backend import dtypes
from gpudrop.backend.watch import watching
from tests.autograd.tools import differentiate, parameter, x
from tests.support import bits

SHAPES = array_shapes(min_dims=0, max_dims=6, min_side=0, max_side=3) | array_shapes(min_side=2, max_side=11)


def noise(shape, dtype):
    return np.random.default_rng(len(shape)).normal(size=shape).astype(dtypes.parse(dtype))


@given(shape=SHAPES, data=st.data())
def test_an_index_takes_what_numpy_s_does_and_its_gradient_goes_back_there(shape, data, device, dtype):
    index, values = data.draw(basic_indices(shape, allow_newaxis=True)), noise(shape, dtype)
    found, gradient = differentiate(
        lambda x: x[index], parameter(values, device, dtype), upstream=values[index]
    )
    expected = np.zeros_like(gradient)
    expected[index] = values[index]
    assert (bits(found), bits(gradient)) == (bits(values[index]), bits(expected))


@given(shape=SHAPES, data=st.data())
def test_a_transpose_is_numpy_s_and_its_gradient_turns_back(shape, data, device, dtype):
    axes, values = data.draw(st.none() | st.permutations(range(-len(shape), 0))), noise(shape, dtype)
    turned = values.transpose(axes)
    found, gradient = differentiate(
        lambda x: gd.transpose(x, axes), parameter(values, device, dtype), upstream=turned
    )
    assert (bits(found), bits(gradient)) == (bits(turned), bits(values.astype(gradient.dtype)))


def test_the_method_takes_its_axes_as_numpy_s_does():
    values = noise((2, 3, 4), "float32")
    for turn in (lambda x: x.T, lambda x: x.transpose(1, 2, 0), lambda x: x.transpose((1, -1, 0))):
        assert bits(turn(gd.tensor(values, device="cpu"))) == bits(turn(values))


@given(shape=SHAPES.filter(len), data=st.data())
def test_concatenation_joins_what_numpy_split_and_its_gradient_splits_again(shape, data, device, dtype):
    axis, values = data.draw(st.integers(-len(shape), len(shape) - 1)), noise(shape, dtype)
    parts = np.split(values, sorted(data.draw(st.lists(st.integers(0, shape[axis]), max_size=3))), axis)
    found, *gradients = differentiate(
        lambda *parts: gd.concatenate(parts, axis),
        *(parameter(part, device, dtype) for part in parts),
        upstream=values,
    )
    assert bits(found) == bits(values)
    assert [bits(g.astype(values.dtype)) for g in gradients] == [bits(part) for part in parts]


def test_concatenation_mixes_dtypes_as_arithmetic_does(device):
    half, single = x(1, dtype="float16", device=device), gd.tensor([0.1], device=device)
    assert bits(gd.concatenate([half, single])) == bits(np.array([1, 0.1], np.float32))
    assert bits(gd.concatenate([half, np.array([0.5])])) == bits(np.array([1, 0.5], np.float16))


def test_an_observer_of_a_concatenation_sees_nothing_unwritten(device):
    seen, part = [], x(2, 1, device=device)
    with watching(lambda op, arguments, place: seen.append(arguments["out"].read().tolist())):
        gd.concatenate([part, part], 1)
    assert seen == [[[1, 0], [1, 0]], [[1, 1], [1, 1]]]


def test_a_decoder_s_matrix_is_sliced_as_users_see_it_and_the_slice_outlasts_a_change(device):
    matrix = gd.Decoder(gd.DecoderConfig.preset("bridge"), device=device, dtype="float32").parameters()[
        "blocks.0.up"
    ]
    before, part, turned = matrix.numpy(), matrix[1:3], matrix.T
    matrix.assign(np.zeros(matrix.shape))
    assert (bits(part), bits(turned)) == (bits(before[1:3]), bits(before.T))


def test_a_tensor_is_no_sequence_to_python_or_numpy(dtype):
    number, row = x(dtype=dtype), x(2, dtype=dtype)
    assert not isinstance(row, Iterable)
    with pytest.raises(TypeError, match="not iterable"):
        list(row)
    assert bits([row, row]) == bits(np.ones((2, 2), dtypes.parse(dtype)))
    assert np.array([number, number], float).tolist() == [1, 1]
    assert type(np.stack([row, row])) is np.ndarray


@pytest.mark.parametrize(
    "turn",
    [np.transpose, lambda cube: np.transpose(cube, [1, -1, 0]), lambda cube: np.moveaxis(cube, 0, -1)],
)
def test_numpy_turns_a_tensor_as_it_would_an_array(turn):
    values = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    np.testing.assert_array_equal(turn(gd.tensor(values, device="cpu")).numpy(), turn(values), strict=True)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: x(2, 3)[2], r"shape \(2, 3\): index 2 is out of bounds"),
        (lambda: x(2)[0, 0], "too many indices"),
        (lambda: x(2)[::0], "step cannot be zero"),
        (lambda: x(2)[:1.5], "must be integers"),
        (lambda: x(2)[..., ...], "single ellipsis"),
        (lambda: x(2)[[0, 1]], "not by a list"),
        (lambda: x(2)[np.array([True, False])], "not by a ndarray"),
        (lambda: x(2)[True], "not by a bool"),
        (lambda: x(2, 3, 4).transpose(1, 2), "must name each axis"),
        (lambda: x(2, 3).transpose(0, 0), "does not name axes"),
        (lambda: gd.transpose(np.ones(2)), "needs a tensor"),
        (lambda: gd.concatenate([]), "one tensor or more"),
        (lambda: gd.concatenate(x(2, 3)), "needs a list"),
        (lambda: gd.concatenate([x(), x()]), "does not name axes"),
        (lambda: gd.concatenate([x(2), x(2)], None), "does not name axes"),
        (lambda: gd.concatenate([x(2, 3), x(2, 4)]), r"\(2, 3\) and \(2, 4\) may differ only along axis 0"),
        (lambda: gd.concatenate([x(2, 3), x(2)], 1), "may differ only along axis 1"),
        (lambda: gd.concatenate([x(2), x(2, device="cuda")]), "different devices"),
    ],
)
def test_bad_input_is_refused_by_name(call, cause):
    with pytest.raises(gd.InputError, match=cause):
        call()

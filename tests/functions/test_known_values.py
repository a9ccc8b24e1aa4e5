"""Inputs on which other libraries go wrong, with the right results written out."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import normjax
from normjax.interop import tvm_batch_norm

OPTIMIZED = True  # see tests/compiling.py

NAN, INF = np.nan, np.inf


def assert_to_four_places(actual, expected):
    np.testing.assert_allclose(np.ravel(actual), expected, atol=1e-4, rtol=0)


def column(*values):
    return np.array(values, np.float32)[:, None]


def test_three_numbers_near_ten_thousand(implementation):
    x = column(10000, 10001, 10002)
    y, _ = normjax.batch_norm(x, training=True, implementation=implementation)
    assert_to_four_places(y, [-1.2247, 0, 1.2247])
    y = normjax.layer_norm(x.T, implementation=implementation)
    assert_to_four_places(y, [-1.2247, 0, 1.2247])


@pytest.mark.interpreted
def test_float16_whose_squares_overflow_or_whose_epsilon_underflows(implementation):
    x = np.float16([[-300, 0, 300], [5, 5, 5]])
    y = normjax.mean_std_norm(x, implementation=implementation)
    np.testing.assert_array_equal(y, np.float16([[-1.225, 0, 1.225], [0, 0, 0]]), strict=True)


def test_nan_under_the_mask_stays_out_of_the_gradient(implementation):
    def first_output(x):
        mask = np.array([[True], [True], [True], [False]])
        y, _ = normjax.batch_norm(x, training=True, mask=mask, implementation=implementation)
        return y[0, 0]

    gradient = jax.jit(jax.grad(first_output))(column(1, 2, 4, NAN))
    assert_to_four_places(gradient, [0.2291, -0.3436, 0.1145, 0])


@pytest.mark.parametrize(
    ("bad", "valid"),
    [([1, INF], [1, 1]), ([NAN, 1], [1, 1]), ([3e38, -3e38], [1, 1]), ([1, 2], [0, 0])],
    ids=["infinite", "nan", "overflowing", "masked"],
)
def test_unusable_channel_keeps_its_moving_statistics(bad, valid, implementation):
    x, mask = np.float32([bad, [1, 5]]).T, np.array([valid, [1, 1]]).T
    old = normjax.MovingStats(np.float32([0.3, 1]), np.float32([0.7, 2]))
    _, new = normjax.batch_norm(
        x, moving=old, training=True, momentum=0.5, mask=mask, implementation=implementation
    )
    np.testing.assert_array_equal(new, np.float32([[0.3, 2], [0.7, 3]]))


@pytest.mark.parametrize("unbiased", [False, True])
def test_one_value_per_channel_warns_at_the_callers_line(unbiased, implementation):
    with pytest.warns(UserWarning, match="one value per channel") as caught:
        y, moving = normjax.batch_norm(
            [[3.0]], training=True, unbiased_moving_var=unbiased, implementation=implementation
        )
    assert caught[0].filename == __file__
    assert_to_four_places([y[0], *moving], [0, 0.03, 0.99])


def test_no_warning_with_a_field_or_in_inference():
    with warnings.catch_warnings(action="error"):
        _, moving = normjax.batch_norm(np.ones((1, 2, 1)), training=True)
        normjax.batch_norm([[3.0]], moving=moving, training=False)


@pytest.mark.parametrize(
    ("even", "expected"), [("before", [0.6667, 0.5714, 0.4]), ("after", [0.2857, 0.2667, 0.5455])]
)
def test_even_window(even, expected, implementation):
    y = normjax.local_response_norm(
        [1, 2, 3], size=2, alpha=1, beta=1, kappa=1, even=even, implementation=implementation
    )
    assert_to_four_places(y, expected)


def test_zeros_stay_zeros_with_finite_gradients(implementation):
    def norms(x):
        response = normjax.local_response_norm(x, size=3, kappa=0, implementation=implementation)
        return response, normjax.l2_norm(x, implementation=implementation)

    x = np.zeros((2, 5), np.float32)
    ys, pull_back = jax.vjp(jax.jit(norms), x)
    np.testing.assert_array_equal(ys, 0)
    np.testing.assert_allclose(pull_back((x + 1, x + 1))[0], 1e6, rtol=1e-5)


def test_strided_groups_interleave(implementation):
    x = [[1.0, 10.0, 3.0, 30.0]]
    y = normjax.group_norm(x, num_groups=2, strided=True, implementation=implementation)
    assert_to_four_places(y, [-1, -1, 1, 1])


@pytest.mark.parametrize("axis", [None, -2])
def test_tvm_momentum_weights_the_batch(axis):
    x = np.float32([[[1, 5]], [[1, 5]]])
    y, mean, var = tvm_batch_norm(x, [2.0], [1.0], [10.0], [1.0], axis, training=True)
    assert_to_four_places(y, [-1, 3, -1, 3])
    assert_to_four_places([mean, var], [9.3, 1.3])
    _, mean, var = tvm_batch_norm(x, [2.0], [1.0], [10.0], [1.0], axis, 0, True, True, True, 1)
    assert_to_four_places([mean, var], [3, 4])


@pytest.mark.parametrize(
    ("flags", "expected"), [({}, 7), ({"center": False}, 6), ({"scale": False}, 3)], ids=str
)
def test_tvm_infers_by_default(flags, expected):
    y, mean, var = tvm_batch_norm([[5.0]], [3.0], [1.0], [1.0], [4.0], **flags)
    assert_to_four_places(jnp.stack([y[0], mean, var]), [expected, 1, 4])

"""PyTorch backward passes run as they do in training, and on tensors that are not contiguous."""

import numpy as np
import pytest

from normjax.verify import check_gradients
from tests.verify.functions import assert_blames

torch = pytest.importorskip("torch")
X = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))


def sine(backward, forward=torch.sin):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(context, g):
            return backward(g, *context.saved_tensors)

    return lambda x: Sine.apply(x)


def check(backward, forward=torch.sin, **options):
    return check_gradients(sine(backward, forward), X, reference=torch.sin, **options)


def flat(tensor):
    """What a kernel reads that is given only the tensor's address."""
    return tensor.as_strided(tensor.shape, (tensor.shape[1], 1))


def right(g, x):
    return g * x.cos()


def wrong_in_training(g, x):
    return right(g, x) if torch.is_grad_enabled() or g.requires_grad else -right(g, x)


def test_the_first_order_is_the_one_that_training_runs():
    assert_blames(check_gradients(sine(wrong_in_training), X), "x")
    assert_blames(check_gradients(lambda x: x.sin(), X, backward=wrong_in_training), "x")


def test_the_second_order_is_the_one_with_a_graph():
    report = check(lambda g, x: right(g, x) * (2 if torch.is_grad_enabled() else 1), order=2)
    assert [(each.order, each.verdict) for each in report.findings] == [(1, "pass"), (2, "fail")]


@pytest.mark.parametrize(
    "backward",
    [
        lambda g, x: torch.mul(g, x.cos(), out=torch.empty_like(x)),
        lambda g, x: torch.from_numpy(g.numpy() * np.cos(x.detach().numpy())),
        lambda g, x: g.mul_(x.cos()),
        lambda g, x: flat(g.contiguous()) * flat(x.contiguous()).cos(),
    ],
    ids=["out", "numpy", "overwrites", "makes contiguous"],
)
def test_a_backward_pass_needs_no_graph(backward):
    assert_blames(check(backward))
    assert_blames(check_gradients(lambda x: x.sin(), X, backward=backward, reference=torch.sin))


def test_an_explicit_backward_pass_may_call_autograd():
    backward = lambda g, x: torch.autograd.grad(x.sin(), x, g)  # noqa: E731
    assert_blames(check_gradients(lambda x: x.sin(), X, backward=backward, reference=torch.sin))


@pytest.mark.parametrize(
    ("backward", "words"),
    [
        (lambda g, x: right(flat(g), x), "wrong when the cotangent is transposed"),
        (lambda g, x: right(g.view(-1).view(x.shape), x), "when the cotangent is transposed"),
        (lambda g, x: right(g if all(g.stride()) else flat(g), x), "a stride of 0"),
        (lambda g, x: right(flat(g) if g.stride(1) == 1 else g, x), "a slice of wider rows"),
        (lambda g, x: right(flat(g) if g.stride(1) == 2 else g, x), "t[..., ::2]"),
        (lambda g, x: right(g, x) if g.is_contiguous() else 1.001 * right(g, x), "is transposed"),
        (lambda g, x: right(g, x) if g.is_contiguous() else g * np.nan, "is transposed"),
        (lambda g, x: right(g, flat(x)), "wrong when x is transposed"),
    ],
    ids=["all", "raises", "stride 0", "rows", "steps", "fallback", "nan", "input"],
)
def test_a_layout_that_is_misread_is_named(backward, words):
    report = check(backward)
    assert_blames(report, "x")
    assert words in report.findings[0].hint


def test_a_forward_pass_that_misreads_its_input():
    report = check(right, forward=lambda x: flat(x).sin())
    assert_blames(report, "output")
    assert "values differ when x is transposed" in str(report)


def test_a_function_may_refuse_strided_inputs():
    def forward(x):
        assert x.is_contiguous()
        return x.sin()

    report = check(right, forward)
    assert report.ok and "Not checked, since fn raises an error: when x is trans" in str(report)


def test_dropout_s_mask_follows_the_layout_and_is_no_alarm():
    report = check_gradients(lambda x: torch.dropout(x, 0.5, True), X)
    assert report.ok and "Strided inputs were not tried" in str(report)

"""PyTorch functions and modules, with their own autograd under test."""

import copy

import jax.numpy as jnp
import pytest

from normjax.verify import check_arrays, check_gradients
from tests.verify.functions import assert_blames

torch = pytest.importorskip("torch")


def draw(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape))).to(dtype)


def scaled_sine(factor):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(context, x, w):
            context.save_for_backward(x, w)
            return x.sin() * w

        @staticmethod
        def backward(context, dy):
            x, w = context.saved_tensors
            return dy * x.cos() * w, factor * (dy * x.sin()).sum(0)

    return lambda x, w: Function.apply(x, w)


@pytest.mark.parametrize(
    ("dtype", "reference"),
    [
        (torch.bfloat16, None),
        (torch.float64, lambda x, w: torch.sin(x) * w),
        (torch.float32, lambda x, w: jnp.sin(x) * w),
    ],
)
@pytest.mark.parametrize(("factor", "blamed"), [(1, ()), (1.001, ("w",))])
def test_a_function(dtype, reference, factor, blamed):
    args = draw(2, 3, dtype=dtype), draw(3, dtype=dtype)
    assert_blames(check_gradients(scaled_sine(factor), *args, reference=reference), *blamed)


def test_requires_grad_chooses():
    report = check_gradients(scaled_sine(2), draw(2, 2).requires_grad_(), draw(2))
    assert report.ok and "held fixed, unless named in wrt: w." in str(report)


def test_a_module_is_checked_and_left_untouched():
    nn = torch.nn
    model = nn.Sequential(nn.BatchNorm1d(2), nn.ReLU(inplace=True), nn.Dropout(0.25))
    before, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    report = check_gradients(model, draw(6, 2))
    assert [each.argument for each in report.findings] == ["input", "self.0.weight", "self.0.bias"]
    assert report.ok and model[0].weight.grad is None
    assert all(torch.equal(x, before[name]) for name, x in model.state_dict().items())
    assert torch.equal(random, torch.get_rng_state())


def test_a_module_against_another():
    norm, x = torch.nn.LayerNorm, draw(3, 4)
    assert_blames(check_gradients(norm(4), x, reference=norm(4)))
    assert "output" in check_gradients(norm(4), x, reference=norm(4, eps=0.01)).failed
    report = check_gradients(norm(4), x, reference=lambda x: torch.layer_norm(x, [4]))
    assert report.ok and "parameters were not checked" in str(report)


def test_complex_second_order_and_an_explicit_backward():
    z, cube = torch.complex(draw(3), draw(3) / 2), lambda z: z * z * z.conj()
    assert_blames(check_gradients(cube, z, reference=lambda z: z * z * jnp.conj(z)))
    report = check_gradients(lambda x: x.sin(), draw(3), reference=jnp.sin, order=2)
    assert report.ok and report.findings[-1].order == 2
    options = {"backward": lambda dy, x: dy * x.sin(), "reference": torch.sin}
    assert_blames(check_gradients(lambda x: x.sin(), draw(3), **options), "x")


@pytest.mark.parametrize(("factor", "blamed"), [(1, ()), (1.1, ("w",))])
def test_tensors_as_a_dump(factor, blamed):
    x, w = (draw(*shape, dtype=torch.bfloat16).requires_grad_() for shape in [(4, 32), (32,)])
    y, dy = scaled_sine(factor)(x, w), x.detach().flip(0)
    dump = {"output": y, "cotangent": dy, "gradients": torch.autograd.grad(y, (x, w), dy)}
    assert_blames(check_arrays(lambda x, w: torch.sin(x) * w, x, w, **dump), *blamed)


@pytest.mark.parametrize("factor", [1, 2])
def test_inference_mode_around_the_check_changes_no_verdict(factor):
    with torch.inference_mode():
        report = check_gradients(scaled_sine(factor), draw(4, 3), draw(3))
    assert report.failed == (() if factor == 1 else ("w",))

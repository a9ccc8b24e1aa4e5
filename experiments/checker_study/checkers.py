"""Each checker, at its default tolerances, on one rule and one random input."""

import enum
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.test_util import check_grads

from experiments.checker_study.rules import Rule
from normjax.verify import Report, check_arrays, check_gradients


class Outcome(enum.Enum):
    QUIET = enum.auto()
    ALARM = enum.auto()
    MISPLACED = enum.auto()  # normjax was inconclusive, or named other arguments than the bug's


def _arguments(rule: Rule, dtype: str, seed: int) -> list[jax.Array]:
    return [jnp.asarray(x.astype(jnp.dtype(dtype))) for x in rule.draw(seed)]


def _judge(function: Any, rule: Rule, bug: str | None, dtype: str, seed: int) -> Outcome:
    return _outcome(check_gradients(function, *_arguments(rule, dtype, seed), seed=seed), rule, bug)


def _outcome(report: Report, rule: Rule, bug: str | None) -> Outcome:
    if report.ok:
        return Outcome.QUIET
    names = {f"arguments[{position}]": name for position, name in enumerate(rule.shapes)}
    blamed = tuple(names.get(name, name) for name in report.failed)
    exact = not report.inconclusive and (bug is None or blamed == rule.bugs[bug])
    return Outcome.ALARM if exact else Outcome.MISPLACED


def with_normjax(rule: Rule, bug: str | None, dtype: str, seed: int) -> Outcome:
    return _judge(rule.in_jax(bug), rule, bug, dtype, seed)


def _opaque(rule: Rule, bug: str | None) -> Callable[..., jax.Array]:
    """Both passes run in NumPy behind a callback, which hides them as an FFI kernel would."""

    def kernel(body: Callable[..., Any], results: Any, *inputs: Any) -> Any:
        def run(*values: Any) -> Any:
            outputs = body(*(np.asarray(value, np.float32) for value in values))
            return jax.tree.map(lambda y: np.asarray(y).astype(values[0].dtype), outputs)

        return jax.pure_callback(run, results, *inputs)

    @jax.custom_vjp
    def function(*arguments: Any) -> Any:
        result = jax.eval_shape(rule.in_jax(None), *arguments)
        return kernel(lambda *values: rule.forward(np, *values), result, *arguments)

    def backward(arguments: Any, dy: Any) -> Any:
        return kernel(lambda *values: rule.backward(np, bug, *values), arguments, dy, *arguments)

    function.defvjp(lambda *arguments: (function(*arguments), arguments), backward)
    return function


def with_normjax_opaque(rule: Rule, bug: str | None, dtype: str, seed: int) -> Outcome:
    return _judge(_opaque(rule, bug), rule, bug, dtype, seed)


def error_ratios(rule: Rule, bug: str, seed: int) -> list[float]:
    """For each wrong gradient, the error that finite differences show over the true one."""
    arguments = _arguments(rule, "float32", seed)
    measured = check_gradients(_opaque(rule, bug), *arguments, seed=seed)
    true = check_gradients(rule.in_jax(bug), *arguments, seed=seed)
    ratios = []
    for shown, known in zip(measured.findings, true.findings, strict=True):
        if shown.verdict == "fail" and shown.error and known.error and np.isfinite(known.error):
            ratios.append(shown.error / known.error)
    return ratios


def with_normjax_arrays(rule: Rule, bug: str | None, dtype: str, seed: int) -> Outcome:
    """Both passes run once, in NumPy's float32, and only their rounded results are seen."""
    arguments = _arguments(rule, dtype, seed)
    inputs = [np.asarray(x).astype(np.float32) for x in arguments]
    y = np.asarray(rule.forward(np, *inputs)).astype(jnp.dtype(dtype))
    dy = np.random.default_rng([seed, 1]).standard_normal(y.shape).astype(y.dtype)
    gradients = [g.astype(y.dtype) for g in rule.backward(np, bug, dy.astype(np.float32), *inputs)]
    dump = {"output": y, "cotangent": dy, "gradients": gradients}
    report = check_arrays(lambda *arguments: rule.forward(jnp, *arguments), *arguments, **dump)
    return _outcome(report, rule, bug)


def _tensors(rule: Rule, dtype: str, seed: int) -> list[Any]:
    import torch

    return [torch.tensor(x).to(getattr(torch, dtype)).requires_grad_() for x in rule.draw(seed)]


def with_normjax_torch(rule: Rule, bug: str | None, dtype: str, seed: int) -> Outcome:
    function, tensors = rule.in_torch(bug), _tensors(rule, dtype, seed)
    report = check_gradients(lambda *arguments: function(*arguments), *tensors, seed=seed)
    return _outcome(report, rule, bug)


def with_check_grads(rule: Rule, bug: str | None, dtype: str, seed: int) -> Outcome:
    with jax.enable_x64(dtype == "float64"):
        try:  # its default modes raise TypeError on a custom_vjp
            check_grads(jax.jit(rule.in_jax(bug)), _arguments(rule, dtype, seed), 1, modes=["rev"])
        except AssertionError:
            return Outcome.ALARM
    return Outcome.QUIET


def with_gradcheck(rule: Rule, bug: str | None, dtype: str, seed: int) -> Outcome:
    import torch

    inputs = _tensors(rule, dtype, seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that it is meant for float64
        passed = torch.autograd.gradcheck(rule.in_torch(bug), inputs, raise_exception=False)
    return Outcome.QUIET if passed else Outcome.ALARM

"""Hands an operation to a back end, once the program's platform and devices are known."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from normjax._backends import registry
from normjax._core import partitioning
from normjax._jax.primitives import Lowered, Target, Tree
from normjax._problem.problems import Problem


def lower(
    one_pass: Callable[..., Tree],
    target: Target,
    *args: Any,
    problem: Problem,
    implementation: str | None,
    **static: Any,
) -> Lowered:
    """What computes `one_pass(backend, problem, operands, ...)` on the target."""
    sharded = target.automatic_devices > 1
    # An exported program should run without normjax. And where shard_map leaves some mesh axes
    # automatic, XLA would gather a kernel's operands along them.
    kernels_suit = not target.exported and not (sharded and target.inside_shard_map)
    backend = registry.choose(implementation, target.platform, kernels_suit, problem, args[0])
    compute = functools.partial(one_pass, backend, **static)
    if not (backend.is_kernel and kernels_suit and sharded):
        return Lowered(functools.partial(compute, problem.but(sharded=sharded)))

    # XLA cannot divide a kernel among devices by itself.
    devices = target.automatic_devices
    name = partitioning.name_of(
        (target, backend.name, backend.settings(), one_pass.__name__),
        (problem, sorted(static.get("wanted", ()))),
        jax.tree.map(lambda each: (each.shape, each.dtype.name), args),
    )
    return Lowered(functools.partial(partitioning.on_each_shard, compute, problem, devices), name)

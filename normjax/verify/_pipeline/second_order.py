"""Makes a case of a function's first derivative, so that the same stages can check the second."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from normjax.verify._inputs.case import Case
from normjax.verify._numbers.measures import make_probes, rms
from normjax.verify._pipeline.subject import Subject
from normjax.verify._programs.runner import FlatFunction


def gradient_as_a_case(subject: Subject, *, with_reference: bool) -> Case:
    """The gradient for a fixed probe; or the tangent, for a function without a reverse mode."""
    case, has_reverse = subject.case, "reverse" in subject.modes
    probes = []
    for shape in subject.native.packing.shapes if has_reverse else [x.shape for x in case.arrays]:
        probe = make_probes(np.zeros(shape).ravel(), subject.rng)[0].reshape(shape)
        # Eighths are exact in every dtype, so a wider run computes the same function.
        probes.append(np.asarray(np.round(8 * probe) / 8, np.float32))
    weight = float(2.0 ** -np.frexp(rms(subject.outputs))[1])  # makes the outputs about 1 in size

    def derivative_of(function: FlatFunction) -> FlatFunction:
        def gradient(inputs: Sequence[Array]) -> list[Array]:
            outputs, pull_back = jax.vjp(function, list(inputs))
            # A cotangent that depends on the outputs, as a loss's does, tests the rule's linearity.
            cotangents = []
            for probe, y in zip(probes, outputs, strict=True):
                factor = 1 + weight * jnp.where(jnp.isfinite(y), y, 0)
                cotangents.append((probe * factor).astype(y.dtype))
            return pull_back(cotangents)[0]

        def tangent(inputs: Sequence[Array]) -> list[Array]:
            tangents = [probe.astype(x.dtype) for probe, x in zip(probes, inputs, strict=True)]
            return jax.jvp(function, (list(inputs),), (tangents,))[1]

        return gradient if has_reverse else tangent

    reference = derivative_of(case.reference) if with_reference and case.reference else None
    return Case(case.names, case.arrays, derivative_of(case.function), reference)

"""How the GPU kernels take part in the tests that every implementation shares."""

import contextlib
import os
from unittest import mock

import pytest

from normjax._backends import gpu, registry


def interpreting(values, *chosen):
    """Values for `parametrize`, of which the chosen ones are marked `interpreted`."""
    assert all(each in values for each in chosen)
    return [
        pytest.param(
            *(each if isinstance(each, tuple) else [each]),
            marks=[pytest.mark.interpreted] if each in chosen else [],
        )
        for each in values
    ]


def is_left_out(item):
    """The interpreter takes seconds a test, so without a GPU only marked tests use the kernels."""
    callspec = getattr(item, "callspec", None)
    if callspec is None or callspec.params.get("implementation") != "gpu":
        return False
    if gpu.unavailable() is None:
        return False
    everything = os.environ.get("NORMJAX_INTERPRET") == "all"
    return not everything and item.get_closest_marker("interpreted") is None


@contextlib.contextmanager
def gpu_implementation():
    """Runs the kernels on the GPU or interpreted, and skips a test whose call they decline."""
    if reason := gpu.unusable():
        pytest.skip(reason)
    from tests.gpu.helpers import kernels

    require = registry.require

    def skip_if_declined(name, problem, operands):
        if name == "gpu" and (reason := gpu.BACKEND.decline(problem, operands)):
            pytest.skip(f"the GPU back end declines: {reason}")
        require(name, problem, operands)

    with mock.patch.object(registry, "require", skip_if_declined), kernels():
        yield

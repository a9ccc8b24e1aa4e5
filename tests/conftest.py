import contextlib
import dataclasses
import re
from unittest import mock

import jax
import pytest

import normjax
from normjax._backends import registry, xla
from tests import compiling
from tests.gpu import shared

# Sharding tests need several devices, and the count is fixed at JAX's first use.
jax.config.update("jax_num_cpu_devices", 4)


compiling.use_cache()


@pytest.fixture(autouse=True, scope="module")
def _compile_quickly(request):
    with compiling.quickly(unless=getattr(request.module, "OPTIMIZED", False)):
        yield


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "interpreted: without a GPU, runs the GPU kernels too, in Pallas' interpreter"
    )


def pytest_collection_modifyitems(config, items):
    # Parallel workers must agree on the ids, which a run in one process would not notice.
    if unstable := [item.nodeid for item in items if re.search("at ?0x[0-9a-f]+", item.nodeid)]:
        raise pytest.UsageError(f"A test's id must not hold a memory address: {unstable[0]}")
    left_out = set(filter(shared.is_left_out, items))
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


FORMULAS = ("plain", "cuda", "tpu")
_formula = jax.make_user_context(None)  # keeps the formulas apart in JAX's caches


@contextlib.contextmanager
def formula(name):
    """Has `implementation="xla"` run another platform's formula here, or plain mode."""
    moved = [
        dataclasses.replace(each, platform=None, priority=5)
        for each in xla.BACKENDS
        if each.platform == name
    ]
    mode = normjax.plain() if name == "plain" else _formula(name)
    with mock.patch.object(registry, "BACKENDS", [*registry.BACKENDS, *moved]), mode:
        yield


@pytest.fixture(params=["xla", "cpu", "gpu"])
def implementation(request):
    """Each implementation. One that this machine lacks is skipped, or for the GPU interpreted."""
    if request.param == "gpu":
        with shared.gpu_implementation():
            yield "gpu"
        return
    if request.param in FORMULAS:
        with formula(request.param):
            yield "xla"
        return
    if reason := registry.availability()[request.param]:
        pytest.skip(reason)
    if request.param == "cpu" and jax.default_backend() != "cpu":
        pytest.skip("arrays are on an accelerator")
    yield request.param


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield

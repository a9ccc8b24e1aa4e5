"""normjax survives a JAX whose private interfaces have moved."""

import os
import subprocess
import sys

SCRIPT = """
import importlib, pkgutil, sys, warnings
import jax, numpy as np
import normjax
from normjax._jax.interfaces import NEEDED

X = np.float32([[1, 2, 4]])
assert "normjax_" not in str(jax.make_jaxpr(normjax.layer_norm)(X)), "NORMJAX_PLAIN was ignored"
del os.environ["NORMJAX_PLAIN"]

def imported_anew():
    for module in [each for each in sys.modules if each.startswith("normjax")]:
        del sys.modules[module]
    return importlib.import_module("normjax")

def expect_one_warning(word, compute):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        compute(imported_anew())
    (message,) = [str(each.message) for each in caught if "normjax" in str(each.message)]
    assert "plain JAX" in message and word in message, message

def run(fresh):
    norm = lambda x: fresh.layer_norm(x, implementation="xla")[0, 0]
    assert "normjax_" not in str(jax.make_jaxpr(jax.grad(norm))(X))
    value, gradient = jax.jit(jax.value_and_grad(norm))(X)
    right = [-1.069045, 0.229081, -0.343621, 0.114540]
    np.testing.assert_allclose([value, *gradient[0]], right, atol=1e-5)

for module, names in NEEDED.items():
    for name in names:
        path, _, last = name.rpartition(".")
        owner = pkgutil.resolve_name(f"{module}:{path}" if path else module)
        value = getattr(owner, last)
        delattr(owner, last)
        # JAX itself cannot compute without some of them.
        def restore_and_run(fresh):
            if path or module.startswith(("jax._src", "jaxlib")):
                setattr(owner, last, value)
            run(fresh)
        expect_one_warning(name, restore_and_run)
        setattr(owner, last, value)

# What only checkify needs costs nothing else.
from jax._src import checkify
del checkify.nan_error_check
with warnings.catch_warnings(action="error"):
    assert "normjax_" in str(jax.make_jaxpr(imported_anew().layer_norm)(X))

jax.interpreters.batching.bdim_at_front = lambda only_one_argument: None
expect_one_warning("has changed", run)
"""


def test_without_each_interface_it_warns_once_and_runs_plain():
    environment = os.environ | {"NORMJAX_PLAIN": "1"}
    command = [sys.executable, "-c", "import os" + SCRIPT]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

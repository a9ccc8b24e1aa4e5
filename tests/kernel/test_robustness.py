"""The kernel under threads, long use, bad buffers and a broken install."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest

import normjax
from tests.kernel.helpers import needs_kernel

OPTIMIZED = True  # see tests/compiling.py

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's process interfaces")

DIGEST = """
import hashlib, os, sys
if sys.argv[1] == "one core":
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import jax, numpy as np, normjax
from concurrent.futures import ThreadPoolExecutor
if sys.argv[1] == "eight threads":
    jax.config.update("jax_num_cpu_devices", 8)  # XLA's pool has a thread for each device

x = np.random.default_rng(0).normal(3, 1, (4, 61, 47, 48)).astype(np.float32)

@jax.jit
def results(x, scale):
    def norms(x, scale):
        kernel = {"implementation": "cpu"}
        return (
            normjax.layer_norm(x, scale, scale, **kernel),
            normjax.batch_norm(x, scale, scale, training=True, **kernel)[0],
            normjax.group_norm(x, scale, scale, num_groups=4, **kernel),
            normjax.layer_norm(x, axis=(1, 2, 3), **kernel),
            normjax.local_response_norm(x, axis=(1, 2), **kernel),
        )
    ys, pull_back = jax.vjp(norms, x, scale)
    return ys, pull_back((x[::-1],) * len(ys))

def digest(_):
    arrays = jax.tree.leaves(results(x, x[0, 0, 0]))
    return hashlib.sha256(b"".join(np.asarray(array).tobytes() for array in arrays)).hexdigest()

with ThreadPoolExecutor(8) as callers:
    print(*set(callers.map(digest, range(24))))
"""

GROWTH = """
import jax, numpy as np, normjax
x = np.ones((4, 32), np.float32)
step = jax.jit(jax.grad(lambda x, s: normjax.layer_norm(x, s, implementation="cpu")[0, 0], (0, 1)))
args = jax.device_put((x, x[0]))

def resident_pages_after(calls):
    for _ in range(calls):
        step(*args)[0].block_until_ready()
    return int(open("/proc/self/statm").read().split()[1])

before = resident_pages_after(5000)
print((resident_pages_after(100_000) - before) * 4096)
"""


def python(*args, **options):
    command = [sys.executable, *args]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == 0, done.stderr
    return done


@needs_kernel
@needs_linux
def test_eight_callers_get_the_same_bits_from_any_number_of_threads():
    modes = ["one core", "default", "eight threads"]
    digests = [python("-c", DIGEST, mode).stdout.split() for mode in modes]
    assert len(digests[0]) == 1
    assert digests[0] == digests[1] == digests[2]


@needs_kernel
@needs_linux
def test_memory_stays_flat_over_100_000_calls():
    # The smallest allocation, leaked once a call, would come to 3.2 MB.
    assert int(python("-c", GROWTH).stdout) < 2_000_000


@needs_kernel
def test_a_row_has_the_same_bits_in_any_batch():
    x = np.random.default_rng(0).normal(size=(999, 77)).astype(np.float32)
    x[::3] += 1000
    whole = np.asarray(normjax.layer_norm(x, implementation="cpu"))
    with ThreadPoolExecutor(2) as callers:
        rows = callers.map(
            lambda i: normjax.layer_norm(x[i : i + 1], implementation="cpu"), range(9)
        )
    np.testing.assert_array_equal(np.concatenate(list(rows)), whole[:9])


X, ONE = np.ones((4, 8), np.float32), np.ones(1, np.float32)
EPSILON, SCALE, MASK, MOMENT, Y = 1, 2, 8, 16, 512


@needs_kernel
@pytest.mark.parametrize(
    ("arrays", "changes", "fault"),
    [
        ([X, ONE, np.ones(3, np.float32)], {"present": EPSILON | SCALE | Y}, "3 elements, not 4"),
        ([X, ONE.astype(np.float16)], {}, "epsilon has the wrong dtype"),
        ([X], {}, "epsilon is missing"),
        ([X], {"present": Y}, "epsilon is missing"),
        ([X, ONE, ONE], {}, "extra buffers"),
        ([X[:3], ONE], {}, "y has 32 elements, not 24"),
        ([X.astype(np.int32), ONE], {}, "floating"),
        ([X[:0], ONE], {}, "not empty"),
        ([X, ONE, np.ones((1, 1, 3, 1), bool)], {"present": EPSILON | MASK | Y}, "not broadcast"),
        ([X, ONE, X[:, 0]], {"present": EPSILON | MOMENT | Y}, "moments are incomplete"),
        ([X, ONE], {"slots": [3, 6]}, "slots must"),
        ([X, ONE], {"slots": [3]}, "slots must"),
        ([X, ONE], {"rows_per_line": 0}, "rows_per_line"),
        ([X, ONE], {"activation": 9}, "activation is unknown"),
    ],
)
def test_the_handler_refuses_buffers_that_do_not_fit(arrays, changes, fault):
    attributes = {"slots": [3, 5], "rows_per_line": 1, "present": EPSILON | Y, "flags": 1}
    attributes = {k: np.int64(v) for k, v in (attributes | {"activation": 0} | changes).items()}
    call = jax.ffi.ffi_call("normjax_cpu_forward", jax.ShapeDtypeStruct(X.shape, X.dtype))
    with pytest.raises(Exception, match=f"normjax: .*{fault}"):
        call(*arrays, **attributes).block_until_ready()


FROM_THE_FUTURE = """
#include "xla/ffi/api/c_api.h"
static XLA_FFI_Error* handler(XLA_FFI_CallFrame* frame) {
  XLA_FFI_Metadata* metadata = ((XLA_FFI_Metadata_Extension*)frame->extension_start)->metadata;
  metadata->api_version.major_version = 99, metadata->api_version.minor_version = 0;
  return 0;
}
extern "C" {
XLA_FFI_Error* normjax_cpu_forward(XLA_FFI_CallFrame* frame) { return handler(frame); }
const char* normjax_cpu_variant(int index) { return index ? 0 : "baseline"; }
void normjax_cpu_select(const char*) {}
}
"""


@pytest.mark.parametrize("fault", ["not a library", "a version that XLA refuses"])
def test_a_library_that_fails_to_load_gives_one_warning_and_xla(tmp_path, fault):
    source = Path(normjax.__file__).parent
    shutil.copytree(source, tmp_path / "normjax", ignore=shutil.ignore_patterns("*.so", "src"))
    library = tmp_path / "normjax/_backends/cpu/libnormjax_cpu.so"
    library.write_text(fault)
    if "version" in fault:
        if not shutil.which("c++"):
            pytest.skip("needs a C++ compiler")
        command = ["c++", "-xc++", "-shared", "-fPIC", f"-I{jax.ffi.include_dir()}", "-o", library]
        subprocess.run([*command, "-"], input=FROM_THE_FUTURE, text=True, check=True)
    # -S keeps an editable install from redirecting the import to the checkout.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    script = "import normjax; print(normjax.rms_norm([2.0, 2])[0], normjax.layer_norm([1.0, 3])[1])"
    done = python("-S", "-W", "always", "-c", script, env=environment, cwd=tmp_path)
    assert done.stderr.count("the kernel library failed to load") == 1
    assert "version" not in fault or "99" in done.stderr
    np.testing.assert_allclose([float(n) for n in done.stdout.split()], 1, rtol=1e-5)

"""The devices to compile for, and how a process that may do so is started."""

import importlib.metadata
import os
import re
import shutil
import subprocess
from typing import Any

H100, V5E = DEVICES = ("h100", "v5e")

# The compilers look for no device, and their programs cannot be loaded from JAX's cache.
ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "JAX_ENABLE_COMPILATION_CACHE": "false",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_LOG_DIR": "disabled",
}
# The counts are settled before machine code is made, so no time is spent on making that good.
COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    H100: {
        "xla_backend_optimization_level": 0,
        "xla_gpu_experimental_enable_fusion_autotuner": False,
    },
    V5E: {},
}
_COMPILERS = {
    H100: (r"jax[-_]cuda\d+[-_]pjrt", 'JAX\'s CUDA plugin is missing: pip install "jax[cuda13]"'),
    V5E: (r"libtpu", 'libtpu is missing: pip install "jax[tpu]"'),
}
# XLA's description of the device, as a GpuTargetConfigProto.
_H100_CONFIG = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 l2_cache_size: 52428800
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  device_memory_size: 85000000000 memory_bandwidth: 3350000000000
}
"""


def versions(device: str) -> dict[str, str]:
    """The installed packages that decide what is compiled for the device."""
    pattern = re.compile(f"jax|jaxlib|flax|{_COMPILERS[device][0]}")
    packages = importlib.metadata.distributions()
    return dict(sorted((p.name, p.version) for p in packages if pattern.fullmatch(p.name)))


def unavailable(device: str) -> str | None:
    """Why nothing can be compiled for the device here. Loads no compiler."""
    package, advice = _COMPILERS[device]
    if not any(re.fullmatch(package, name) for name in versions(device)):
        return advice
    if not (prefix := launcher(device)):
        return None
    rule = f"libtpu is loaded only without a network, under `{' '.join(prefix)}`"
    if not shutil.which(prefix[0]):
        return f"{rule}, which is not installed"
    probe = subprocess.run([*prefix, "true"], capture_output=True, text=True)
    return f"{rule}, which failed: {probe.stderr.strip()}" if probe.returncode else None


def launcher(device: str) -> list[str]:
    """What goes before a command that compiles for the device. libtpu looks for a cloud host."""
    return ["unshare", "-rn" if os.geteuid() else "-n"] if device == V5E else []


def describe(device: str, count: int = 1) -> list[Any]:
    """Up to four devices. Only for a process started with `launcher` and `ENVIRONMENT`."""
    from jax.experimental import topologies

    if device == V5E:
        return topologies.get_topology_desc("v5e:2x2", "tpu").devices[:count]
    return topologies.get_topology_desc(
        "h100", "cuda", target_config=_H100_CONFIG, topology=f"1x1x{count}"
    ).devices

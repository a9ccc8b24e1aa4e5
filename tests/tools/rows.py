"""One row for each layer: what it computes, in float64, and what each tool should make of it.

Nothing here is read from normjax's own declarations. `v` holds one layer's variables by name.
"""

import dataclasses
from collections.abc import Callable

import numpy as np

from tests.layers.helpers import whiten

CHANNELS, EPSILON, MOMENTUM = 4, 0.125, 0.75


@dataclasses.dataclass(frozen=True)
class Row:
    inference: Callable  # (x, v) -> y
    to_torch: Callable  # v -> PyTorch's tensors
    options: dict  # for the constructor
    settings: dict  # what `norm_settings` holds
    statistics: str | None = None  # "moving" or "running". Both freeze; the first pools and folds.
    diagnosed: bool = True
    wraps: bool = False  # a linear layer


def affine(y, v):
    return y * v["scale"] + v.get("bias", 0)


def by_statistics(x, v):
    return (x - v["mean"]) / np.sqrt(v["var"] + EPSILON)


def group_norm(x, v):
    groups = x.reshape(*x.shape[:2], 2, -1)
    return affine(whiten(groups, (1, 3), EPSILON).reshape(x.shape), v)


def local_response_norm(x, v):
    squares = np.pad(x**2, [(0, 0), (0, 0), (1, 1)])
    return x / np.sqrt(1 + squares[..., :-2] + squares[..., 1:-1] + squares[..., 2:])


def weight_norm(x, v):
    return x @ (v["scale"] * v["kernel"] / np.linalg.norm(v["kernel"], axis=0)) + v["bias"]


def spectral_norm(x, v):
    return x @ (v["kernel"] / np.linalg.norm(v["kernel"], 2)) + v["bias"]


def norm_tensors(v):
    names = {"scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}
    counter = {"num_batches_tracked": np.array(0)} if "mean" in v else {}
    return {names[name]: value for name, value in v.items()} | counter


def weight_norm_tensors(v):
    return {
        "parametrizations.weight.original0": v["scale"][:, None],
        "parametrizations.weight.original1": v["kernel"].T,
        "bias": v["bias"],
    }


def spectral_norm_tensors(v):
    left, _, right = np.linalg.svd(v["kernel"])
    return {  # The kernels are positive, and so are their first singular vectors.
        "parametrizations.weight.original": v["kernel"].T,
        "parametrizations.weight.0._u": np.abs(right[0]),
        "parametrizations.weight.0._v": np.abs(left[:, 0]),
        "bias": v["bias"],
    }


def norm(inference, **options):
    return Row(inference, norm_tensors, {"epsilon": EPSILON, **options}, {"epsilon": EPSILON})


BATCH_NORM = Row(
    lambda x, v: affine(by_statistics(x, v), v),
    norm_tensors,
    {"epsilon": EPSILON, "momentum": MOMENTUM},
    {"epsilon": EPSILON, "momentum": MOMENTUM, "unbiased_moving_var": False, "frozen": False},
    statistics="moving",
)
ROWS = {
    "BatchNorm": BATCH_NORM,
    "BatchRenorm": BATCH_NORM,
    "LayerNorm": norm(lambda x, v: affine(whiten(x, -1, EPSILON), v)),
    "RMSNorm": norm(lambda x, v: affine(whiten(x, -1, EPSILON, center=False), v)),
    "GroupNorm": norm(group_norm, num_groups=2),
    "InstanceNorm": norm(lambda x, v: affine(whiten(x, 1, EPSILON), v)),
    "RunningNorm": Row(
        by_statistics, dict, {"epsilon": EPSILON}, {"frozen": False}, statistics="running"
    ),
    "MeanStdNorm": Row(lambda x, v: whiten(x, -1, EPSILON), dict, {"epsilon": EPSILON}, {}),
    "LocalResponseNorm": Row(
        local_response_norm, dict, {"size": 3, "alpha": 3.0, "beta": 0.5}, {}, diagnosed=False
    ),
    "WeightNorm": Row(weight_norm, weight_norm_tensors, {}, {}, diagnosed=False, wraps=True),
    "SpectralNorm": Row(spectral_norm, spectral_norm_tensors, {}, {}, diagnosed=False, wraps=True),
}

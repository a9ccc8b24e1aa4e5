"""The private and unstable interfaces that the primitives need. Without one, norms run plain."""

import pkgutil
import warnings
from types import SimpleNamespace

import jax

NEEDED = {
    "jax.extend.core": ("Primitive", "JaxprEqn.replace"),
    "jax.interpreters.xla": ("apply_primitive",),
    "jax.interpreters.ad": (
        "Zero",
        "is_undefined_primal",
        "primitive_jvps",
        "primitive_transposes",
    ),
    "jax.interpreters.batching": ("bdim_at_front", "fancy_primitive_batchers"),
    "jax.interpreters.partial_eval": ("dce_jaxpr", "dce_rules"),
    "jax.interpreters.mlir": (
        *("ir", "lower_fun", "register_lowering", "ShardingContext", "SPMDAxisContext"),
        *("LoweringParameters.for_export", "LoweringRuleContext.platforms"),
        "ModuleContext.add_keepalive",
    ),
    "jax.core": ("ShapedArray.manual_axis_type",),
    "jax.sharding": ("Sharding._to_xla_hlo_sharding",),
    "jax.experimental.custom_partitioning": ("custom_partitioning",),
    "jax._src.custom_partitioning": ("_sharding_callbacks",),
    "jaxlib._jax": ("register_custom_call_target",),
}

private = SimpleNamespace()  # each of them, by its last name
FAILURE: str | None = None  # why the primitives cannot be used


def give_up(reason: str) -> None:
    global FAILURE
    FAILURE = f"JAX {jax.__version__} {reason}"
    warnings.warn(
        "normjax will run as plain JAX, with the same results but without its kernels, because "
        f"{FAILURE}. Upgrade normjax, or use an older JAX.",
        RuntimeWarning,
        stacklevel=1,
    )


def _find_all() -> None:
    missing = []
    for module, names in NEEDED.items():
        for name in names:
            try:
                setattr(private, name.split(".")[-1], pkgutil.resolve_name(f"{module}:{name}"))
            except (ImportError, AttributeError):
                missing.append(f"{module}.{name}")
    if missing:
        give_up(f"lacks {', '.join(missing)}")


_find_all()

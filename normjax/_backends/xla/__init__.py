"""The XLA back end: plain `jax.numpy`, for every platform and option."""

from normjax._backends.registry import Backend, Passes
from normjax._backends.xla import cuda, norm, response
from normjax._backends.xla.moments import Estimate
from normjax._backends.xla.norm import Formula


def _backend(platform: str | None, norm_passes: Passes) -> Backend:
    passes = {
        "norm": norm_passes,
        "response": Passes(response.forward, response.backward, accepts=lambda *_: ()),
    }
    priority = 0 if platform is None else 1
    return Backend("xla", platform, priority, passes, is_kernel=False)


def _passes(formula: Formula) -> Passes:
    return Passes(formula.forward, formula.backward, accepts=lambda *_: norm.ACCEPTED)


# The definition of right. JAX differentiates it for tangents and second derivatives.
PORTABLE = _backend(None, _passes(Formula()))
BACKENDS = [
    PORTABLE,
    _backend("cpu", _passes(Formula(Estimate.SAMPLE, joins_groups=True))),
    _backend("cuda", Passes(cuda.forward, cuda.backward, accepts=lambda *_: cuda.ACCEPTED)),
    _backend("tpu", _passes(Formula(Estimate.SAMPLE, joins_groups=True))),
]

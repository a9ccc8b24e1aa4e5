"""Makes Flax's own batch norm say so when it is about to ignore `freeze` or `accumulate`.

Those tools see only variables, which are the same for Flax's layer and ours, and no code of ours
runs in a model that was not converted. So the check has to sit on Flax's class. It only warns.
"""

import functools
import warnings
from typing import Any

from flax import linen as nn

from normjax._tools.view.paths import layer_name
from normjax.linen._calls import FROZEN, POOL, STATS
from normjax.linen._convert import is_converting


@functools.cache
def warn_when_ignored() -> None:
    call = nn.BatchNorm.__call__

    @functools.wraps(call)
    def checked(layer: Any, *args: Any, **kwargs: Any) -> Any:
        may_update = layer.scope is not None and layer.is_mutable_collection(STATS)
        for entry, tool in ((FROZEN, "freeze"), (POOL, "accumulate")):
            if may_update and layer.has_variable(STATS, entry) and not is_converting():
                warnings.warn(
                    f"normjax.linen.{tool} has no effect on {layer_name(layer.path)}, which is "
                    "Flax's own batch norm. Use normjax.linen.convert(model), or normjax's layer.",
                    stacklevel=2,
                )
        return call(layer, *args, **kwargs)

    nn.BatchNorm.__call__ = checked  # type: ignore[assignment]

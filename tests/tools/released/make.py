"""Wrote `296a9c8.pickle` under that release, with JAX 0.10.2 and Flax 0.12.8. Never run it again.

Each entry is a pickle of its own, beside what the release computed with it.
"""

import pickle
import sys

import jax
import numpy as np
from flax import linen as nn
from flax import nnx

import normjax.linen
import normjax.nnx
from normjax import interop

rng, rngs = np.random.default_rng(0), nnx.Rngs(0)
x = rng.normal(size=(4, 3, 2)).astype(np.float32)
picklable = {"kernel_init": jax.nn.initializers.ones}


def filled(tree):
    return jax.tree.map(lambda a: rng.uniform(0.5, 2, a.shape).astype(a.dtype), tree)


def linear():
    return nnx.Linear(2, 2, **picklable, rngs=rngs)


def nnx_model(api):
    model = nnx.Sequential(
        api.WeightNorm(linear(), rngs=rngs),
        api.SpectralNorm(linear(), n_steps=30, rngs=rngs),
        linear(),
        api.BatchNorm(2, rngs=rngs),
        api.InstanceNorm(2, rngs=rngs),
        normjax.nnx.BatchRenorm(2, debias=True, rngs=rngs),
        normjax.nnx.RunningNorm(2),
        normjax.nnx.LocalResponseNorm(3),
        api.GroupNorm(2, 1, rngs=rngs),
        api.RMSNorm(2, rngs=rngs),
        api.LayerNorm(2, reduction_axes=(1, 2), rngs=rngs),
        normjax.nnx.MeanStdNorm(axis=1),
    )
    nnx.update(model, filled(nnx.state(model)))
    model.eval()
    return model


def linen_model(api):
    return nn.Sequential(
        [
            api.WeightNorm(nn.Dense(2, **picklable)),
            nn.Dense(2, **picklable),
            api.BatchNorm(True),
            api.InstanceNorm(),
            normjax.linen.BatchRenorm(True, debias=True),
            normjax.linen.RunningNorm(True),
            normjax.linen.LocalResponseNorm(3),
            api.GroupNorm(1),
            api.RMSNorm(),
            api.LayerNorm(reduction_axes=(1, 2)),
            normjax.linen.MeanStdNorm(axis=1),
        ]
    )


model = nnx_model(normjax.nnx)
frozen = nnx.clone(model)
normjax.nnx.accumulate(frozen, 2)
normjax.nnx.freeze(frozen)
nnx_models = {
    "layers": model,
    "frozen": frozen,
    "folded": normjax.nnx.fold_batch_norm(model, x),
    "baked": normjax.nnx.bake_weights(model),
    "converted": normjax.nnx.convert(nnx_model(nnx)),
}

module = linen_model(normjax.linen)
variables = filled(module.init(jax.random.key(0), x))
spectral = normjax.linen.SpectralNorm(nn.Dense(2, **picklable))
spectral_variables = filled(spectral.init(jax.random.key(0), x, update_stats=False))
linen_models = {
    "layers": (module, variables, {}),
    "spectral": (spectral, spectral_variables, {"update_stats": False}),
    "folded": (*normjax.linen.fold_batch_norm(module, variables, x), {}),
    "baked": (*normjax.linen.bake_weights(module, variables, x), {}),
    "converted": (normjax.linen.convert(linen_model(nn)), variables, {}),
}

wrappers = nnx.Sequential(*model.layers[:2])
state_dict = interop.export_torch_model(wrappers)[0]
reports = {
    "fold": normjax.nnx.fold_report(model, x),
    "diagnosis": normjax.nnx.diagnose(model, [x], show=False),
    "load": interop.load_torch_model(nnx.clone(wrappers), state_dict),
}

stored = {
    "x": x,
    "nnx": {name: (pickle.dumps(each), np.array(each(x))) for name, each in nnx_models.items()},
    "linen": {
        name: (pickle.dumps(each), np.array(each[0].apply(each[1], x, **each[2])))
        for name, each in linen_models.items()
    },
    "reports": {name: (pickle.dumps(each), str(each)) for name, each in reports.items()},
    "wrappers": {
        "y": np.array(wrappers(x)),
        "state": pickle.dumps(nnx.state(wrappers)),
        "pure_dict": jax.device_get(nnx.to_pure_dict(nnx.state(wrappers))),
        "state_dict": state_dict,
    },
    "settings": interop.norm_settings(nnx.Sequential(*model.layers[3:7])),
}
with open(sys.argv[1], "wb") as file:
    pickle.dump(stored, file)

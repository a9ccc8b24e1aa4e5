"""`recompute=True` keeps no norm's result for its products, and changes no derivative."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax import lax, nn
from jax.sharding import AxisType

import normjax
from normjax._jax import programs
from tests.rewrite.helpers import assert_close, layer, normal, quickly, rms

OPTIMIZED = True  # one test reads the compiler's plan
X, W, K = normal((4, 3, 8), (8,), (8, 8), dtype=np.float32)
recomputed = functools.partial(normjax.rewrite, recompute=True)


def several_readers(x, w, k):
    y = layer(x + jnp.sin(x)) * w
    return (y @ k) * (y.reshape(-1, 8) @ k.T).reshape(x.shape) + jnp.einsum("de,btd->bte", k, y) + y


def own_norm(x, w, k):
    return nn.silu(normjax.batch_norm(x @ k + w, w, training=True)[0]) @ k


def convolution(x, w, k):
    y = nn.relu(linen.GroupNorm(2).apply({"params": {"scale": w, "bias": w}}, x))
    return lax.conv_general_dilated(y, k[None], (1,), "SAME", None, None, ("NWC", "WIO", "NWC"))


def padded(x, w, k):
    return nn.standardize(x, (0, 1), where=np.arange(3)[:, None] < 2) @ k


def frozen_weight(x, w, k):
    y = rms(x) * w
    return y @ k + y @ K


def simple(x, w, k):
    return nn.silu(layer(x, (0, 1)) * w) @ k


def unfused_activations(x, w, k):
    y = nn.gelu(rms(x + x**2), approximate=False) * (1 + w)
    return jnp.where(X > 0, nn.leaky_relu(y) / 0.9, 0) @ k


def scanned(x, w, k):
    return lax.scan(lambda x, k: (simple(x, w, k), None), x, jnp.stack([k, k.T]))[0]


def mesh(kind=AxisType.Auto):
    return jax.make_mesh((4,), ("i",), axis_types=(kind,))


def on_devices(x, w, k):
    def local(x, w, k):
        square = lax.pmean((x * x).mean((0, 1)), "i")
        return (x * lax.rsqrt(square + 1e-3) * w) @ k

    specs = {"in_specs": (jax.P("i"), jax.P(), jax.P()), "out_specs": jax.P("i")}
    return jax.shard_map(local, mesh=mesh(), **specs)(x, w, k)


def with_columns_on_devices(x, w, k):
    specs = {"in_specs": (jax.P(), jax.P(), jax.P(None, "i")), "out_specs": jax.P(None, None, "i")}
    return jax.shard_map(simple, mesh=mesh(), **specs)(x, w, k)


def loss_of(block):
    return lambda *args: jnp.sin(block(*args)).sum()


def kept_like_x(loss):
    """How many arrays of x's size the backward pass keeps."""
    kept = jax.eval_shape(lambda *args: jax.tree.leaves(jax.vjp(loss, *args)[1]), X, W, K)
    return sum(each.size // X.size for each in kept)


def both(transform, loss, *args):
    pair = transform(recomputed(loss)), transform(loss)
    return jax.jit(lambda *args: [each(*args) for each in pair], **quickly)(*args)


def gradients(loss):
    return jax.value_and_grad(loss, (0, 1, 2))


BLOCKS = [several_readers, own_norm, convolution, padded, frozen_weight, scanned, on_devices]


@pytest.mark.parametrize("block", [*BLOCKS, unfused_activations, with_columns_on_devices])
def test_the_gradients_are_the_same_and_less_is_kept(block):
    loss = loss_of(block)
    assert_close(*both(gradients, loss, X, W, K), 3e-5)
    assert kept_like_x(recomputed(loss)) < kept_like_x(normjax.rewrite(loss))


def in_plain_mode(loss):
    def run(*args):
        with normjax.plain():
            return gradients(loss)(*args)

    return run


def transposed_twice(loss):
    def run(*args):
        value, pull_back = jax.vjp(loss, *args)
        return jax.linear_transpose(pull_back, value)(args)

    return run


def mapped(function):
    return lambda x, w, k: jax.vmap(function, (0, None, 1))(
        jnp.stack([x, x**2]), w, jnp.stack([k, k.T], 1)
    )


TRANSFORMS = {
    "jvp": lambda loss: lambda *args: jax.jvp(loss, args, args),
    "second order": lambda loss: gradients(lambda *args: (jax.grad(loss, 2)(*args) ** 2).sum()),
    "forward over reverse": lambda loss: lambda *args: jax.jvp(gradients(loss), args, args),
    "grad of vmap": lambda loss: gradients(lambda *args: mapped(loss)(*args).sum()),
    "vmap of grad": lambda loss: mapped(gradients(loss)),
    "checkpoint": lambda loss: gradients(jax.checkpoint(loss)),
    "transposed twice": transposed_twice,
    "plain mode": in_plain_mode,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_under(name):
    assert_close(*both(TRANSFORMS[name], loss_of(simple), X, W, K), 1e-4)


def test_under_a_vmap_that_pools_and_with_only_the_products_trained():
    def one(x, w, k):
        return jnp.sin((x * lax.rsqrt(lax.pmean((x * x).mean(0), "batch") + 1e-3)) @ k).sum()

    def pooled(loss):
        total = jax.vmap(loss, (0, None, None), axis_name="batch")
        return lambda *args: [jax.grad(lambda *a: total(*a).sum(), i)(*args) for i in (0, 2)]

    assert_close(*both(pooled, one, X, W, K), 3e-5)


def test_outside_jit_and_under_explicit_sharding():
    loss = loss_of(simple)
    expected = jax.jit(gradients(loss))(X, W, K)
    assert_close(gradients(recomputed(loss))(X, W, K), expected, 3e-5)
    for kind in (AxisType.Explicit, AxisType.Auto):
        with jax.set_mesh(mesh(kind)):
            x = jax.device_put(X, jax.P("i"))
            assert_close(jax.jit(gradients(recomputed(loss)))(x, W, K), expected, 3e-5)


@pytest.mark.parametrize("policy", [None, jax.checkpoint_policies.dots_saveable])
def test_beside_the_models_own_checkpoint(policy):
    assert_close(*both(gradients, loss_of(jax.checkpoint(simple, policy=policy)), X, W, K), 3e-5)


def test_a_product_with_no_columns():
    _, (of_x, _, of_k) = jax.jit(gradients(recomputed(loss_of(simple))))(X, W, K[:, :0])
    assert not of_x.any() and of_k.shape == (8, 0)


def test_no_product_runs_twice_and_no_rounding_moves():
    def block(x, w, k):
        y = w * rms(x.astype(jnp.float32)).astype(x.dtype)
        return (y @ k + y @ k.T).astype(jnp.float32)

    args = [each.astype(jnp.bfloat16) for each in (X, W, K)]
    steps = [jax.jit(gradients(each(loss_of(block)))) for each in (recomputed, normjax.rewrite)]
    texts = [each.lower(*args).as_text() for each in steps]
    assert texts[0].count("dot_general") == texts[1].count("dot_general") == 6
    assert_close(*(each(*args) for each in steps), 0)


@pytest.mark.parametrize("implementation", ["xla", "cpu"], indirect=True)
def test_the_compiler_plans_less_memory(implementation):
    def loss(kernels, x):
        for kernel in kernels:
            x = nn.silu(layer(x)) @ kernel
        return x.sum()

    x, kernel = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((1024, 64), (64, 64)))
    sizes = []
    for recompute in (True, False):
        step = jax.grad(normjax.rewrite(loss, implementation=implementation, recompute=recompute))
        sizes.append(jax.jit(step).lower([kernel] * 8, x).compile().memory_analysis())
    saved = sizes[1].temp_size_in_bytes - sizes[0].temp_size_in_bytes
    assert saved >= 4 * x.size * 4  # of the eight results


def test_the_report_gives_readers_and_bytes():
    report = normjax.find_norms(several_readers, X, W, K)
    (site,) = report.found
    assert len(site.readers) == 3 and site.readers[0].startswith(__file__)
    assert site.bytes_saved == X.nbytes
    assert "read by 3 products, recompute saves 384 bytes" in str(report)


def test_a_result_that_something_else_keeps_is_not_made_again():
    def block(x, w, k):
        y = rms(x)
        return (y @ k) * y

    (site,) = normjax.find_norms(block, X, W, K).found
    assert (len(site.readers), site.bytes_saved) == (1, 0)
    with pytest.warns(UserWarning, match="saves nothing"):
        program = jax.make_jaxpr(gradients(recomputed(loss_of(block))))(X, W, K)
    assert sum(each.primitive.name == "normjax_deferred" for each in programs.walk(program)) == 0
    with pytest.raises(TypeError, match="True or False"):
        normjax.rewrite(block, recompute="yes")


def test_a_product_that_leaves_its_sum_over_devices_for_later():
    def loss(x, k):
        terms = jnp.dot(rms(x), k, out_sharding=jax.P(unreduced={"i"}))
        return jnp.sin(jax.reshard(terms, jax.P())).sum()

    expected = jax.grad(lambda x, k: jnp.sin(rms(x) @ k).sum(), (0, 1))(X, K)
    with jax.set_mesh(mesh(AxisType.Explicit)), pytest.warns(UserWarning, match="saves nothing"):
        x, k = jax.device_put((X, K), (jax.P(None, None, "i"), jax.P("i")))
        actual = jax.jit(jax.grad(recomputed(loss), (0, 1)))(x, k)
    assert_close(actual, expected, 3e-5)

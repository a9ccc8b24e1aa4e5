"""`python -m experiments.diagnosis_study`: prints the tables in docs/evidence/diagnose.md.

Small networks with Flax's own batch norms learn scikit-learn's digits, soundly or with a planted
fault, and `diagnose` then sees held-out images. `diagnosis_overflows` has the transformers.
"""

import argparse
import collections
import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits

import normjax.nnx
from experiments import diagnosis_overflows

_TRAINING_IMAGES = 1400
_WIDTH = 32
_NEW_OFFSET = 2.0
_NOTABLE = 0.02  # a change in accuracy


class Training(NamedTuple):
    momentum: float = 0.99
    steps: int = 600
    padding: float = 0.0  # the share of each batch that is zeros, which only the loss leaves out
    gain: float = 1.0  # of the inputs
    frozen_steps: int = 0  # of the last layer alone, on inputs moved by `_NEW_OFFSET`


class Scenario(NamedTuple):
    """How a network is trained and evaluated, and the verdict that is due."""

    name: str
    cause: str | None
    training: Training = Training()
    keeps_state: bool = True
    shared: bool = False
    gain: float = 1.0
    offset: float = 0.0
    one_by_one: bool = False
    forgets_eval: bool = False  # and the batches are sorted by class
    stores_deviations: bool = False


SCENARIOS = [
    Scenario("healthy, momentum 0.99", None),
    Scenario("healthy, momentum 0.9", None, Training(momentum=0.9)),
    Scenario("healthy, given batches of one", None, one_by_one=True),
    Scenario("no eval(), given sorted batches", None, forgets_eval=True),
    Scenario("momentum 0.999, 120 steps", "lagging", Training(momentum=0.999, steps=120)),
    Scenario("momentum 0.99, 40 steps", "lagging", Training(steps=40)),
    Scenario("state updates dropped", "never-updated", keeps_state=False),
    Scenario("inputs moved by 3", "shifted", offset=3.0),
    Scenario("inputs times 3", "shifted", gain=3.0),
    Scenario("inputs divided by 3", "shifted", gain=1 / 3),
    Scenario("one layer called twice", "shared", shared=True),
    Scenario("deviations near 1 stored as variances", "shifted", stores_deviations=True),
    Scenario(
        "deviations near 4, likewise",
        "shifted",
        Training(gain=4.0),
        gain=4.0,
        stores_deviations=True,
    ),
    Scenario("fine-tuned while frozen", "shifted", Training(frozen_steps=300), offset=_NEW_OFFSET),
    Scenario("trained on 75% padding", "shifted", Training(padding=0.75)),
]


class Network(nnx.Module):
    """Two hidden layers, dense or convolutional, each with a batch norm."""

    def __init__(self, convolves: bool, shared: bool, rngs: nnx.Rngs) -> None:
        width = _WIDTH // 2 if convolves else _WIDTH
        conv = functools.partial(nnx.Conv, kernel_size=(3, 3), strides=2)
        layer: Any = conv if convolves else nnx.Linear
        self.input_shape = (8, 8, 1) if convolves else (64,)
        self.first = layer(self.input_shape[-1], width, rngs=rngs)
        self.norm1 = nnx.BatchNorm(width, rngs=rngs)
        self.second = layer(width, width, rngs=rngs)
        self.norm2 = nnx.data(None) if shared else nnx.BatchNorm(width, rngs=rngs)
        self.head = nnx.Linear(4 * width if convolves else width, 10, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = nnx.relu(self.norm1(self.first(x.reshape(-1, *self.input_shape))))
        x = nnx.relu((self.norm2 or self.norm1)(self.second(x)))
        return self.head(x.reshape(len(x), -1))


def digits() -> tuple[np.ndarray, np.ndarray]:
    """The images, shuffled, with one mean and standard deviation taken out of all pixels."""
    x, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(y))
    return ((x - x.mean()) / x.std()).astype(np.float32)[order], y[order]


def with_momentum(model: Network, momentum: Any) -> Network:
    model.set_attributes(momentum=momentum)
    return model


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def train(
    convolves: bool, shared: bool, size: int, seed: int, how: Training, data: Any
) -> tuple[Any, Any, Any]:
    """The parameters, and the statistics before and after training."""
    rngs = nnx.Rngs(jax.random.key(seed))
    network = Network(convolves, shared, rngs)
    graphdef, (params, start) = nnx.graphdef(network), nnx.state(network, nnx.Param, ...)
    optimizer = optax.adam(3e-3)

    is_real = jnp.arange(size) >= how.padding * size

    def loss(params: Any, stats: Any, rows: jax.Array, frozen: bool) -> tuple[jax.Array, Any]:
        model = with_momentum(nnx.merge(graphdef, params, stats, copy=True), nnx.data(how.momentum))
        model.set_attributes(use_running_average=frozen)
        x = jnp.where(
            is_real[:, None], how.gain * data[0][rows] + (_NEW_OFFSET if frozen else 0), 0
        )
        losses = optax.softmax_cross_entropy_with_integer_labels(model(x), data[1][rows])
        return losses.mean(where=is_real), nnx.state(model, nnx.BatchStat)

    def step(number: int, carry: Any, frozen: bool = False) -> Any:
        params, stats, state = carry
        key = jax.random.fold_in(jax.random.key(seed), number)
        rows = jax.random.randint(key, (size,), 0, _TRAINING_IMAGES)
        gradients, stats = jax.grad(loss, has_aux=True)(params, stats, rows, frozen)
        updates, state = optimizer.update(gradients, state)
        if frozen:
            updates = jax.tree.map_with_path(_head_alone, updates)
        return optax.apply_updates(params, updates), stats, state

    carry = jax.lax.fori_loop(0, how.steps, step, (params, start, optimizer.init(params)))
    last, fine_tune = how.steps + how.frozen_steps, functools.partial(step, frozen=True)
    params, stats, _ = jax.lax.fori_loop(how.steps, last, fine_tune, carry)
    return params, start, stats


def _head_alone(path: jax.tree_util.KeyPath, update: jax.Array) -> jax.Array:
    return update if path[0] == jax.tree_util.DictKey("head") else jnp.zeros_like(update)


@nnx.jit
def accuracy(model: Network, x: Any, y: Any) -> jax.Array:
    return jnp.mean(nnx.view(model, use_running_average=True)(x).argmax(-1) == y)


class Outcome(NamedTuple):
    """The accuracies are on images that neither `diagnose` nor its `score` saw."""

    verdict: str  # "right", or what was said instead
    advised: bool  # to recalibrate
    accuracy: float
    recalibrated: float


def trials(
    convolves: bool, size: int, seed: int, examples: int, data: tuple[np.ndarray, np.ndarray]
) -> Iterator[tuple[Scenario, Outcome]]:
    order = _TRAINING_IMAGES + np.random.default_rng(seed).permutation(
        len(data[1]) - _TRAINING_IMAGES
    )
    scored, unseen = np.array_split(order, 2)
    shown, labels = scored[: max(examples // size, 1) * size], data[1]
    trained = functools.cache(lambda shared, how: train(convolves, shared, size, seed, how, data))
    for scenario in SCENARIOS:
        model = _network(convolves, scenario, *trained(scenario.shared, scenario.training))
        x = data[0] * np.float32(scenario.gain) + np.float32(scenario.offset)
        rows = shown[np.argsort(labels[shown])] if scenario.forgets_eval else shown
        batches = x[rows].reshape(-1, 1 if scenario.one_by_one else size, 64)
        unseen_scores: list[float] = []

        def score(
            model: Network, x: np.ndarray = x, found: list[float] = unseen_scores
        ) -> jax.Array:
            found.append(float(accuracy(model, x[unseen], labels[unseen])))
            return accuracy(model, x[scored], labels[scored])

        report = normjax.nnx.diagnose(model, batches, show=False, score=score)
        advised = report.mendable and bool(report.recalibration_helps)
        yield scenario, Outcome(_verdict(scenario, report), advised, *unseen_scores)


def _network(convolves: bool, scenario: Scenario, params: Any, start: Any, stats: Any) -> Network:
    graphdef = _graphdef(convolves, scenario.shared)
    model = nnx.merge(graphdef, params, stats if scenario.keeps_state else start, copy=True)
    if scenario.stores_deviations:
        for norm in (model.norm1, model.norm2):
            norm.var[...] = jnp.sqrt(norm.var[...])
    if not scenario.forgets_eval:
        model.eval()
    return with_momentum(model, nnx.data(jnp.float32(scenario.training.momentum)))


def _verdict(scenario: Scenario, report: normjax.nnx.Diagnosis) -> str:
    if bool(report.training) != scenario.forgets_eval:
        return "wrong mode"
    cause = next(iter(report.problems.values()), None)
    return "right" if cause == scenario.cause else cause or "missed"


@functools.cache
def _graphdef(convolves: bool, shared: bool) -> Any:
    return nnx.graphdef(nnx.eval_shape(lambda: Network(convolves, shared, nnx.Rngs(0))))


def _cell(counts: collections.Counter[str]) -> str:
    others = ", ".join(f"{count} {name}" for name, count in counts.items() if name != "right")
    return f"{counts['right']} ({others})" if others else str(counts["right"])


def _print_table(title: str, header: list[str], rows: list[list[str]]) -> None:
    print(f"{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")
    print(flush=True)


def _advice_row(outcomes: list[Outcome]) -> list[str]:
    before, after = np.array([(each.accuracy, each.recalibrated) for each in outcomes]).T
    advised = np.array([each.advised for each in outcomes])
    means = (before, after, np.where(advised, after, before))
    counts = (
        advised,
        advised & (after < before - _NOTABLE),
        ~advised & (after > before + _NOTABLE),
    )
    cells = [f"{np.mean(each):.2f}" for each in means]
    return cells + [str(np.count_nonzero(each)) for each in counts]


def study_batch_norms(seeds: range, sizes: list[int], examples: int) -> None:
    data = digits()
    found = {scenario: {size: list[Outcome]() for size in sizes} for scenario in SCENARIOS}
    for size, convolves, seed in itertools.product(sizes, (False, True), seeds):
        for scenario, outcome in trials(convolves, size, seed, examples, data):
            found[scenario][size].append(outcome)

    verdicts, advice = [], []
    for scenario, by_size in found.items():
        counts = (collections.Counter(each.verdict for each in own) for own in by_size.values())
        verdicts.append([scenario.name, scenario.cause or "no alarm", *map(_cell, counts)])
        advice.append([scenario.name, *_advice_row([*itertools.chain(*by_size.values())])])
    header = ["scenario", "due", *(f"batch {size}" for size in sizes)]
    _print_table(f"Right verdicts in {2 * len(seeds)} networks", header, verdicts)
    header = [
        "scenario",
        "as it is",
        "recalibrated",
        "as advised",
        "advised",
        "harmful",
        "withheld",
    ]
    _print_table(f"Accuracy and advice in {2 * len(seeds) * len(sizes)} networks", header, advice)


def study_transformers(seeds: range) -> None:
    counts = diagnosis_overflows.table(seeds)
    rows = [[fault, *map(_cell, by_norm.values())] for fault, by_norm in counts.items()]
    header = ["planted", *diagnosis_overflows.NORMS]
    _print_table(f"Right verdicts in {len(seeds)} transformers", header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5, help="for each network and batch size")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[4, 16, 64])
    parser.add_argument("--examples", type=int, default=128, help="how many diagnose sees")
    parser.add_argument("--only", choices=["batch-norms", "transformers"])
    given = parser.parse_args()
    first = given.first_seed
    if given.only != "transformers":
        study_batch_norms(range(first, first + given.seeds), given.batch_sizes, given.examples)
    if given.only != "batch-norms":
        study_transformers(range(first, first + 2 * given.seeds * len(given.batch_sizes)))


if __name__ == "__main__":
    main()

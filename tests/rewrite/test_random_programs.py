"""Seeded programs, norms and near misses alike, keep their values and gradients in float64.

`NORMJAX_PROGRAMS=500 pytest tests/rewrite/test_random_programs.py` tries more of them, and
`NORMJAX_FIRST_PROGRAM` says where to begin.
"""

import functools
import os

import jax
import pytest
from jax.interpreters import partial_eval

import normjax
from tests.rewrite.helpers import assert_rule, quickly, with_gradients
from tests.rewrite.random_programs import Program

FIRST = int(os.environ.get("NORMJAX_FIRST_PROGRAM", 0))
COUNT = int(os.environ.get("NORMJAX_PROGRAMS", 12))


def directly(rewrite, program):
    return rewrite(program)


def by_a_partial(rewrite, program):
    return lambda x, z: rewrite(functools.partial(program, z=z))(x)


def as_a_model(rewrite, program):
    return lambda x, z: rewrite(jax.tree_util.Partial(program, x))(z)


def through_a_dict(rewrite, program):
    def function(state):
        state["result"] = program(*state.values())

    def call(x, z):
        state = {"x": x, "a": z}
        rewrite(function)(state)
        return state["result"]

    return call


CALLS = [directly, by_a_partial, as_a_model, through_a_dict, directly]


def live_text(function, args):
    """The program, without what no result needs."""
    jaxpr = jax.make_jaxpr(function)(*args).jaxpr
    return str(partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0])


@pytest.mark.usefixtures("x64")
@pytest.mark.filterwarnings("ignore:rewrite found no norm", "ignore:recompute=True saves nothing")
@pytest.mark.parametrize("seed", range(FIRST, FIRST + COUNT))
def test_the_meaning_is_kept(seed):
    program = Program(seed)
    args = program.inputs()
    rewrite = functools.partial(normjax.rewrite, recompute=seed % 2 == 1)
    rewritten = CALLS[seed % len(CALLS)](rewrite, program)
    both = jax.jit(
        lambda *a: [with_gradients(each)(*a) for each in (rewritten, program)], **quickly
    )
    (values, gradients), (right_values, right_gradients) = both(*args)

    # XLA is free to read NaN * False as 0, in either program.
    assert_rule(values, right_values, 1e-9, nan_stays=not program.has_boolean_factor)
    assert_rule(gradients, right_gradients, 1e-9, nan_stays=False)

    # A fault may by chance leave a norm, but each root is accounted for, and no norm is missed.
    report = normjax.find_norms(program, *args)
    copies = 2 if program.enclosure in ("shared jit", "cond") else 1
    assert len(report.found) + len(report.skipped) == 2 * copies, report
    assert len(report.found) >= program.norms.count(None) * copies, report
    certain = sum(each in ("outside", "n - 1", "stopped", "floor") for each in program.norms)
    assert len(report.skipped) >= certain * copies, report
    if program.hints:
        ours, theirs = (live_text(each, args) for each in (rewritten, program))
        assert ours.count("hint ") == theirs.count("hint ")
        assert ours.count("sharding_constraint") == theirs.count("sharding_constraint")

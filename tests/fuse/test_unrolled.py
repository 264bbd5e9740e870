"""Many updates in one function."""

import functools

import jax
import optax
import pytest
from support import SCHEDULE, assert_close, by_kernel, make_step, our_calls, random_tree

import jax_mta

PARAMS, GRADS = (random_tree(seed, [(9, 8), (7,)]) for seed in range(2))
ADAMW, ADAFACTOR = optax.adamw(SCHEDULE), optax.adafactor(0.01, min_dim_size_to_factor=2)


def clipped(library):
    return optax.chain(optax.clip_by_global_norm(1.0), library.adamw(SCHEDULE))


def without_a_model(tx, params, state):
    for _ in range(24):
        params, state = make_step(tx)(params, state, optax.tree.add(params, GRADS))
    return params, state


def with_a_model(tx, count, params, state):
    for _ in range(count):
        grads = jax.grad(lambda params: jax.nn.tanh(params[0][2:, 1] @ params[1]))(params)
        params, state = make_step(tx)(params, state, grads)
    return params, state


def test_updates_in_a_row_make_programs_of_a_bounded_size():
    arguments = PARAMS, clipped(optax).init(PARAMS)
    ours = jax.jit(functools.partial(without_a_model, clipped(jax_mta)))
    assert_close(ours(*arguments), without_a_model(clipped(optax), *arguments), 1e-5)
    assert 3 < our_calls(ours.lower(*arguments).as_text()).count("generated") < 48


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("ours", "stock"),
    [(jax_mta.adamw(SCHEDULE), ADAMW), (jax_mta.fuse(ADAFACTOR), ADAFACTOR)],
    ids=["counts", "statistics"],
)
def test_the_program_grows_no_faster_than_the_count_of_updates(ours, stock):
    def steps(count):
        return jax.jit(functools.partial(with_a_model, ours, count))

    arguments = PARAMS, stock.init(PARAMS)
    short, long = (steps(count).lower(*arguments).as_text().count("\n") for count in (20, 40))
    assert long < 2.2 * short
    found = by_kernel(lambda: steps(20)(*arguments))
    assert_close(found, with_a_model(stock, 20, *arguments), 1e-4)

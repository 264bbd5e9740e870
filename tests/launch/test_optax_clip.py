"""Optax's own clip before our optimizer, whose kernel then does the scaling."""

import re

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import PartitionSpec
from support import (
    OPTIMIZERS,
    SHAPES,
    assert_close,
    assert_same_values,
    by_kernel,
    make_step,
    random_tree,
    warm_state,
)

import jax_mta


def is_absorbed(lowered):
    """Whether no call of ours reads the result of a select."""
    text = lowered.as_text()
    calls = re.findall(r"custom_call @jax_mta_\w+\((.*?)\)", text)
    main = text[: text.index("custom_call @jax_mta_")]
    selects = set(re.findall(r"(%\w+) = stablehlo.select", main))
    return not any(selects & set(operands.split(", ")) for operands in calls)


def compare(make, params, grads, wrap=lambda step: step, check=assert_close):
    """Returns whether the clip was absorbed."""

    def step_of(tx):
        return jax.jit(wrap(lambda p, g: make_step(tx)(p, warm_state(tx, p), g)))

    ours = step_of(make(jax_mta))
    check(by_kernel(lambda: ours(params, grads)), step_of(make(optax))(params, grads))
    return is_absorbed(ours.lower(params, grads))


def behind(first, name="momentum"):
    return lambda library: optax.chain(first, OPTIMIZERS[name](library))


def by_hand(scaled=lambda g, norm: g / norm * 2, within=lambda norm: norm < 2, norm_of=None):
    def update(grads, params):
        norm = (norm_of or optax.tree.norm)(grads)
        keep = within(norm)
        return jax.tree.map(lambda g: jax.lax.select(keep, g, scaled(g, norm)), grads)

    return optax.stateless(update)


@pytest.mark.parametrize("name", ["adamw", "adam l2", "lamb", "lars", "sgd"])
@pytest.mark.parametrize("limit", [0.5, 1000])
def test_the_kernel_scales(name, limit):
    assert compare(behind(optax.clip_by_global_norm(limit), name), random_tree(0), random_tree(1))


def test_a_limit_in_the_state():
    def make(library):
        def chain(limit):
            return behind(optax.clip_by_global_norm(limit))(library)

        return optax.inject_hyperparams(chain)(2)

    assert compare(make, random_tree(0), random_tree(1))


@pytest.mark.parametrize("value", [0.0, 1e30, jnp.inf, jnp.nan])
def test_norms_out_of_range(value):
    def check(actual, expected):
        assert_same_values(actual, expected, rtol=1e-6)

    grads = [jnp.array([value, 0.0]), jnp.zeros(3)]
    make = behind(optax.clip_by_global_norm(0.5))
    assert compare(make, random_tree(0, [(2,), (3,)]), grads, check=check)


def test_other_readers_still_see_clipped_gradients():
    def step_of(library):
        def step(params, grads):
            clipped, _ = optax.clip_by_global_norm(0.5).update(grads, ())
            tx = library.adam(0.1)
            return make_step(tx)(params, warm_state(tx, params), clipped), clipped

        return jax.jit(step, donate_argnums=1)(random_tree(0), random_tree(1))

    assert_close(by_kernel(lambda: step_of(jax_mta)), step_of(optax))


def summed_over_shards(grads):
    return jnp.sqrt(jax.lax.psum(optax.tree.norm(grads, squared=True), "x"))


@pytest.mark.parametrize(
    ("clip", "check_vma"),
    [(optax.clip_by_global_norm(0.5), True), (by_hand(norm_of=summed_over_shards), False)],
)
def test_inside_shard_map(clip, check_vma):
    mesh, spec = jax.make_mesh((2,), "x", devices=jax.devices("cpu")[:2]), PartitionSpec("x")
    trees = [random_tree(seed, [(4, 9), (6,)]) for seed in (0, 1)]

    def per_shard(step):
        return jax.shard_map(step, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=check_vma)

    placed = jax.device_put(trees, jax.NamedSharding(mesh, spec))
    assert compare(behind(clip, "sgd"), *placed, wrap=per_shard)


def test_a_clip_written_by_hand():
    assert compare(behind(by_hand()), random_tree(0), random_tree(1))


LOOK_ALIKES = {
    "some leaves": optax.masked(optax.clip_by_global_norm(0.5), {k: k == "bias" for k in SHAPES}),
    "two clips": optax.partition(
        {name: optax.clip_by_global_norm(0.5) for name in SHAPES}, {name: name for name in SHAPES}
    ),
    "a norm for each leaf": by_hand(lambda g, norm: g / jnp.sqrt(norm + g.ndim) * 2),
    "another limit": by_hand(lambda g, norm: g / norm * 3),
    "another array": by_hand(lambda g, norm: -g / norm * 2),
    "an array of norms": by_hand(lambda g, norm: g / jnp.sqrt(1 + abs(g)) * 2),
    "a floor": by_hand(within=lambda norm: norm > 2),
    "a maximum": by_hand(norm_of=lambda grads: abs(grads["kernel"]).max()),
}


@pytest.mark.parametrize("first", LOOK_ALIKES.values(), ids=LOOK_ALIKES)
def test_what_is_not_one_clip_stays_with_xla(first):
    assert not compare(behind(first), random_tree(0), random_tree(1))


def test_a_norm_for_each_seed_stays_with_xla():
    trees = [random_tree(seed, [(3, 40), (3, 9)]) for seed in (0, 1)]
    assert not compare(behind(optax.clip_by_global_norm(0.5)), *trees, wrap=jax.vmap)


def test_half_gradients_are_rounded_by_optax():
    grads = random_tree(1, dtype=jnp.bfloat16)

    def check(actual, expected):
        assert_close(actual, expected, 1e-2)

    assert not compare(behind(optax.clip_by_global_norm(0.5)), random_tree(0), grads, check=check)

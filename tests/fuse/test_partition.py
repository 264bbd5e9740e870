"""The partitioner, on random mixes of rules and leaves. Nothing is compiled here."""

import contextlib
from unittest import mock

import hypothesis
import jax
import jax.numpy as jnp
import optax
from hypothesis import strategies as st
from support import make_step

import jax_mta
from jax_mta._base import reporting
from jax_mta._fuse.kernels.schedule import Schedule
from jax_mta._fuse.plan import variants

RULES = {
    "frozen": optax.set_to_zero(),
    "adam": optax.adam(0.1, eps=1e-3),
    "momentum": optax.sgd(0.1, 0.9),
    "lamb": optax.lamb(0.1, eps=1e-3),
    **{f"power {n}": optax.stateless_with_tree_map(lambda g, _, n=n: g**n) for n in range(2, 22)},
}
LEAF = st.tuples(
    st.sampled_from([(0,), (3, 0), (), (2,), (5, 7)]),
    st.sampled_from([jnp.float32, jnp.bfloat16]),
    st.sampled_from(list(RULES)[:4]) | st.sampled_from(list(RULES)),
)


class Planned(Exception):
    """Ends the lowering."""


def groups_of(tx, params):
    """Each group, with the numbers of the parameters that its members work on."""
    groups = []

    def collect(self, graph, plan, *_, **__):
        for group in variants.group_passes(graph, plan.passes):
            groups.append((group, [int(x.pass_.region.name.path[1:-1]) for x in group.members]))
        raise Planned

    step = jax.jit(make_step(jax_mta.fuse(tx)))
    with (
        mock.patch.object(Schedule, "__init__", collect),
        reporting.recording(reporting.Record()),
        contextlib.suppress(Planned),
    ):
        step.lower(params, jax.eval_shape(tx.init, params), params)
    return groups


@hypothesis.settings(max_examples=25)
@hypothesis.given(st.lists(LEAF, min_size=1, max_size=12))
@hypothesis.example([((4,), jnp.float32, name) for name in RULES])
@hypothesis.example([((), jnp.float32, "frozen")])
@hypothesis.example([((4,), jnp.float32, "frozen"), ((0,), jnp.float32, "adam")])
def test_no_group_is_empty_and_no_frozen_or_empty_leaf_is_in_one(leaves):
    params = [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype, _ in leaves]
    labels = [label for *_, label in leaves]
    tx = optax.partition({label: RULES[label] for label in labels}, labels)
    busy = {i for i, leaf in enumerate(params) if leaf.size > 1 and labels[i] != "frozen"}

    groups = list(groups_of(tx, params))
    assert {leaf for _, members in groups for leaf in members} == busy
    for stage in {group.stage for group, _ in groups}:
        alike = [group.members for group, _ in groups if group.stage == stage]
        assert all(
            m.pass_.reads and (m.pass_.writes or m.pass_.reductions) for ms in alike for m in ms
        )
        # They share a kernel as far as one kernel goes.
        counts = [len({member.variant for member in members}) for members in alike]
        assert all(counts) and max(counts) <= variants.MAX_VARIANTS_PER_KERNEL
        assert len(counts) == -(-sum(counts) // variants.MAX_VARIANTS_PER_KERNEL)


def test_results_are_written_in_the_stage_that_moves_the_fewest_bytes():
    def passes(tx):
        groups = groups_of(tx, [jax.ShapeDtypeStruct((8,), jnp.float32)])
        passes = [member.pass_ for group, _ in groups for member in group.members]
        return [(len(pass_.reads), len(pass_.writes)) for pass_ in passes]

    assert passes(optax.lamb(0.1)) == [(4, 2), (3, 1)]
    # The trace could be written in the first pass, but the second would have to read it again.
    norm_of_param = optax.scale_by_param_block_norm()
    assert passes(optax.chain(optax.trace(0.9), norm_of_param)) == [(1, 0), (3, 2)]
